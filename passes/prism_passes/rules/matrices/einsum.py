"""Einsum, as transpositions, sums and matrix products."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, arange, op
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.idioms.sizes import product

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
