"""Lowering a whole program: each node by its lowering, or by the planner's route to operators that have one."""

from collections.abc import Mapping, Sequence
from functools import partial

import prism_passes.lowering.operators  # noqa: F401  (registers the lowerings)
from prism_passes.codegen.text import quoted
from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.graph import Graph
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import NEWEST_OPSET, without_trailing_none
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import DType
from prism_passes.dialect.verifier import verify
from prism_passes.errors import Misfit, ModelError, Refusal
from prism_passes.lowering import narrowing
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import BUFFER_VIEW, Function, size_of_view
from prism_passes.lowering.fusing import fuse_for_kernels, reads_scores
from prism_passes.lowering.operators.casts import require_machine_type
from prism_passes.lowering.operators.loss import check_labels
from prism_passes.lowering.registry import Lowerable, lowering_for
from prism_passes.lowering.tensor import Tensor
from prism_passes.module_format import ENTRY_FUNCTION, REFLECTION_KEY, Port, Signature
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.planner import Plan, PlannedLoop, Planner, can_decompose
from prism_passes.rewrite.target import EVERYTHING
from prism_passes.rewrite.trace import Step
from prism_passes.rules.loss import LIKELIHOOD, LOSSES
from prism_passes.toolchain.devices import Device
from prism_passes.toolchain.iree_compiler import Lowered
from prism_passes.transforms.canonicalize import canonicalize, remove_dead_code
from prism_passes.transforms.flex_attention import open_flex_attention
from prism_passes.transforms.local_functions import inline_functions
from prism_passes.transforms.recompose import recompose
from prism_passes.transforms.shape_inference import infer_shapes


def lower(program: Program, device: Device, *, blocks_logits: bool = True) -> Lowered:
    inline_functions(program)
    verify(program)
    if any(node.operator.kind == "FlexAttention" for node in program.walk()):
        infer_shapes(program)
        open_flex_attention(program, Lowerable(), Planner(EVERYTHING, program.opsets.get("", NEWEST_OPSET)))
    recompose(program, kinds=LOSSES)
    remove_dead_code(program)
    canonicalize(program)
    if device.processor is not None:
        fuse_for_kernels(program, blocks_logits=blocks_logits)
    _refuse_unknown_operators(program)
    return _Lowering(program, device).run()


def _refuse_unknown_operators(program: Program) -> None:
    first_of_kind: dict[str, Node] = {}
    for node in program.main.body.nodes():
        if lowering_for(node.operator) is None and not can_decompose(node.operator):
            first_of_kind.setdefault(str(node.operator), node)
    if first_of_kind:
        reason = "cannot be compiled: it has no lowering and no rule in opset {}; run this model on onnxruntime instead"
        raise ModelError(*(node.diagnostic(reason.format(node.operator.opset)) for node in first_of_kind.values()))


class _Declined(Exception):
    """A lowering has refused a call, so the node has to be routed again."""


