"""Gradients of matrix products."""

from prism_passes.rewrite.gradient import Gradients, gradient
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.gradients.broadcasting import unbroadcast
from prism_passes.rules.idioms.axes import as_rows
from prism_passes.rules.idioms.refusals import require


@gradient("MatMul", widen=True)
def times_the_other_transposed(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
    if a.rank == 1 or b.rank == 1:
        return _with_a_vector(dy, a, b)
    da = unbroadcast(dy @ b.swap(-1, -2), a, y, trailing=2)
    if b.rank == 2:  # a weight: one product over all rows, in place of one for each batch entry and then a sum
        return da, op.Gemm(as_rows(a), as_rows(dy), transA=1)
    return da, unbroadcast(a.swap(-1, -2) @ dy, b, y, trailing=2)


def _with_a_vector(dy: Tensor, a: Tensor, b: Tensor) -> Gradients:
    if b.rank == 1:
        column = dy.unsqueeze(-1)
        return column * b, (column * a).sum(range(a.rank - 1), keepdims=False)
    row = dy.unsqueeze(-2)
    return (row * b).sum([*range(b.rank - 2), -1], keepdims=False), a.unsqueeze(-1) * row


@gradient("Gemm", widen=True)
def by_two_more_products(
    dy: Tensor,
    y: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Gradients:
    require((a.type.rank or 2, b.type.rank or 2) == (2, 2), "its operands are not matrices")

    def product(left: Tensor, right: Tensor, flip_left: int, flip_right: int) -> Tensor:
        return op.Gemm(left, right, alpha=alpha, transA=flip_left, transB=flip_right)

    da = product(b, dy, transB, 1) if transA else product(dy, b, 0, 1 - transB)
    db = product(dy, a, 1, transA) if transB else product(a, dy, 1 - transA, 0)
    if c is None:
        return da, db
    dc = unbroadcast(dy, c, y)
    return da, db, dc if beta == 1 else dc * beta
