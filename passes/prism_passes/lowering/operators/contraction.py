"""Sums of products. Half precision accumulates in float32."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Sequence

from prism_passes.codegen.elements import F32, I32
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.kernels.matmul import MOST_ROWS_PER_WORKGROUP, MatMulKernel
from prism_passes.kernels.tile import tile_columns
from prism_passes.lowering import dims, views
from prism_passes.lowering.broadcasting import broadcast_read, broadcast_shape, broadcast_to, elementwise
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.dispatch import blocks_of_tiles, dispatch, processor_of
from prism_passes.lowering.folds import fold
from prism_passes.lowering.function import Function, Read
from prism_passes.lowering.panels import in_panels
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor


def _contract(f: Function, shape: Sequence[Dim], reads: Sequence[Read]) -> Tensor:
    def body(total: Scalar, *factors: Scalar) -> Scalar:
        return total + functools.reduce(operator.mul, [factor.to(total.element) for factor in factors])

    dtype = reads[0][0].dtype
    return f.cast(f.accumulate(f.full(types.widened(dtype), shape, 0), body, reads), dtype)


@lowers("MatMul")
def matmul(f: Function, a: Tensor, b: Tensor) -> Tensor:
    return f.cast(_product(f, a, b), a.dtype)


@lowers("MatMulInteger", since=10)
def matmul_integer(f: Function, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """The kernel reads the right factor as the bytes that it is, so its zero point is made up for afterwards."""
    if f.processor is None or min(a.rank, b.rank) < 2:
        raise Refusal("its kernel is for matrices on a CPU")
    left = f.cast(a, types.FLOAT32)
    if a_zero is not None:
        by_row = views.reshape(f, a_zero, [a_zero.count, 1]) if a_zero.rank == 1 else a_zero
        left = elementwise(f, types.FLOAT32, lambda value, zero: value - zero.to(F32), left, by_row)
    product = _product(f, left, b)
    if b_zero is None or (b_zero.constant is not None and not b_zero.constant.any()):
        return product
    row_sums = views.reshape(f, fold(f, left, [left.rank - 1], types.INT32, 0, operator.add), [*left.shape[:-1], 1])
    return elementwise(f, types.INT32, lambda total, row, zero: total - row * zero.to(I32), product, row_sums, b_zero)


def _product(f: Function, a: Tensor, b: Tensor) -> Tensor:
    if a.rank == 0 or b.rank == 0:
        raise Refusal("its inputs cannot be scalars")
    rows, right_columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    inner = b.shape[-2:][0]
    f.host.require_equal(a.shape[-1], inner, "the inner sizes of its inputs differ")
    batch = broadcast_shape(f, a.shape[:-2], b.shape[:-2])
    m, n = dims.product(rows), dims.product(right_columns)
    is_one_product = b.rank <= 2  # with one matrix on the right, all rows on the left make one
    stack, height = ([], dims.product(batch) * m) if is_one_product else (batch, m)
    left = _stacked(f, a, stack, [height, a.shape[-1]])

    def right() -> Tensor:
        return _stacked(f, b, stack, [inner, n])

    if a.dtype not in types.FLOATS or f.processor is None:
        product = _contract(f, [*left.shape[:2], n], [(left, [0, 1, 3]), (right(), [0, 3, 2])])
    else:
        columns = tile_columns(f.processor, a.dtype, max(n, f.processor.lanes(a.dtype)) if dims.is_static(n) else None)
        panels = in_panels(f, b, columns)
        product = _on_the_kernel(f, left, panels or right(), n, columns, is_in_panels=panels is not None)
    return views.reshape(f, product, [*batch, *rows, *right_columns])


def _on_the_kernel(f: Function, a: Tensor, b: Tensor, n: Dim, columns: int, *, is_in_panels: bool) -> Tensor:
    """Of [batch, M, K] and [batch, K, N]. Half precision gives float32."""
    (batch, m, k), lanes = a.shape, processor_of(f).lanes(a.dtype)
    panels, (blocks, rows) = dims.steps_within(n, columns), blocks_of_tiles(m, MOST_ROWS_PER_WORKGROUP)
    layouts = a.untransposed is not None, b.untransposed is not None, is_in_panels
    kernel = MatMulKernel(a.dtype, b.dtype, columns, lanes, *layouts)
    if 0 in (batch, m, n):
        return f.empty(kernel.product_dtype, [batch, m, n])
    sizes, stored = [m, n, k, panels, blocks, rows], [x.untransposed or x for x in (a, b)]
    return dispatch(f, kernel, batch * panels * blocks, sizes, stored, [(kernel.product_dtype, [batch, m, n])])[0]


def _stacked(f: Function, x: Tensor, batch: Sequence[Dim], matrix: Sequence[Dim]) -> Tensor:
    """With one batch axis. A transposed operand stays one, for the kernel to read as it is stored."""
    if x.untransposed and dims.same_shape(x.shape[-2:], matrix):
        return views.transpose(f, _stacked(f, x.untransposed, batch, matrix[::-1]), [0, 2, 1])
    if batch and not dims.same_shape(x.shape[:-2], batch):
        x = broadcast_to(f, x, [*batch, *matrix])
    return views.reshape(f, x, [dims.product(batch), *matrix])


@lowers("Einsum")
def einsum(f: Function, *operands: Tensor, equation: str) -> Tensor:
    inputs, output = _subscripts(equation, [x.rank for x in operands])
    sizes: dict[str, Dim] = {}
    for x, letters in zip(operands, inputs, strict=True):
        for letter, size in zip(letters, x.shape, strict=True):
            (sizes[letter],) = broadcast_shape(f, [sizes.get(letter, 1)], [size])
    loops = [*output, *(letter for letter in sizes if letter not in output)]
    reads = [
        broadcast_read(f, x, [sizes[letter] for letter in letters], [loops.index(letter) for letter in letters])
        for x, letters in zip(operands, inputs, strict=True)
    ]
    return _contract(f, [sizes[letter] for letter in output], reads)


def _subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The names of the inputs' and the output's axes. Those of an ellipsis are numbered from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [re.findall(r"\.\.\.|.", term) for term in left.split(",")]

    def spelled_out(term: Sequence[str], width: int) -> list[str]:
        return [name for token in term for name in (map(str, range(-width, 0)) if token == "..." else [token])]

    widths = [rank - len(term) + 1 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=False)]
    inputs = list(map(spelled_out, terms, widths))
    counts = Counter(token for term in terms for token in term if token != "...")
    implicit = ["...", *sorted(letter for letter, count in counts.items() if count == 1)]
    output = spelled_out(re.findall(r"\.\.\.|.", right) if arrow else implicit, max(widths))
    names = {name for letters in inputs for name in letters}
    fits = len(terms) == len(ranks) and [*map(len, inputs)] == [*ranks] and all(map(str.isalpha, counts))
    if not fits or not names.issuperset(output) or len(set(output)) != len(output):
        raise Refusal(f"the equation '{equation}' does not fit its inputs")
    return inputs, output
