"""Python kernels as ONNX Runtime custom ops."""
