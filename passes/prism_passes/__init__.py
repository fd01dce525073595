"""The compiler behind onnx_prism. Nothing here is public interface."""
