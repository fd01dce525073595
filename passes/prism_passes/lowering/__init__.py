"""From the `onnx` dialect to linalg."""
