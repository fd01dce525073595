"""The two commands, `onnx-prism` and `onnx-prism-opt`."""
