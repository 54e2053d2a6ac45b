"""Aligns an ONNX file with the PyTorch module that it was exported from, with which it shares no name and no op."""
