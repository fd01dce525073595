"""Det."""

from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, full, op
from prism_passes.rules.idioms.axes import positions
from prism_passes.rules.idioms.refusals import require

_LARGEST_ORDER = 64


@decomposition("Det", widen=True)
def product_of_pivots(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting. Each step leaves a matrix with one row and one column fewer."""
    order = x.static_size(-1, "the order of its matrices")
    rows = x.rank - 2
    require(order <= _LARGEST_ORDER, f"its matrices have more than {_LARGEST_ORDER} rows")
    determinant = full([*x.shape[:-2], 1, 1], 1, x.dtype)
    for _ in range(order - 1):
        chosen = op.ArgMax(op.Abs(x.slice(-1, 0, 1)), axis=rows)
        is_chosen = op.Equal(positions(x, rows), chosen)
        pivot_row = op.Where(is_chosen, x, 0).sum(rows)
        others = op.Where(is_chosen, x.slice(rows, 0, 1), x).slice(rows, 1)
        pivot = pivot_row.slice(-1, 0, 1)
        determinant = determinant * op.Where(chosen > 0, -pivot, pivot)
        factors = others.slice(-1, 0, 1) / op.Where(op.Equal(pivot, 0), 1, pivot)
        x = others.slice(-1, 1) - factors * pivot_row.slice(-1, 1)
    return (determinant * x if order else determinant).squeeze([rows, rows + 1])
