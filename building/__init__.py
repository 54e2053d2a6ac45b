"""What setup.py needs to build onnxcheck. None of it is installed."""
