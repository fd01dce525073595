"""Passes over a program in the `onnx` dialect."""
