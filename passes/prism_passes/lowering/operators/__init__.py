"""Lowerings, by operator family. Importing the package registers them."""

from prism_passes.lowering.operators import contraction, creation, elementwise, gather, layout, loss, reduction, slicing

__all__ = ["contraction", "creation", "elementwise", "gather", "layout", "loss", "reduction", "slicing"]
