"""Lowering a whole program: the passes that prepare it, and the function around its graph."""

from collections.abc import Sequence

from prism_passes.codegen.text import quoted
from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.dialect.verifier import verify
from prism_passes.errors import Diagnostic, ModelError, Refusal
from prism_passes.lowering import narrowing
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import BUFFER_VIEW, Function, size_of_view
from prism_passes.lowering.fusing import fuse_for_kernels, reads_scores
from prism_passes.lowering.graph import GraphLowering
from prism_passes.lowering.registry import Lowerable, lowering_for
from prism_passes.lowering.tensor import Tensor
from prism_passes.module_format import ENTRY_FUNCTION, REFLECTION_KEY, Port, Signature
from prism_passes.rewrite.planner import can_decompose
from prism_passes.rules.loss import LOSSES
from prism_passes.toolchain.devices import Device
from prism_passes.toolchain.iree_compiler import Lowered
from prism_passes.transforms.canonicalize import canonicalize, remove_dead_code
from prism_passes.transforms.flex_attention import open_flex_attention
from prism_passes.transforms.local_functions import inline_functions
from prism_passes.transforms.recompose import recompose
from prism_passes.transforms.sequences import resolve_sequences


def lower(program: Program, device: Device, *, blocks_logits: bool = True) -> Lowered:
    inline_functions(program)
    verify(program)
    open_flex_attention(program, Lowerable())
    resolve_sequences(program, lambda _: False)
    recompose(program, kinds=LOSSES)
    remove_dead_code(program)
    canonicalize(program)
    if device.processor is not None:
        fuse_for_kernels(program, blocks_logits=blocks_logits)
    _refuse_unknown_operators(program)
    return _EntryFunction(program, device).write()


def _refuse_unknown_operators(program: Program) -> None:
    first_of_kind: dict[str, Node] = {}
    for node in program.main.body.nodes():
        if lowering_for(node.operator) is None and not can_decompose(node.operator):
            first_of_kind.setdefault(str(node.operator), node)
    if first_of_kind:
        raise ModelError(*map(_unknown_operator, first_of_kind.values()))


def _unknown_operator(node: Node) -> Diagnostic:
    version = "" if node.operator.domain else f" in opset {node.operator.opset}"
    problem = f"cannot be compiled: it has no lowering and no rule{version}"
    return node.diagnostic(f"{problem}; run this model on onnxruntime instead")


class _EntryFunction:
    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        self._f = Function(device)
        self._named_sizes: dict[str, Dim] = {}

    def write(self) -> Lowered:
        main = self._program.main
        ports = [self._input_port(argument) for argument in main.body.arguments]
        views = [self._f.code.fresh() for _ in ports]
        outputs = GraphLowering(self._f, self._program).lower(main.body, *map(self._argument, ports, views))
        output_ports = [
            Port(name, types.code_of(x.dtype), [*(x.static_type.shape or ())])
            for name, x in zip(main.result_names, outputs, strict=True)
        ]
        signature = Signature(ports, output_ports, self._program.frozen_inputs, types.INT64 in self._f.device.lacks)
        text = self._module_text(views, [*map(self._result, main.result_names, outputs)], signature)
        return Lowered(self._program.file, text, self._f.weights, self._f.device)

    def _input_port(self, argument: Value) -> Port:
        program = self._program
        name, declared = program.names[argument], program.tensor_type(argument)
        try:
            if declared is None or declared.shape is None:
                users = "".join(f", which {user} reads," for user in program.users(argument)[:1])
                raise Refusal(f"it{users} is not a tensor of known rank; declare its shape (sizes may stay dynamic)")
            narrowing.require_type(self._f.device, declared.dtype)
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

    def _result(self, name: str, x: Tensor) -> Tensor:
        try:
            return self._f.exportable(x).emitted()
        except Refusal as refusal:
            raise ModelError.about(self._program.file, f"output '{name}' cannot be compiled: {refusal}") from None

    def _module_text(self, views: Sequence[str], outputs: Sequence[Tensor], signature: Signature) -> str:
        f = self._f
        output_types = ", ".join(output.type for output in outputs)
        returned = f"return {', '.join(output.name for output in outputs)} : {output_types}" if outputs else "return"
        reflection = f"iree.reflection = {{{quoted(REFLECTION_KEY)} = {quoted(signature.to_json())}}}"
        parameters = ", ".join(f"{view}: {BUFFER_VIEW}" for view in views)
        header = f"func.func @{ENTRY_FUNCTION}({parameters}) -> ({output_types}) attributes {{{reflection}}} {{"
        function = [header, *f.host.prologue, *f.host.body, *f.host.epilogue, returned, "}"]
        return "\n".join([*f.globals, *function, ""])
