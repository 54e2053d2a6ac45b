"""Finds the op that is wrong in an ONNX model, on which side, and why."""
