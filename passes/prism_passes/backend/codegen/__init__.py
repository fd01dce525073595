"""Writing MLIR text from Python expressions, for the lowering and the kernels."""
