"""The shape functions, by operator family. An operator without one gets its shapes from ONNX or from its rules."""

from prism_passes.rewrite.rule import import_every_module

import_every_module(__name__, __path__)
