"""From the `onnx` dialect to linalg, and on to an IREE module."""
