"""Gradient rules by operator family, and onnxruntime's gradient operators, which share their formulas."""

from prism_passes.rewrite.rule import import_every_module

import_every_module(__name__, __path__)
