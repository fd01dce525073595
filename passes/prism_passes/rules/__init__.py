"""Rules, by operator family. Importing the package registers them."""

from prism_passes.rules import activation, arithmetic, loss, normalization, reduction

__all__ = ["activation", "arithmetic", "loss", "normalization", "reduction"]
