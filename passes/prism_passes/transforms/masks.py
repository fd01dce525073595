"""Indexing by a mask, as in `x[x > 0] *= 2`, without a size that depends on the data.

Exporters list the true places with NonZero, and gather and scatter at them. The same arithmetic on every element, and a
Where at the end, gives the same result.
"""

from contextlib import suppress
from dataclasses import dataclass

from prism_passes.analysis.dims import Dim
from prism_passes.analysis.propagation import ShapeAnalysis, analyze
from prism_passes.dialect.operators import RANDOM
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import BOOL, INT64
from prism_passes.errors import Refusal
from prism_passes.rewrite import Tensor, op, require
from prism_passes.rewrite.folding import ELEMENTWISE
from prism_passes.rules.idioms import is_integral, product
from prism_passes.transforms.formulas import Formula, formula_at
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class DensifyMasks(Pass[None], name="densify-masks"):
    """Write what is gathered by a mask, and then scattered back or summed, with Where."""

    def apply(self, program: Program) -> None:
        if not any(node.is_a("NonZero") for node in program.walk()):
            return
        for node in [node for node in program.walk() if node.is_a("ScatterND", "ReduceSum", "ReduceMean")]:
            if not node.erased:
                with suppress(Refusal), formula_at(node) as formula:  # or else it is no such thing
                    node.supersede(*formula.write([_Dense(formula, analyze(program)).result_of(node)]))
                    program.statistics[self.name] += 1


class _Dense:
    def __init__(self, formula: Formula, analysis: ShapeAnalysis) -> None:
        self._x, self._analysis, self._program = formula, analysis, analysis.program
        self._mask: Value | None = None
        self._count: Dim | None = None

    def result_of(self, node: Node) -> Tensor:
        if node.is_a("ScatterND"):
            require(node.attribute("reduction") in (None, "none"), "it reduces")
            data, mask = self._x(node.operands[0]), self._mask_at(node.operands[1])
            self._require_one_mask(mask)
            self._count = places.shape[0] if (places := self._analysis.shaped(node.operands[1])) else None
            return op.Where(self._flags(data.rank), self._spread(node.operands[2]), data)
        require(self._program.shape(node.results[0]) in ((), (1,)), "it keeps axes")
        values = self._spread(node.operands[0])
        require(self._mask is not None and not is_integral(values), "it reads no floats by a mask")
        flags = self._flags(values.rank)
        total = op.Where(flags, values, 0).sum(keepdims=False)
        if node.is_a("ReduceMean"):
            total /= (flags.cast(INT64).sum(keepdims=False) * product(values.shape[self._x(self._mask).rank :])).cast(
                total.dtype
            )
        return total.reshape([size or 0 for size in self._program.shape(node.results[0]) or ()])

    def _flags(self, rank: int) -> Tensor:
        mask = self._x(self._mask)
        return mask.cast(BOOL).unsqueeze(range(mask.rank, rank))

    def _made_by(self, value: Value, *kinds: str) -> Node:
        node = self._program.producer(value)
        require(node and node.is_a(*kinds), "it is made otherwise")
        assert node is not None
        return node

    def _mask_at(self, indices: Value) -> Value:
        transpose = self._made_by(indices, "Transpose")
        require(transpose.attribute("perm") in (None, [1, 0]), "it lists no places")
        mask = self._made_by(transpose.operands[0], "NonZero").operands[0]
        while (node := self._program.producer(mask)) and node.is_a("Expand", "Identity"):
            if not self._analysis.have_same_shape(mask, node.operands[0]):
                break
            mask = node.operands[0]
        return mask

    def _require_one_mask(self, mask: Value) -> None:
        self._mask = mask if self._mask is None else self._mask
        require(self._are_equal(mask, self._mask), "it has two masks")

    def _are_equal(self, first: Value, second: Value, depth: int = 4) -> bool:
        a, b = map(self._program.producer, (first, second))
        if first == second or not (a and b and depth) or a.regions or a.is_a(*RANDOM) or len(a.results) > 1:
            return bool(first == second)
        pairs = zip(a.operands, b.operands, strict=False)
        return a.signature == b.signature and all(self._are_equal(*pair, depth - 1) for pair in pairs)

    def _spread(self, value: Value) -> Tensor:
        """For a value with a row for each true place: one with such a row at every place."""
        x, node = self._x(value), self._program.producer(value)
        if x.rank == 0 or (x.type.is_static and x.type.size(0) == 1):
            return x.squeeze(0) if x.rank else x
        require(node and not x.type.is_static, "its rows are not gathered")
        assert node is not None
        if node.is_a("GatherND") and not node.attribute("batch_dims"):
            self._require_one_mask(self._mask_at(node.operands[1]))
            return self._x(node.operands[0])
        if node.is_a("Expand", "Identity", "Reshape", "Slice") and x.rank == 1 and self._x(node.operands[0]).rank <= 1:
            # Exporters fit the updates to the number of places, which they have already.
            require(not node.is_a("Slice") or self._takes_all(node), "it cuts rows off")
            return self._spread(node.operands[0])
        require(node.is_a(*ELEMENTWISE) and len(node.results) == 1, "it mixes rows")
        operands = [None if each is None else self._operand(each, x.rank) for each in node.inputs]
        require(
            not (node.is_a("Div", "Mod", "Pow") and is_integral(x)) or self._x(node.operands[1]).is_constant,
            "it may trap",
        )
        result: Tensor = getattr(op, node.operator.kind)(*operands, **node.attributes)
        return result

    def _operand(self, value: Value, rank: int) -> Tensor:
        return self._x(value) if self._x(value).rank < rank else self._spread(value)

    def _takes_all(self, node: Node) -> bool:
        """Whether the Slice runs from the front to the number of places that are scattered to."""
        start, end, _, step = (*map(self._analysis.shaped, node.inputs[1:]), None, None, None, None)[:4]
        bounds = [None if x is None or x.known is None else x.known.ravel().tolist() for x in (start, end, step)]
        return self._count is not None and bounds == [[0], [self._count], None if step is None else [1]]
