"""Mixtures of experts: each token is multiplied by the matrices that were chosen for it."""

from prism_passes.dialect.types import INT64
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, arange, op


def _plus_bias(products: Tensor, bias: Tensor | None, groups: Tensor) -> Tensor:
    return products if bias is None else products + op.Gather(bias, groups)


@decomposition("GroupedMatMul", since=29, widen=True)
def products_with_gathered_matrices(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None, *, transB: int
) -> Tensor:
    """Copies a matrix for each choice, which suits few tokens."""
    chosen = op.Gather(weights, groups)
    products = (chosen @ x.unsqueeze([1, 3])).squeeze(3) if transB else (x.unsqueeze([1, 2]) @ chosen).squeeze(2)
    return _plus_bias(products, bias, groups)


@decomposition("GroupedMatMul", since=29, widen=True)
def chosen_among_all_products(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None, *, transB: int
) -> Tensor:
    """Multiplies every token by every matrix, which suits many tokens."""
    products = x @ (weights.swap(1, 2) if transB else weights)
    count, tokens, width = products.shape
    rows = groups.cast(INT64) * tokens + arange(tokens).unsqueeze(1)
    return _plus_bias(op.Gather(products.reshape([count * tokens, width]), rows), bias, groups)
