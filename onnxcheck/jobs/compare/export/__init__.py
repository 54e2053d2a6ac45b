"""The parts of `compare` that differ where the original is a PyTorch module. `job` is the way in.

Such a report goes by the inputs, outputs and nodes of the ONNX file, and adds the submodules.
"""
