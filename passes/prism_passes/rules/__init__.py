"""Rules, by operator family. Importing the package registers those of every module below it."""

from prism_passes.rewrite.rule import import_every_module

import_every_module(__name__, __path__)
