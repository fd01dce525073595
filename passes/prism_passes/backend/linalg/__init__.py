"""Lowerings, by operator family. Importing the package registers them."""

from prism_passes.rewrite.rule import import_every_module

import_every_module(__name__, __path__)
