"""onnxruntime-web in a browser. The worker serves a page on 127.0.0.1, and Chromium runs the models in it."""
