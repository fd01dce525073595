"""Operators as other people spell them out. Importing the package registers the formulas."""

from prism_passes.fusions import gelu, normalization, softmax_gradient

__all__ = ["gelu", "normalization", "softmax_gradient"]
