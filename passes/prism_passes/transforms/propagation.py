"""One sweep from the inputs down, which finds the values that are known ahead of time and the types that follow.

ONNX's inference stops at private operators, and at shape arithmetic such as Div or Where.
"""

import functools
from collections.abc import Hashable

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
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.rule import traced_results
from prism_passes.transforms.canonicalize import erase_with_dead_producers
from prism_passes.transforms.partial_values import SHAPE_INPUTS, Partly, evaluate_partly, shaped_by
from prism_passes.transforms.shape_inference import infer_shapes

_SIZES = (types.BOOL, types.INT32, types.INT64)


class Knowledge:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.values: dict[Value, Array] = {}
        self._partly: dict[Value, Partly] = {}
        self._folded_bytes = 0
        self._constants: dict[Value, Hashable] = {}
        self._barren: set[Hashable] = set()
        """The signatures and constant operands of nodes from which nothing was learnt."""

    def call(self, node: Node) -> Call:
        """The node's call, as if each operand with a known value were a constant."""
        return Call.of_node(node, self.values)

    def materialize(self, value: Value) -> None:
        """Replace a known value by a constant, and erase what only it needed."""
        program, producer = self.program, self.program.producer(value)
        if value not in self.values or producer is None:
            return
        program.replace(value, Builder(producer).constant(self.values.pop(value)).results[0])
        self.forget_with_dead_producers(producer)

    def materialize_results(self, node: Node) -> None:
        for result in [] if node.erased else list(node.results):
            if not node.erased and self.program.is_used(result):
                self.materialize(result)

    def replace(self, old: Value, new: Value) -> None:
        self.program.replace(old, new)
        if old in self.values:
            self.values[new] = self.values[old]

    def forget_with_dead_producers(self, node: Node) -> None:
        # The memory of an erased value is reused, so nothing may stay known about it.
        for value in erase_with_dead_producers(node):
            self.values.pop(value, None)
            self._partly.pop(value, None)
            self._constants.pop(value, None)

    def learn_from(self, graph: Graph) -> None:
        for node in graph.nodes():
            for region in node.regions.values():
                self.learn_from(region)
            self.learn(node)

    def learn(self, node: Node) -> None:
        if node.regions:
            if node.is_a("If"):
                self._join_branches(node)
        elif node.is_a("Constant"):
            self._constants[node.results[0]] = node.attribute_key
        elif not (self.values.keys().isdisjoint(node.operands) and self._partly.keys().isdisjoint(node.operands)):
            self._learn(node)
        elif (key := (node.signature, *map(self._constants.get, node.operands))) not in self._barren:
            revision = self.program.revision
            self._learn(node)
            has_value = any(result in self.values or result in self._partly for result in node.results)
            if revision == self.program.revision and not has_value:
                self._barren.add(key)

    def learn_from_constants(self, graph: Graph) -> None:
        known: set[Value] = set()
        for node in graph.nodes(structural=True):
            if known.issuperset(node.operands):
                if not node.is_structural:
                    self.learn(node)
                known.update(node.results)

    def _join_branches(self, choice: Node) -> None:
        for result, *yielded in zip(choice.results, *(x.results for x in choice.regions.values()), strict=False):
            first, second = map(self.program.tensor_type, yielded)
            if first and second and first.shape is not None and second.shape is not None and first.rank == second.rank:
                sizes = (a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
                self.refine(result, TensorType(first.dtype, tuple(sizes)))

    def _learn(self, node: Node) -> None:
        try:
            call = self.call(node)
            is_traced = call.operator.schema is None or _is_other_arithmetic_of_sizes(call)
            traced = traced_results(call) if is_traced else ()
            inferred = call.result_types() if call.operator.schema else [None if x is None else x.type for x in traced]
        except Refusal:
            return
        for result, found in zip(node.results, inferred, strict=False):
            self.refine(result, found)
        if node.is_a(*SHAPE_INPUTS) and inferred[0] and (shape := self._part(node, SHAPE_INPUTS[node.operator.kind])):
            self.refine(node.results[0], shaped_by(shape, node, inferred[0]))
        if self._folded_bytes > limits.MOST_FOLDED_BYTES:
            return
        for result, tensor in zip(node.results, traced, strict=False):
            if tensor is not None and tensor.constant is not None and (tensor.dtype in _SIZES or node.is_a("CastLike")):
                self.values[result] = tensor.constant
                self.refine(result, tensor.type)
        arrays = [None if value is None else self._array(value) for value in node.inputs]
        if (array := evaluation.evaluate(call, arrays, limits.LARGEST_FOLDED_VALUE)) is not None:
            self.values[node.results[0]] = array
            self._folded_bytes += array.nbytes
        elif partly := evaluate_partly(node, call, arrays, functools.partial(self._part, node)):
            if partly.is_known.all():
                self.values[node.results[0]] = partly.values
            elif partly.is_known.any():
                self._partly[node.results[0]] = partly

    def _array(self, value: Value) -> Array | None:
        return self.values[value] if value in self.values else self.program.constant(value)

    def _part(self, node: Node, index: int) -> Partly | None:
        value = node.operands[index]
        return self._partly.get(value) or Partly.of(self.program.tensor_type(value), self._array(value))

    def refine(self, value: Value, found: TensorType | None) -> None:
        program = self.program
        old = program.tensor_type(value)
        if found is None or (old is None and program.spelling(value) != types.UNKNOWN):
            return
        if old is not None:  # where the two disagree, the declaration is stale: exporters leave such in branches
            found = found.merged(old) or (found if found.dtype == old.dtype else old)
        if found != old:
            program.set_type(value, str(found))


def _is_other_arithmetic_of_sizes(call: Call) -> bool:
    """Such as a Split of a shape, which is folded through its rules."""
    known = [operand.contents is not None for operand in call.operands if operand]
    if not known or call.operator.kind in evaluation.FOLDABLE:
        return False
    first = call.operands[0]
    return known[0] if call.operator.kind == "CastLike" else all(known) and bool(first and first.type.dtype in _SIZES)


def refine_types(program: Program) -> None:
    """Past where ONNX's inference stops, and without changing a node."""
    infer_shapes(program)
    knowledge = Knowledge(program)
    for function in program.functions:
        knowledge.learn_from(function.body)


def fold_constants(knowledge: Knowledge) -> None:
    # Backwards, so that a chain of known values becomes one constant.
    for node in reversed(list(knowledge.program.walk())):
        knowledge.materialize_results(node)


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
            knowledge.learn_from(function.body)
            for node in function.body.walk():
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
