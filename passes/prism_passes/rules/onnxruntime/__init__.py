"""onnxruntime's private operators."""
