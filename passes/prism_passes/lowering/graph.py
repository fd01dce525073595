"""Lowering a graph: each node by its lowering, or by the planner's route to operators that have one."""

from collections.abc import Mapping, Sequence
from functools import partial

import prism_passes.lowering.operators  # noqa: F401  (registers the lowerings)
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.graph import Graph
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import NEWEST_OPSET, without_trailing_none
from prism_passes.dialect.program import Program
from prism_passes.errors import Misfit, ModelError, Refusal
from prism_passes.lowering import narrowing
from prism_passes.lowering.function import Function
from prism_passes.lowering.operators.loss import check_labels
from prism_passes.lowering.panels import feeds_one_product
from prism_passes.lowering.registry import Lowerable, lowering_for
from prism_passes.lowering.requested_sizes import check_requested_sizes
from prism_passes.lowering.tensor import Tensor
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.plan import Plan, PlannedLoop
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.trace import Step
from prism_passes.rules.loss import LIKELIHOOD, LOSSES


class _Declined(Exception):
    """A lowering has refused a call, so the node has to be routed again."""


class GraphLowering:
    def __init__(self, f: Function, program: Program) -> None:
        self._f = f
        self._program = program
        self._target = Lowerable()
        self._planner = Planner(self._target, NEWEST_OPSET)
        self._tensors: dict[Value, Tensor] = {}

    def lower(self, graph: Graph, *arguments: Tensor) -> list[Tensor]:
        if len(arguments) != len(graph.arguments):
            raise Misfit(f"its subgraph takes {len(graph.arguments)} inputs, and is given {len(arguments)}")
        tensors = self._tensors
        tensors.update(zip(graph.arguments, arguments, strict=True))
        for node in graph.nodes():
            try:
                results = self._lower_node(node, [None if value is None else tensors[value] for value in node.inputs])
            except Refusal as refusal:
                raise ModelError(node.diagnostic(f"cannot be compiled: {refusal}")) from None
            tensors.update((v, x) for v, x in zip(node.results, results, strict=False) if x is not None)
        return [tensors[value] for value in graph.results]

    def _lower_node(self, node: Node, inputs: list[Tensor | None]) -> Sequence[Tensor | None]:
        self._f.host.subject = str(node)
        if weight := node.weight:
            narrowing.require_type(self._f.device, weight.type.dtype)
            tensor = self._f.weight(weight.type.dtype, [size or 0 for size in weight.type.shape or ()], weight.load)
            tensor.movable_contents = weight.load if feeds_one_product(node) else None
            return [tensor]
        wanted = [output is not None for output in node.outputs]
        if node.is_a(*LOSSES):  # the log-probabilities are stored only if something reads them
            wanted = [True, True] if any(map(self._program.is_used, node.outputs[1:])) else [True]
        call = Call.of(node.operator, node.attributes.values(), map(_operand, inputs), wanted)
        if node.regions:
            if lowering_for(call.operator) is None:  # a rule would not see them
                raise Refusal("its subgraphs have no lowering")
            subgraphs = {name: partial(self.lower, graph) for name, graph in node.regions.items()}
            results = self._apply(call, inputs, subgraphs)
            if len(results) < len(wanted):
                raise Misfit(f"its subgraph gives {len(results)} of its {len(wanted)} outputs")
            return results
        check_requested_sizes(self._f, node, inputs)
        while True:
            try:
                if self._target.objection(call) is None:
                    return self._lower_call(call, inputs)
                return self._plan(call).run(inputs, self._lower_step)
            except _Declined:
                self._planner = Planner(self._target, NEWEST_OPSET)  # its plans may count on that call

    def _plan(self, call: Call) -> Plan:
        try:
            return self._planner.plan(call)
        except Refusal as refusal:
            raise Refusal(self._target.reason_declined(call) or refusal) from None

    def _lower_step(self, step: Step, inputs: list[Tensor | None]) -> Sequence[Tensor | None]:
        if not isinstance(step, PlannedLoop):
            return self._lower_call(step.call, inputs)
        own, captured = inputs[: len(step.call.operands)], inputs[len(step.call.operands) :]
        return self._apply(
            step.call, own, {"body": lambda *given: step.plan.run([*given, *captured], self._lower_step)}
        )

    def _lower_call(self, call: Call, inputs: list[Tensor | None]) -> Sequence[Tensor | None]:
        if self._f.processor is None and call.operator.kind in LOSSES:  # their kernel is for CPUs
            if call.operator.kind == LIKELIHOOD:  # the rule would make a stray label's loss NaN
                ignored = call.attributes.get("ignore_index")
                check_labels(self._f, *filter(None, inputs), ignore_index=None if ignored is None else ignored.i)
            return self._planner.plan(call).run(inputs, self._lower_step)
        try:
            return self._apply(call, inputs, {})
        except Refusal as refusal:
            if isinstance(refusal, Misfit) or self._target.reason_declined(call) is not None:
                raise
            self._target.decline(call, str(refusal))
            raise _Declined from None

    def _apply(self, call: Call, inputs: list[Tensor | None], subgraphs: Mapping[str, object]) -> list[Tensor]:
        binding = lowering_for(call.operator)
        assert binding is not None
        arguments = binding.inputs(call, without_trailing_none(inputs), self._f.known)
        returned = binding.function(self._f, *arguments, **{**binding.keywords(call), **subgraphs})
        results: list[Tensor] = [returned] if isinstance(returned, Tensor) else list(returned)
        for result in results:
            narrowing.require_type(self._f.device, result.dtype)
        if results:
            narrowing.forbid_overflow(self._f, call, inputs, results[0], partial(self._apply, subgraphs=subgraphs))
        return results


def _operand(tensor: Tensor | None) -> Operand | None:
    if tensor is None:
        return None
    operand = Operand.of(tensor.static_type, tensor.constant)
    return operand.expanded_from(tensor.unexpanded.static_type) if tensor.unexpanded else operand
