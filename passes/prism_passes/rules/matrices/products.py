"""Gemm and MatMul."""

from prism_passes.dialect import types
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, constant, op
from prism_passes.rules.idioms.element_types import is_integral
from prism_passes.rules.idioms.refusals import only_if, require


@decomposition("Gemm", widen=True)
def scaled_product_plus_bias(
    a: Tensor, b: Tensor, c: Tensor | None, *, alpha: float, beta: float, transA: int, transB: int, opset: int
) -> Tensor:
    is_exact = a.dtype in types.FLOATS or (alpha % 1 == 0 and beta % 1 == 0)
    require(is_exact, "the standard does not say how a fractional alpha or beta rounds for integers")
    product = op.MatMul(_transposed(a, opset) if transA else a, _transposed(b, opset) if transB else b)
    scaled = product if alpha == 1 else product * alpha
    return scaled if c is None or beta == 0 else scaled + (c if beta == 1 else c * beta)


def _transposed(x: Tensor, opset: int) -> Tensor:
    rank = 2 if opset < 29 else x.rank  # Gemm took only matrices until then
    return x if rank < 2 else x.transpose([*range(rank - 2), -1, -2])


@decomposition("Gemm", since=11)
def with_zero_bias(
    a: Tensor, b: Tensor, c: Tensor | None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    """Before opset 11, C is required."""
    only_if(c is None and a.type.rank == 2, "it has a C already, or is not a product of matrices")
    return op.Gemm(a, b, constant([0], a.dtype), alpha=alpha, transA=transA, transB=transB)


@decomposition("MatMul")
def sum_of_integer_products(a: Tensor, b: Tensor) -> Tensor:
    """Exact, where a product in floats would round. It holds all M x K x N products at once."""
    only_if(is_integral(a), "only a product of integers has a rule")
    if b.rank == 1:
        return (a * b).sum(-1, keepdims=False)
    return (a.unsqueeze(a.rank) * (b if a.rank == 1 else b.unsqueeze(b.rank - 2))).sum(-2, keepdims=False)


@decomposition("MatMul", widen=True)
def dot_product(a: Tensor, b: Tensor) -> Tensor:
    only_if(a.rank == b.rank == 1, "its operands are not both vectors")
    return (a * b).sum(0, keepdims=False)


@decomposition("MatMul")
def of_expanded_batches(a: Tensor, b: Tensor) -> Tensor:
    """For a target that does not broadcast a batch axis of size 1."""

    def expanded(x: Tensor, other: Tensor) -> Tensor:
        shared = range(-min(x.rank, other.rank), -2)
        axes = [axis for axis in shared if x.type.size(axis) == 1 and other.type.size(axis) != 1]
        sizes = [other.shape[axis] if axis in axes else x.shape[axis] for axis in range(-x.rank, 0)]
        return x.expand(sizes) if axes else x

    left, right = expanded(a, b), expanded(b, a)
    only_if(left is not a or right is not b, "it broadcasts no batch axis")
    return op.MatMul(left, right)
