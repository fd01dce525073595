"""One sweep from the inputs down, which finds the values that are known ahead of time and the types that follow.

ONNX's inference stops at private operators, and at shape arithmetic such as Div or Where.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from prism_passes import limits
from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder, inline_region
from prism_passes.dialect.graph import Graph, Inference
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite import evaluation
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.rule import traced_result_types
from prism_passes.transforms.canonicalize import erase_with_dead_producers
from prism_passes.transforms.shape_inference import infer_shapes

_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}


@dataclass(frozen=True)
class _Partly:
    """Integers of which only some are known, as in a shape with a dynamic size. The others hold 1."""

    values: Array
    is_known: Array


class Knowledge:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.values: dict[Value, Array] = {}
        self._partly: dict[Value, _Partly] = {}
        self._folded_bytes = 0
        self._constants: dict[Value, Hashable] = {}
        self._barren: set[Hashable] = set()
        """The signatures and constant operands of nodes from which nothing was learnt."""

    def call(self, node: Node) -> Call:
        """The node's call, as if each operand with a known value were a constant."""
        return Call.of_node(node, self.values)

    def materialize(self, value: Value) -> None:
        """Replace a known value by a constant, and erase what only it needed."""
        program, producer = self._program, self._program.producer(value)
        if value not in self.values or producer is None:
            return
        array = self.values.pop(value)
        call = Call.of_constant(array, program.opsets.get("", 1))
        constant = Builder(producer).add(call.operator, [], [str(TensorType.of_array(array))], call.attributes.values())
        program.replace(value, constant.results[0])
        self.forget_with_dead_producers(producer)

    def replace(self, old: Value, new: Value) -> None:
        self._program.replace(old, new)
        if old in self.values:
            self.values[new] = self.values[old]

    def forget_with_dead_producers(self, node: Node) -> None:
        # The memory of an erased value is reused, so nothing may stay known about it.
        for value in erase_with_dead_producers(node):
            self.values.pop(value, None)
            self._partly.pop(value, None)
            self._constants.pop(value, None)

    def learn(self, node: Node) -> None:
        if node.regions:
            return
        if node.is_a("Constant"):
            self._constants[node.results[0]] = node.attribute_key
        elif not (self.values.keys().isdisjoint(node.operands) and self._partly.keys().isdisjoint(node.operands)):
            self._learn(node)
        elif (key := (node.signature, *map(self._constants.get, node.operands))) not in self._barren:
            revision = self._program.revision
            self._learn(node)
            has_value = any(result in self.values or result in self._partly for result in node.results)
            if revision == self._program.revision and not has_value:
                self._barren.add(key)

    def learn_from_constants(self, graph: Graph) -> None:
        known: set[Value] = set()
        for node in graph.nodes(structural=True):
            if known.issuperset(node.operands):
                if not node.is_structural:
                    self.learn(node)
                known.update(node.results)

    def _learn(self, node: Node) -> None:
        try:
            call = self.call(node)
            inferred = call.result_types() if call.operator.schema else traced_result_types(call)
        except Refusal:
            return
        for result, found in zip(node.results, inferred, strict=False):
            self.refine(result, found)
        if node.is_a(*_SHAPE_INPUTS):
            self.refine(node.results[0], self._shaped_by_operand(node, inferred[0]))
        if self._folded_bytes > limits.MOST_FOLDED_BYTES:
            return
        arrays = [None if value is None else self._array(value) for value in node.inputs]
        if (array := evaluation.evaluate(call, arrays, limits.LARGEST_FOLDED_VALUE)) is not None:
            self.values[node.results[0]] = array
            self._folded_bytes += array.nbytes
        elif partly := self._evaluate_partly(node, call, arrays):
            if partly.is_known.all():
                self.values[node.results[0]] = partly.values
            elif partly.is_known.any():
                self._partly[node.results[0]] = partly

    def _array(self, value: Value) -> Array | None:
        return self.values[value] if value in self.values else self._program.constant(value)

    def refine(self, value: Value, found: TensorType | None) -> None:
        program = self._program
        old = program.tensor_type(value)
        if found is None or (old is None and program.spelling(value) != types.UNKNOWN):
            return
        if old is not None and old.shape is not None:
            if found.shape is None or found.rank != old.rank:
                return
            sizes = zip(old.shape, found.shape, strict=True)
            found = TensorType(old.dtype, tuple(size if size is not None else new for size, new in sizes))
        if found != old:
            program.set_type(value, str(found))

    def _shaped_by_operand(self, node: Node, inferred: TensorType | None) -> TensorType | None:
        shape = self._partial(node.operands[_SHAPE_INPUTS[node.operator.kind]])
        if inferred is None or shape is None or shape.values.ndim != 1:
            return None
        # In a Reshape 0 and -1 stand for other sizes, and in an Expand 1 does.
        least = 2 if node.is_a("Expand") else 1
        sizes = [int(n) if known and n >= least else None for n, known in zip(*vars(shape).values(), strict=True)]
        if node.is_a("Expand"):
            data = self._program.tensor_type(node.operands[0])
            if data is None or data.shape is None:
                return None
            rank = max(len(sizes), len(data.shape))
            ones = [True] * (rank - len(sizes)) + [*(shape.is_known & (shape.values == 1))]
            own = (1,) * (rank - len(data.shape)) + data.shape
            triples = zip([None] * (rank - len(sizes)) + sizes, own, ones, strict=True)
            sizes = [size or (old if is_one or old != 1 else None) for size, old, is_one in triples]
        return TensorType(inferred.dtype, tuple(sizes))

    def _partial(self, value: Value) -> _Partly | None:
        if value in self._partly:
            return self._partly[value]
        tensor, array = self._program.tensor_type(value), self._array(value)
        if tensor is None or tensor.dtype.kind not in "bi" or not tensor.is_static or (tensor.rank or 0) > 1:
            return None
        shape = [size or 0 for size in tensor.shape or ()]
        if max(shape, default=0) > 16:
            return None
        return _Partly(np.ones(shape, tensor.dtype) if array is None else array, np.full(shape, array is not None))

    def _evaluate_partly(self, node: Node, call: Call, arrays: Sequence[Array | None]) -> _Partly | None:
        if node.is_a("Shape") and (sizes := evaluation.read_sizes(call)) is not None:
            values = np.array([1 if size is None else size for size in sizes], np.int64)
            return _Partly(values, np.array([size is not None for size in sizes], bool))
        if not node.is_a("Concat", *evaluation.MOVING, *evaluation.ELEMENTWISE):
            return None
        count = 1 if node.is_a(*evaluation.MOVING) else len(arrays)
        parts = [part for value in node.operands[:count] if (part := self._partial(value))]
        if len(parts) != count or not any(part.is_known.any() for part in parts):
            return None

        def run(data: Sequence[Array]) -> Array | None:
            given = [*data, *arrays[count:]]
            operands = [*(Operand.of(TensorType.of_array(array), array) for array in data), *call.operands[count:]]
            other = Call(call.operator, call.serialized_attributes, tuple(operands), call.wanted)
            return evaluation.evaluate(other, given, limits.LARGEST_FOLDED_VALUE)

        try:
            if (result := run([part.values for part in parts])) is None:
                return None
            flags = [part.is_known for part in parts]
            is_elementwise = node.is_a(*evaluation.ELEMENTWISE)
            is_known = np.all(np.broadcast_arrays(*flags), axis=0) if is_elementwise else run(flags)
        except Refusal:
            return None
        return None if is_known is None else _Partly(np.where(is_known, result, 1).astype(result.dtype), is_known)


def propagate(program: Program, *, spares_ifs: bool = False) -> Knowledge:
    """Refine the types, and put in the place of each If with a known condition the branch that it takes.

    With `spares_ifs`, an If stays unless it hides the rank of a result.
    """
    while True:
        infer_shapes(program)
        knowledge, choices = Knowledge(program), []
        for function in program.functions:
            if function.inferred_at == program.revision and function.inference is Inference.COMPLETE:
                knowledge.learn_from_constants(function.body)
                continue
            for node in function.body.walk():
                knowledge.learn(node)
                if node.is_a("If") and node.operands[0] in knowledge.values and not (spares_ifs and _is_ranked(node)):
                    choices.append((node, bool(knowledge.values[node.operands[0]].all())))
        if not choices:
            return knowledge
        for node, condition in reversed(choices):
            _take_branch(node, condition)


def _is_ranked(node: Node) -> bool:
    return all(tensor and tensor.rank is not None for tensor in map(node.program.tensor_type, node.results))


def _take_branch(node: Node, condition: bool) -> None:
    branch = node.regions["then_branch" if condition else "else_branch"]
    for old, new in zip(node.results, inline_region(branch, [], Builder(node)), strict=True):
        node.program.replace(old, new)
    erase_with_dead_producers(node)