class _Lowering:
    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        self._f = Function(device)
        self._target = Lowerable()
        self._planner = Planner(self._target, NEWEST_OPSET)
        self._tensors: dict[Value, Tensor] = {}
        self._named_sizes: dict[str, Dim] = {}

    def run(self) -> Lowered:
        main = self._program.main
        ports = [self._input_port(argument) for argument in main.body.arguments]
        views = [self._f.code.fresh() for _ in ports]
        outputs = self._lower_graph(main.body, *map(self._argument, ports, views))
        output_ports = [
            Port(name, types.code_of(x.dtype), [*(x.static_type.shape or ())])
            for name, x in zip(main.result_names, outputs, strict=True)
        ]
        signature = Signature(ports, output_ports, self._program.frozen_inputs, types.INT64 in self._f.device.lacks)
        text = self._module_text(views, [*map(self._f.exportable, outputs)], signature)
        return Lowered(self._program.file, text, self._f.weights, self._f.device)

    def _input_port(self, argument: Value) -> Port:
        program = self._program
        name, declared = program.names[argument], program.tensor_type(argument)
        try:
            if declared is None or declared.shape is None:
                users = "".join(f", which {user} reads," for user in program.users(argument)[:1])
                raise Refusal(f"it{users} is not a tensor of known rank; declare its shape (sizes may stay dynamic)")
            self._require_type(declared.dtype)
        except Refusal as refusal:
            raise ModelError.about(program.file, f"input '{name}' cannot be compiled: {refusal}") from None
        names = program.main.dim_names.get(name, {})
        shape = [names.get(axis) if size is None else size for axis, size in enumerate(declared.shape)]
        only_scores = all(reads_scores(user) and argument not in user.operands[1:] for user in program.users(argument))
        return Port(name, types.code_of(declared.dtype), shape, needs_alignment=not only_scores)

    def _argument(self, port: Port, view: str) -> Tensor:
        """Sizes come from the buffer view: IREE folds `tensor.dim` to whatever size a later operation assumes."""
        f, shape = self._f, []
        f.host.subject = f"input '{port.name}'"
        for axis, declared in enumerate(port.shape):
            size = declared
            if not isinstance(declared, int):
                size = f.host.input_size(size_of_view(view, axis))
            if isinstance(declared, str):
                first = self._named_sizes.setdefault(declared, size)
                size = f.host.require_equal(first, size, f"its size '{declared}' differs from an earlier input's")
            shape.append(size)
        return f.imported(view, port.name, types.dtype_of(port.element_type), shape)

    def _lower_graph(self, graph: Graph, *arguments: Tensor) -> list[Tensor]:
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
            self._require_type(weight.type.dtype)
            return [self._f.weight(weight.type.dtype, [size or 0 for size in weight.type.shape or ()], weight.load)]
        wanted = [output is not None for output in node.outputs]
        if node.is_a(*LOSSES):  # the log-probabilities are stored only if something reads them
            wanted = [True, *(True for output in node.outputs[1:] if self._program.is_used(output))]
        call = Call.of(node.operator, node.attributes.values(), map(_operand, inputs), wanted)
        if node.regions:
            if lowering_for(call.operator) is None:  # a rule would not see them
                raise Refusal("its subgraphs have no lowering")
            subgraphs = {name: partial(self._lower_graph, graph) for name, graph in node.regions.items()}
            results = self._apply(call, inputs, subgraphs)
            if len(results) < len(wanted):
                raise Misfit(f"its subgraph gives {len(results)} of its {len(wanted)} outputs")
            return results
        while True:
            try:
                if self._target.objection(call) is None:
                    return self._lower_call(call, inputs)
                return self._plan(node, call).run(inputs, self._lower_step)
            except _Declined:
                self._planner = Planner(self._target, NEWEST_OPSET)  # its plans may count on that call

    def _plan(self, node: Node, call: Call) -> Plan:
        try:
            plan = self._planner.plan(call)
        except Refusal as refusal:
            raise Refusal(self._target.reason_declined(call) or refusal) from None
        self._program.warnings += [node.diagnostic(f"its compiled form {each}", "warning") for each in plan.caveats]
        return plan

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
            self._require_type(result.dtype)
        for result in results[:1]:
            narrowing.forbid_overflow(self._f, call, inputs, result, partial(self._apply, subgraphs=subgraphs))
        return results

    def _require_type(self, dtype: DType) -> None:
        require_machine_type(dtype)
        narrowing.require_type(self._f.device, dtype)

    def _module_text(self, views: Sequence[str], outputs: Sequence[Tensor], signature: Signature) -> str:
        f = self._f
        output_types = ", ".join(output.type for output in outputs)
        returned = f"return {', '.join(output.name for output in outputs)} : {output_types}" if outputs else "return"
        reflection = f"iree.reflection = {{{quoted(REFLECTION_KEY)} = {quoted(signature.to_json())}}}"
        parameters = ", ".join(f"{view}: {BUFFER_VIEW}" for view in views)
        header = f"func.func @{ENTRY_FUNCTION}({parameters}) -> ({output_types}) attributes {{{reflection}}} {{"
        function = [header, *f.host.prologue, *f.host.body, *f.host.epilogue, returned, "}"]
        return "\n".join([*f.globals, *function, ""])


def _operand(tensor: Tensor | None) -> Operand | None:
    if tensor is None:
        return None
    operand = Operand.of(tensor.static_type, tensor.constant)
    return operand.expanded_from(tensor.unexpanded.static_type) if tensor.unexpanded else operand
