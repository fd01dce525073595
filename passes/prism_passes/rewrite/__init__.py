"""The rewriting engine. The names here are the language of rules."""

from prism_passes.rewrite.rule import MICROSOFT, Gradients, decomposition, gradient, only_if, require
from prism_passes.rewrite.tensor import Size, Tensor, arange, concat, constant, full, op, outputs_of, vector, widened
