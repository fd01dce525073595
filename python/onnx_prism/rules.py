"""What you need to register your own decompositions, gradients and losses. They apply in this process from then on."""

import prism_passes.autodiff.losses  # noqa: F401  (ours come first, so that yours can replace them)
from prism_passes.autodiff.losses import loss
from prism_passes.errors import Refusal
from prism_passes.rewrite import Tensor, constant, decomposition, gradient, op

__all__ = ["Refusal", "Tensor", "constant", "decomposition", "gradient", "loss", "op"]
