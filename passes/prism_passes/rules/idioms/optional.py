"""Inputs that may be absent."""

from prism_passes.rewrite.tensor import Tensor


def given(operand: Tensor | None) -> Tensor | None:
    """Older opsets write an absent operand as an empty one."""
    return None if operand is None or operand.type.shape == (0,) else operand


def plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    """The sum with those terms that are there, in the type of x."""
    for term in terms:
        if term is not None:
            x = x + term.cast(x.dtype)
    return x
