"""Reverse-mode differentiation: one sweep from the result to the parameters, which adds each node's gradient rule."""

import operator
from collections.abc import Collection, Mapping, Sequence

from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import ModelError, Refusal
from prism_passes.rewrite.gradient import Gradient, Use
from prism_passes.rewrite.plan import Plan
from prism_passes.rewrite.planner import NO_RULE
from prism_passes.training import activity
from prism_passes.training.embeddings import gradient_of_node
from prism_passes.training.emission import Emitter
from prism_passes.transforms.propagation import propagate
from prism_passes.transforms.shape_inference import size_names


class Backward:
    def __init__(self, emitter: Emitter, parameters: Collection[Value], blockers: Mapping[Node, str]) -> None:
        """`blockers` says why a node could not be decomposed into operators with gradient rules."""
        self._emitter, self._program = emitter, emitter.program
        self._blockers = blockers
        self._knowledge = propagate(self._program)
        self._varied = activity.varied_values(self._program, parameters)
        self._size_names = size_names(self._program.main)
        self._nodes = self._program.main.body.nodes()
        self._plans: dict[tuple[Gradient, Use], Plan] = {}
        self._gradients: dict[Value, Value] = {}

    def run(self, result: Value, seed: Value) -> dict[Value, Value]:
        """The gradient of each value that one reaches."""
        self._gradients = {result: seed}
        for node in reversed(self._nodes):
            is_reached = any(value in self._gradients and value in self._varied for value in node.results)
            if is_reached and any(value in self._varied for value in node.values_read()):
                try:
                    self._step(node)
                except Refusal as refusal:
                    remedy = "" if "; " in str(refusal) else "; leave out what lies before it with --wrt or --frozen"
                    raise ModelError(node.diagnostic(f"cannot be differentiated: {refusal}{remedy}")) from None
        return self._gradients

    def _step(self, node: Node) -> None:
        if (rule := gradient_of_node(node)) is None:
            blocker = self._blockers.get(node, NO_RULE)
            raise Refusal("it has no gradient rule" + ("" if blocker == NO_RULE else f", and {blocker}"))
        outputs, inputs = self._outputs_to_read(node), node.inputs
        seeds = [None if value is None else self._gradients.get(value) for value in node.outputs]
        use = Use(
            activity.varying_call(node, self._varied, self._knowledge),
            tuple(None if value is None else self._program.tensor_type(value) for value in outputs),
            tuple(seed is not None for seed in seeds),
            tuple(value is not None and value in self._varied for value in inputs),
            self._numbered_sizes([*node.outputs, *inputs]),
        )
        for operand, is_varied in zip(use.call.operands, use.varied, strict=True):
            if is_varied and operand and operand.type.dtype not in types.FLOATS:
                raise Refusal(f"it works on {operand.type.dtype}; differentiate the model before it is quantized")
        if (rule, use) not in self._plans:
            self._plans[rule, use] = self._emitter.plan(rule.trace(use, self._emitter.opset))
        name = f"{node.name or node.operator.kind}_grad"
        gradients = self._emitter.write(self._plans[rule, use], [*seeds, *outputs, *inputs], name)
        for value, gradient in zip(inputs, gradients, strict=True):
            if value is not None and gradient is not None:
                self._accumulate(value, gradient, name)

    def _accumulate(self, value: Value, gradient: Value, name: str) -> None:
        if value in self._gradients:
            (gradient,) = self._emitter.apply(operator.add, [self._gradients[value], gradient], name)
        self._gradients[value] = gradient

    def _numbered_sizes(self, values: Sequence[Value | None]) -> tuple[tuple[int, ...], ...]:
        """Numbered afresh for each node, so that equal layers share a plan."""
        numbers: dict[str, int] = {}
        named = [() if value is None else self._size_names.get(value, ()) for value in values]
        return tuple(tuple(numbers.setdefault(name, len(numbers)) for name in names) for names in named)

    def _outputs_to_read(self, node: Node) -> list[Value | None]:
        """Attention turns the NaN of a fully masked row into 0. The softmax's gradient has to read that 0."""
        y = node.results[0]
        for user in self._program.users(y) if node.is_a("Softmax") else ():
            if user.is_a("Where") and _is_zero_for_nan(self._program, user, y):
                others = [x for x in self._program.users(y) if x in self._nodes and x is not user]
                if all(other.is_a("IsNaN", "Shape") for other in others):
                    return [user.results[0]]
        return node.outputs


def _is_zero_for_nan(program: Program, where: Node, y: Value) -> bool:
    condition, zero, kept = where.operands
    test, constant = program.producer(condition), program.constant(zero)
    if test is None or constant is None or constant.size != 1 or constant.any():
        return False
    return test.is_a("IsNaN") and test.operands[0] == kept == y and where.results[0].type == y.type
