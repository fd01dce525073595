"""Arithmetic that is a short formula of other arithmetic."""

import functools
import operator

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op


@decomposition("Gemm", widen=True)
def scaled_product_plus_bias(
    a: Tensor, b: Tensor, c: Tensor | None, *, alpha: float, beta: float, transA: int, transB: int, opset: int
) -> Tensor:
    if a.dtype not in types.FLOATS and (alpha % 1 or beta % 1):
        raise Refusal("the standard does not say how a fractional alpha or beta rounds for integers")
    product = op.MatMul(_transposed(a, opset) if transA else a, _transposed(b, opset) if transB else b)
    scaled = product if alpha == 1 else product * alpha
    return scaled if c is None or beta == 0 else scaled + (c if beta == 1 else c * beta)


def _transposed(x: Tensor, opset: int) -> Tensor:
    rank = 2 if opset < 29 else x.rank  # Gemm took only matrices until then
    return x if rank < 2 else x.transpose([*range(rank - 2), -1, -2])


@decomposition("Sum", widen=True)
def chain_of_additions(*terms: Tensor) -> Tensor:
    return functools.reduce(operator.add, terms)


@decomposition("Mean", widen=True)
def sum_over_count(*terms: Tensor) -> Tensor:
    return chain_of_additions(*terms) / len(terms)


@decomposition("Reciprocal")
def one_over(x: Tensor) -> Tensor:
    return 1 / x


@decomposition("CastLike", since=15)
def cast_to_known_type(x: Tensor, like: Tensor, *, saturate: int, round_mode: str) -> Tensor:
    return op.Cast(x, to=types.code_of(like.dtype), saturate=saturate, round_mode=round_mode)
