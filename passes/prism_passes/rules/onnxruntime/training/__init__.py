"""onnxruntime's training operators. They share their formulas with the gradient rules."""
