"""The `onnx` dialect: its types, attributes, operators, text and verifier."""
