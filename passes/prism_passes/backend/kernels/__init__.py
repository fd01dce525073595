"""The kernels. Each file holds a guard with its cost, a shape function, a launch and a body."""

from prism_passes.rewrite.rule import import_every_module

import_every_module(__name__, __path__)
