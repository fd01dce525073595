"""What you need to register your own decompositions, gradients and losses. They apply in this process from then on."""

import prism_passes.rules
import prism_passes.training.standard_losses  # noqa: F401  (ours come first, so that yours can replace them)
from prism_passes.errors import Refusal
from prism_passes.rewrite.gradient import gradient
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, constant, op
from prism_passes.training.losses import loss

__all__ = ["Refusal", "Tensor", "constant", "decomposition", "gradient", "loss", "op"]
