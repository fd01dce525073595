"""Operators that draw random numbers."""

from prism_passes.dialect.types import BOOL
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, constant, op
from prism_passes.rules.idioms.element_types import is_known_zero
from prism_passes.rules.idioms.refusals import require


@decomposition("Dropout")
def nothing_dropped(
    x: Tensor, ratio: Tensor | None, training_mode: Tensor | None, *, seed: int | None
) -> tuple[Tensor, Tensor]:
    """In inference mode, or with a ratio of 0."""
    is_off = training_mode is None or is_known_zero(training_mode) or (ratio is not None and is_known_zero(ratio))
    require(is_off, "it may drop elements at random; export the model in eval mode")
    return x, op.Expand(constant(True, BOOL), op.Shape(x))


@decomposition("Bernoulli", since=15, widen=True)
def uniform_below(probability: Tensor, *, dtype: int | None, seed: float | None) -> Tensor:
    """The standard's body has the comparison the wrong way round, and gives 1 with the probability of 0."""
    return op.RandomUniformLike(probability, seed=seed) < probability
