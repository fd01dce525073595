"""Gemm, MatMul and Einsum, and their gradients."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import INT64
from prism_passes.rewrite import (
    MICROSOFT,
    Gradients,
    Size,
    Tensor,
    arange,
    concat,
    constant,
    decomposition,
    full,
    gradient,
    only_if,
    op,
    require,
)
from prism_passes.rules.idioms import as_rows, is_integral, positions, product, unbroadcast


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


@decomposition("Inverse", domain=MICROSOFT, widen=True)
def by_gauss_jordan(x: Tensor) -> Tensor:
    """With partial pivoting, on the matrix with the identity beside it."""
    order, rows = x.static_size(-1, "the order of its matrices"), x.rank - 2
    require(order <= _LARGEST_ORDER, f"its matrices have more than {_LARGEST_ORDER} rows")
    both, place = concat([x, constant(np.eye(order), x.dtype).expand(x.shape)], rows + 1), np.arange(order)[:, None]
    for step in range(order):
        sizes = op.Where(place < step, -1, op.Abs(both.slice(-1, step, step + 1)))
        is_chosen = op.Equal(op.ArgMax(sizes, axis=rows), place)
        pivot_row = op.Where(is_chosen, both, 0).sum(rows)
        pivot_row /= pivot_row.slice(-1, step, step + 1)
        both = op.Where(is_chosen, both.slice(rows, step, step + 1), both)
        both = op.Where(place == step, pivot_row, both - both.slice(-1, step, step + 1) * pivot_row)
    return both.slice(-1, order)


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


_ELLIPSIS = "..."
_GUESS_AT_A_DYNAMIC_SIZE = 64


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[Size]:
        shape = self.tensor.shape
        return [shape[self.labels.index(label)] for label in labels]

    def static_size(self, label: str) -> int | None:
        return self.tensor.type.size(self.labels.index(label))

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """With its axes in this order, and one of length 1 for each label that it lacks."""
        ordered = self.tensor.transpose([self.labels.index(label) for label in labels if label in self.labels])
        return ordered.unsqueeze([axis for axis, label in enumerate(labels) if label not in self.labels])

    def summed_except(self, kept: Collection[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(self.tensor.sum(axes, keepdims=False), [label for label in self.labels if label in kept])

    def matrices(self, batch: Sequence[str], rows: Sequence[str], columns: Sequence[str]) -> Tensor:
        if len(rows) <= 1 and len(columns) <= 1:
            return self.arranged([*batch, *(rows or ["no row"]), *(columns or ["no column"])])
        sizes = [*self.sizes(batch), product(self.sizes(rows)), product(self.sizes(columns))]
        return self.arranged([*batch, *rows, *columns]).reshape(sizes)


@decomposition("Einsum", since=12, widen=True)
def pairwise_products(*operands: Tensor, equation: str) -> Tensor:
    """Operands are multiplied two at a time, smallest result first, and by MatMul where an axis is summed."""
    labels, output = _parse(equation, [x.rank for x in operands])
    terms = _without_broadcast_axes([_diagonal(_Term(x, own)) for x, own in zip(operands, labels, strict=True)])

    def needed_without(*used: _Term) -> set[str]:
        return {*output, *(label for term in terms if not any(term is x for x in used) for label in term.labels)}

    terms = [term.summed_except(needed_without(term)) for term in terms]
    while len(terms) > 1:
        a, b = min(itertools.combinations(terms, 2), key=lambda pair: _result_size(pair, needed_without(*pair)))
        paired = _product(a, b, needed_without(a, b), output)
        terms = [paired, *(term for term in terms if term is not a and term is not b)]
    return terms[0].arranged(output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. An ellipsis becomes numbers, which count from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(len(texts) == len(ranks), f"its equation has {len(texts)} terms for {len(ranks)} inputs")
    spans = [rank - len(text.replace(_ELLIPSIS, "")) for text, rank in zip(texts, ranks, strict=True)]

    def spelled(text: str, span: int) -> list[str]:
        before, ellipsis, after = text.partition(_ELLIPSIS)
        return [*before, *(map(str, range(span, 0, -1)) if ellipsis else ()), *after]

    if not arrow:
        right = _ELLIPSIS + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    labels = list(map(spelled, texts, spans))
    output = spelled(right, max(spans))
    has_ranks = list(map(len, labels)) == list(ranks)
    is_output_known = len(set(output) & set().union(*labels)) == len(output)  # and has no label twice
    require(has_ranks and is_output_known, f"its equation '{equation}' does not fit inputs of ranks {list(ranks)}")
    return labels, output


def _diagonal(term: _Term) -> _Term:
    """Without repeated labels. The diagonal of a flattened n by n matrix is every (n + 1)th element."""
    for (first, label), (second, other) in itertools.combinations(enumerate(term.labels), 2):
        if label == other:
            rest = [axis for axis in range(len(term.labels)) if axis not in (first, second)]
            shape = term.tensor.shape
            leading, n = [shape[axis] for axis in rest], shape[first]
            flat = term.tensor.transpose([*rest, first, second]).reshape([*leading, n * n])
            picked = op.Gather(flat, arange(n) * (n + 1), axis=len(rest)).sized([*leading, n])
            return _diagonal(_Term(picked, [*(term.labels[axis] for axis in rest), label]))
    return term


def _without_broadcast_axes(terms: Sequence[_Term]) -> list[_Term]:
    """An axis of length 1 that meets a longer one says only that the operand does not vary along it."""
    longer = {label for term in terms for label in term.labels if term.static_size(label) != 1}

    def squeezed(term: _Term) -> _Term:
        axes = [axis for axis, label in enumerate(term.labels) if label in longer and term.static_size(label) == 1]
        return _Term(term.tensor.squeeze(axes), [label for axis, label in enumerate(term.labels) if axis not in axes])

    return list(map(squeezed, terms))


def _result_size(pair: Sequence[_Term], needed: Collection[str]) -> int:
    sizes = {label: term.static_size(label) for term in pair for label in term.labels if label in needed}
    return math.prod(_GUESS_AT_A_DYNAMIC_SIZE if size is None else size for size in sizes.values())


def _product(a: _Term, b: _Term, needed: Collection[str], output: Sequence[str]) -> _Term:
    """Sums over the labels that are not needed, which both terms have."""
    kept = [label for label in dict.fromkeys([*output, *a.labels, *b.labels]) if label in needed]
    kept = [label for label in kept if label in a.labels or label in b.labels]
    summed = [label for label in a.labels if label not in needed]
    if not summed:
        return _Term(a.arranged(kept) * b.arranged(kept), kept)
    if kept and kept[-1] not in b.labels and any(label not in a.labels for label in kept):
        a, b = b, a  # which spares the result a transposition
    batch = [label for label in kept if label in a.labels and label in b.labels]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    # MatMul broadcasts its second operand over leading axes, so rows need no merging.
    outer, row = rows[:-1], rows[-1:]
    right = b.matrices(batch, summed, columns).unsqueeze(range(len(batch), len(batch) + len(outer)) if batch else [])
    result = a.matrices([*batch, *outer], row, summed) @ right
    if len(columns) > 1:
        result = result.reshape([*result.shape[:-1], *b.sizes(columns)])
    row_axis = len(batch) + len(outer)
    added = [axis for axis, labels in ((row_axis, row), (row_axis + 1, columns)) if not labels]
    return _Term(result.squeeze(added), [*batch, *rows, *columns])
