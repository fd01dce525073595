"""Operators that a graph spells out, and how to recognise them. Importing the package registers them all."""

from prism_passes.rewrite.rule import import_every_module

import_every_module(__name__, __path__)
