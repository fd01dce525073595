"""The facts about one node's results: from its shape function, or else from ONNX's inference or from its rules."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from onnx import TypeProto, helper, shape_inference

from prism_passes import limits
from prism_passes.analysis import dims
from prism_passes.analysis.dims import Dim
from prism_passes.analysis.shaped import Constraints, Shaped
from prism_passes.dialect import types
from prism_passes.dialect.operators import ML, Operator
from prism_passes.dialect.program import Node, Value
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite import Tensor, folding
from prism_passes.rewrite.call import INFERENCE_ERRORS, Call
from prism_passes.rewrite.rule import rules_for, traced_results
from prism_passes.rules.onnx_mlir import rules_for_extra

Fact: TypeAlias = Shaped | str
"""Of a value that is not a tensor of a known rank, only the spelling of its type."""
_Results: TypeAlias = tuple[Sequence[Fact], str | None]
_SIZES = (types.BOOL, types.INT32, types.INT64)


def spelling_of(fact: Fact) -> str:
    return fact if isinstance(fact, str) else fact.spelling


class NodeInference(Constraints):
    """Equal facts are one object, so that a node like an earlier one costs a look-up."""

    def __init__(self, *, are_checked: bool) -> None:
        super().__init__(are_checked=are_checked)
        self._interned: dict[Hashable, Shaped] = {}
        self._solved: dict[Hashable, _Results] = {}
        self._folded_bytes = 0
        self.of_input = functools.cache(lambda function, position, spelling, sizes: self.fact_of(spelling, sizes))
        self.named_size = functools.cache(lambda name: self.new_symbol())

    def fact_of(self, spelling: str, sizes: Sequence[Dim | None] = ()) -> Fact:
        """Its dynamic sizes are those in `sizes`, or else new symbols."""
        tensor = types.read_tensor(spelling)
        if tensor is None or tensor.shape is None:
            return spelling
        pairs = zip(tensor.shape, sizes if len(sizes) == tensor.rank else [None] * len(tensor.shape), strict=True)
        shape = [size if size is not None else named or self.new_symbol() for size, named in pairs]
        return self._intern(Shaped(tensor.dtype, shape))

    def _intern(self, x: Shaped) -> Shaped:
        known = x.known if x.known is None else tuple(x.known.flat) if x.constant is None else x.known.tobytes()
        return self._interned.setdefault((x.dtype, x.shape, known), x)

    def merged(self, inferred: Fact, declared: str, *, trusts_sizes: bool) -> Fact | None:
        """None if they contradict each other."""
        if declared == types.UNKNOWN or (isinstance(inferred, Shaped) and declared == inferred.spelling):
            return inferred
        ours, theirs = types.read_tensor(spelling_of(inferred)), types.read_tensor(declared)
        if theirs is None or (ours and ours.dtype != theirs.dtype):  # the verifier says if that is wrong
            is_better = declared == types.without_shapes(spelling_of(inferred))
            return inferred if is_better else self.fact_of(declared)
        if not trusts_sizes and isinstance(inferred, Shaped):
            return inferred
        if not trusts_sizes:
            theirs = TensorType(theirs.dtype, theirs.shape and (None,) * len(theirs.shape))
        if (both := theirs.merged(ours or theirs)) is None:
            return None
        if isinstance(inferred, Shaped):
            return inferred if both == ours else self.fact_of(str(both), inferred.shape)
        return self.fact_of(str(both))

    def joined(self, first: Fact, second: Fact) -> Fact:
        """What holds of a value that is one of the two."""
        if isinstance(first, Shaped) and isinstance(second, Shaped) and first.rank == second.rank:
            sizes = zip(first.shape, second.shape, strict=True)
            return first.with_shape([a if a == b else self.new_symbol() for a, b in sizes])
        return (
            first if first == second else types.without_shapes(spelling_of(second if first == types.UNKNOWN else first))
        )

    def results_of(self, node: Node, operands: Sequence[Fact | None], values: Mapping[Value, Array]) -> _Results:
        """And why ONNX does not allow the node, if it does not."""
        declared = map(node.program.spelling, node.results)
        key = node.dialect_name, node.operator.opset, node.attribute_key, len(operands), *operands, *declared
        if (solved := self._solved.get(key)) is None:
            symbol_count = self.symbol_count
            facts, problem = self._infer(node, operands, values)
            solved = [self._intern(x) if isinstance(x, Shaped) else x for x in facts], problem
            if symbol_count == self.symbol_count:
                self._solved[key] = solved
        return solved

    def _infer(self, node: Node, operands: Sequence[Fact | None], values: Mapping[Value, Array]) -> _Results:
        if node.is_a("Constant"):
            is_numeric = node.constant is not None and node.constant.dtype != object
            if node.constant is not None:
                return [Shaped(node.constant.dtype, node.constant.shape, node.constant if is_numeric else None)], None
            return [self.fact_of(node.program.spelling(node.results[0]))], None
        if any(proto.ref_attr_name for proto in node.attributes.values()):
            return [], None
        try:
            call = Call.of_node(node, values)
        except Refusal:
            return self._by_onnx(node, operands), None
        problem, typed = None, list[TensorType | None]()
        try:
            typed = call.result_types() if call.operator.schema else []
        except Refusal as refusal:
            problem = str(refusal).removeprefix(f"{call.operator}: ")
        shaped = [x if isinstance(x, Shaped) else None for x in operands]
        results: Sequence[Fact] | None = None
        if shaped == list(operands) and (self.are_checked or not problem):
            with suppress(Refusal):
                results = self.by_shape_function(call, shaped)
        if results is None and not problem:
            results = self._by_others(node, call, typed, operands)
        return self._folded(call, shaped, results or []), problem

    def _by_others(
        self, node: Node, call: Call, typed: Sequence[TensorType | None], operands: Sequence[Fact | None]
    ) -> Sequence[Fact]:
        first = call.operands[0] if call.operands else None
        is_of_sizes = first and first.type.dtype in _SIZES and all(x.contents is not None for x in call.operands if x)
        is_vague = not any(x and x.rank is not None for x in typed) and all(
            x.type.rank is not None for x in call.operands if x
        )
        is_static = all(x.type.is_static for x in call.operands if x)
        is_vague |= call.operator.domain == ML and is_static and not all(x.is_static for x in typed if x)
        if call.operator.schema is None or is_vague or (is_of_sizes and call.operator.kind not in folding.FOLDABLE):
            traced = traced_results(call, rules_for_extra(node) or rules_for(call.operator))
            if any(x is not None for x in traced):
                return list(map(self._of_traced, traced))
        if all(x and x.is_static for x, is_wanted in zip(typed, call.wanted, strict=False) if is_wanted):
            return [self.fact_of(str(x or types.UNKNOWN)) for x in typed]
        return self._by_onnx(node, operands, typed)

    def _of_traced(self, x: Tensor | None) -> Fact:
        if x is not None and x.constant is not None and x.dtype in _SIZES:
            return Shaped.of(x.constant)
        return types.UNKNOWN if x is None else self.fact_of(str(x.type))

    def _by_onnx(
        self, node: Node, operands: Sequence[Fact | None], typed: Sequence[TensorType | None] = ()
    ) -> list[Fact]:
        """It passes on the names of sizes, and knows sequences. `typed` has corrections, and so comes first."""
        symbols = [
            *dict.fromkeys(n for x in operands if isinstance(x, Shaped) for n in x.shape if not dims.is_static(n))
        ]

        def named(x: Fact | None) -> Hashable:
            if not isinstance(x, Shaped):
                return x
            return types.code_of(x.dtype), tuple(n if dims.is_static(n) else f"#{symbols.index(n)}" for n in x.shape)

        attributes = tuple(proto.SerializeToString() for proto in node.attributes.values())
        inferred, facts = _onnx_types(node.operator, attributes, tuple(map(named, operands)), len(node.outputs)), []
        for index, proto in enumerate(inferred):
            names = [dim.dim_param for dim in proto.tensor_type.shape.dim]
            spelling = str((typed[index] if index < len(typed) else None) or types.spell(proto))
            facts.append(self.fact_of(spelling, [symbols[int(x[1:])] if x.startswith("#") else None for x in names]))
        return facts

    def _folded(self, call: Call, operands: Sequence[Shaped | None], results: Sequence[Fact]) -> Sequence[Fact]:
        first = results[0] if results else None
        if first is not None and self._folded_bytes <= limits.MOST_FOLDED_BYTES:
            if not isinstance(first, Shaped) or first.known is None:
                arrays = [None if x is None else x.constant for x in operands]
                with suppress(Refusal):
                    if (array := folding.evaluate(call, arrays, limits.LARGEST_FOLDED_VALUE)) is not None:
                        results = [Shaped.of(array)]
            self._folded_bytes += sum(x.known.nbytes for x in results if isinstance(x, Shaped) and x.known is not None)
            return results
        return [x.with_shape(x.shape) if isinstance(x, Shaped) and x.dtype not in _SIZES else x for x in results]


@functools.lru_cache(maxsize=4096)
def _onnx_types(
    operator: Operator, attributes: tuple[bytes, ...], operands: tuple[Hashable, ...], count: int
) -> list[TypeProto]:
    inputs = {
        f"x{index}": helper.make_tensor_type_proto(*x) if isinstance(x, tuple) else types.read(str(x)) or TypeProto()
        for index, x in enumerate(operands)
        if x is not None
    }
    names = [name if (name := f"x{index}") in inputs else "" for index in range(len(operands))]
    proto, inferred = helper.make_node(operator.kind, names, [f"y{index}" for index in range(count)]), {}
    for attribute in attributes:
        proto.attribute.add().ParseFromString(attribute)
    if operator.schema and types.UNKNOWN not in operands:
        with suppress(*INFERENCE_ERRORS):
            proto.domain, imports = operator.domain, [helper.make_opsetid(operator.domain, operator.opset)]
            inferred = shape_inference.infer_node_outputs(operator.schema, proto, inputs, opset_imports=imports)
    return [inferred.get(name, TypeProto()) for name in proto.output]
