"""Fusions: decomposition rules run backwards.

A fusion only guesses the operands and attributes of the call that ends at a node. The engine then traces that call's
rules, and fuses if the graph is exactly one of the traces. So a wrong guess costs time but never changes a result, and
whatever a rule writes is recognised without spelling it a second time. formula.py is for what other people write.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import AttributeProto

from prism_passes.dialect import attributes, operators
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import without_trailing_none
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Refusal
from prism_passes.matching.formula import Miss
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.rule import rules_for
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rewrite.trace import Step, Trace


@dataclass(frozen=True)
class Probe:
    """A value to look upstream from. A path that does not exist gives a false probe, as do all paths from it."""

    program: Program
    value: Value | None

    def through(self, kind: str, index: int = 0) -> "Probe":
        """An input of the operator that computes this value, if that is a `kind`."""
        producer = None if self.value is None else self.program.producer(self.value)
        inputs = producer.inputs if producer and producer.is_a(kind) else []
        return Probe(self.program, inputs[index] if index < len(inputs) else None)

    def past(self, kind: str) -> "Probe":
        return self.through(kind) or self

    def attribute(self, name: str) -> Any:
        producer = None if self.value is None else self.program.producer(self.value)
        return producer.attribute(name) if producer else None

    @property
    def constant(self) -> Array | None:
        return None if self.value is None else self.program.constant(self.value)

    def __bool__(self) -> bool:
        return self.value is not None


@dataclass(frozen=True)
class Guess:
    inputs: Sequence[Probe]
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Match:
    call: Call
    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    """Where the graph computes each of the operator's outputs, if it does."""


@dataclass(frozen=True)
class Fusion:
    kind: str
    guess: Callable[[Probe], Guess | None]
    dynamic_axis: int | None

    def match(self, node: Node) -> Match | None:
        for call, inputs, matcher in self._attempts(node):
            if outputs := matcher.outputs(node.results[0]):
                return Match(call, inputs, outputs)
        return None

    def misses(self, node: Node) -> Iterator[Miss]:
        for _, _, matcher in self._attempts(node):
            if not matcher.outputs(node.results[0]):
                yield Miss(self.kind, [matcher.difference], matcher.visited)

    def _attempts(self, node: Node) -> Iterator[tuple[Call, Sequence[Value | None], "_Matcher"]]:
        program = node.program
        guess = self.guess(Probe(program, node.results[0])) if len(node.results) == 1 else None
        if guess is None:
            return
        # A rule may have cast any of its inputs first.
        for probes in itertools.product(*(dict.fromkeys([probe.past("Cast"), probe]) for probe in guess.inputs)):
            inputs = without_trailing_none(probe.value for probe in probes)
            for call in self._calls(program, inputs, guess.attributes):
                for trace in _traces(call, program.opsets.get("", 1)):
                    yield call, inputs, _Matcher(program, trace, inputs)

    def _calls(self, program: Program, inputs: Sequence[Value | None], values: Mapping[str, Any]) -> Iterator[Call]:
        operator = program.operator(self.kind)
        known = [None if value is None else program.tensor_type(value) for value in inputs]
        is_typed = all(value is None or found for value, found in zip(inputs, known, strict=True))
        if operator.schema is None or not known or known[0] is None or not is_typed:
            return
        protos = [
            attributes.from_python(name, value, operators.kind_of(operator.attribute_schemas[name]))
            for name, value in values.items()
            if value is not None
        ]
        # The graph may know more about shapes now than it did when the rule ran.
        first, *rest = known
        assert first is not None
        vaguer = tuple(None if axis == self.dynamic_axis else size for axis, size in enumerate(first.shape or ()))
        for shape in dict.fromkeys([first.shape, vaguer if first.shape else None, None]):
            operands = [Operand(x) if x else None for x in (TensorType(first.dtype, shape), *rest)]
            yield Call.of(operator, protos, operands, [True] * operator.schema.max_output)


FUSIONS: list[Fusion] = []


def fusion(
    kind: str, *, dynamic_axis: int | None = None
) -> Callable[[Callable[[Probe], Guess | None]], Callable[[Probe], Guess | None]]:
    """Register a guess at the call whose first output is the probe's value.

    `dynamic_axis` is an axis of the first input for which the rules write different operators when its size is static.
    """

    def register(guess: Callable[[Probe], Guess | None]) -> Callable[[Probe], Guess | None]:
        FUSIONS.append(Fusion(kind, guess, dynamic_axis))
        return guess

    return register


def _traces(call: Call, opset: int) -> Iterator[Trace]:
    for rule in rules_for(call.operator):
        try:
            yield rule.trace(call, opset)
        except Refusal:
            continue


class _Matcher:
    def __init__(self, program: Program, trace: Trace, inputs: Sequence[Value | None]) -> None:
        self._program = program
        self._trace = trace
        self.visited: list[Node] = []
        self.difference = ""
        """The first place where the graph is not the trace."""
        self._found: dict[Tensor | None, Value | None] = {None: None, **dict(zip(trace.inputs, inputs, strict=True))}

    def outputs(self, root: Value) -> list[Value | None] | None:
        first, *others = self._trace.outputs
        return [root, *map(self._find, others)] if self._matches(first, root) else None

    def _matches(self, tensor: Tensor | None, value: Value | None) -> bool:
        if tensor is None or value is None:
            return tensor is None and value is None
        if tensor in self._found:
            return value in {self._found[tensor]}  # comparing a value with None raises
        if tensor.constant is not None:
            constant = self._program.constant(value)
            same_type = constant is not None and TensorType.of_array(constant) == tensor.type
            return same_type and constant is not None and constant.tobytes() == tensor.constant.tobytes()
        node, step = self._program.producer(value), tensor.step
        if node is None or step is None or node.results.index(value) != step.outputs.index(tensor):
            return False
        if not _same_operator(step, node):
            self.difference = f"it has {_written(node.operator, node.attributes)} in place of "
            self.difference += _written(step.call.operator, step.call.attributes)
            return False
        self.visited.append(node)
        if not all(map(self._matches, step.inputs, node.inputs)):
            self.difference = self.difference or f"an operand of its {node.operator} is not what the rule writes"
            return False
        self._found[tensor] = value
        return True

    def _find(self, tensor: Tensor | None) -> Value | None:
        """Look downstream of the match for an output that the first one does not depend on."""
        if tensor in self._found or tensor is None or tensor.step is None or not tensor.step.inputs:
            return self._found.get(tensor)
        source = self._find(tensor.step.inputs[0])
        users = [] if source is None else self._program.users(source)
        return next((result for user in users for result in user.results if self._matches(tensor, result)), None)


def _written(operator: operators.Operator, protos: Mapping[str, AttributeProto]) -> str:
    listed = ", ".join(f"{name}={attributes.python_value(proto)}" for name, proto in protos.items())
    return f"{operator}<{listed}>" if listed else str(operator)


def _same_operator(step: Step, node: Node) -> bool:
    call = step.call
    if node.operator != call.operator or len(node.inputs) != len(step.inputs):
        return False
    for name, schema in call.operator.attribute_schemas.items():
        pair: list[AttributeProto] = [
            side.get(name, schema.default_value) for side in (call.attributes, node.attributes)
        ]
        if pair[0] != pair[1] and not (name == "axis" and _same_axis(node, pair[0].i, pair[1].i)):
            return False
    return True


def _same_axis(node: Node, first: int, second: int) -> bool:
    operand = node.program.tensor_type(node.operands[0])
    return node.is_a("Softmax", "LogSoftmax") and operand is not None and abs(first - second) == operand.rank
