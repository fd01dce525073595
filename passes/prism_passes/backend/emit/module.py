"""Writing the module: its entry function, and each node by its lowering."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache, partial

from prism_passes.analysis import Dim, Shaped
from prism_passes.backend.codegen.expressions import quoted
from prism_passes.backend.emit import narrowing, views
from prism_passes.backend.emit.function import BUFFER_VIEW, FunctionBuilder, TensorValue, lowers, size_of_view
from prism_passes.backend.iree.compiler import Lowered
from prism_passes.backend.iree.devices import Device
from prism_passes.dialect import types
from prism_passes.dialect.annotations import TRAINING
from prism_passes.dialect.operators import without_trailing_none
from prism_passes.dialect.program import Graph, Node, Program, Value
from prism_passes.errors import Misfit, ModelError, Refusal
from prism_passes.module_format import ENTRY_FUNCTION, LEDGER_KEY, REFLECTION_KEY, Port, Signature
from prism_passes.rewrite.call import Call, Operand

_signature = cache(inspect.signature)


class GraphWriter:
    def __init__(self, f: FunctionBuilder) -> None:
        self._f = f
        self._tensors: dict[Value, TensorValue] = {}

    def write(self, graph: Graph, *arguments: TensorValue) -> list[TensorValue]:
        if len(arguments) != len(graph.arguments):
            raise Misfit(f"its subgraph takes {len(graph.arguments)} inputs, and is given {len(arguments)}")
        self._define(graph, graph.arguments, arguments)
        for node in graph.nodes():
            self._f.begin(str(node))
            try:
                self._define(graph, node.outputs, self._write_node(node))
            except Refusal as refusal:
                raise ModelError(node.diagnostic(f"cannot be compiled: {refusal}")) from None
        return [self._tensors[value] for value in graph.results]

    def _define(self, graph: Graph, values: Sequence[Value | None], tensors: Sequence[TensorValue]) -> None:
        """The passes have counted on the sizes in the IR, so each is proven or else checked."""
        if len(tensors) < len(values):
            raise Misfit(f"it gives {len(tensors)} of its {len(values)} outputs")
        for value, x in zip(values, tensors, strict=False):
            if value is None:
                continue
            narrowing.require_type(self._f.device, x.dtype)
            if (told := graph.program.shape(value)) not in (None, x.static_type.shape):
                assert told is not None
                is_scalar = x.count == 1 and set(told) <= {1}  # a Loop's index or condition may have any rank
                shape = told if is_scalar else [own if n is None else n for own, n in zip(x.shape, told, strict=False)]
                if not is_scalar:
                    self._f.require(int(len(told) == x.rank), "the rank of its result is not the one inferred")
                    self._f.require_shape(x.shape, shape, "the shape of its result is not the one inferred")
                x = views.reshape(self._f, x, shape)
            self._tensors[value] = x

    def _write_node(self, node: Node) -> Sequence[TensorValue]:
        if weight := node.weight:
            return [self._f.weight(weight.type.dtype, [size or 0 for size in weight.type.shape or ()], weight.load)]
        if node.constant is not None and node.constant.dtype != object:
            return [self._f.known(node.constant)]
        inputs = [None if value is None else self._tensors[value] for value in node.inputs]
        operands = [None if x is None else Operand(x.static_type) for x in inputs]
        call = Call.of(node.operator, node.attributes.values(), operands, [y is not None for y in node.outputs])
        f, graphs = self._f, {name: partial(self.write, graph) for name, graph in node.regions.items()}
        f.body.append(f"// node {(number := f.ledger.open(node))}")
        results = self._lower(call, inputs, graphs)
        f.ledger.close(number, 0 if graphs else f.work, [x for x in inputs if x is not None], results)
        return results

    def _lower(
        self, call: Call, inputs: list[TensorValue | None], subgraphs: Mapping[str, object]
    ) -> list[TensorValue]:
        f = self._f
        shapes = f.by_shape_function(call, inputs)
        if shapes is not None and all(x.known is not None or isinstance(x, TensorValue) for x in shapes):
            return list(map(self._as_value, shapes))
        if (binding := lowers.get(call.operator)) is None:
            raise Refusal("it has no lowering")
        keywords = {**binding.keywords(call), **subgraphs}
        if shapes and "result" in _signature(binding.function).parameters:
            keywords["result"] = shapes[0]
        returned = binding.function(f, *binding.inputs(call, without_trailing_none(inputs), f.known), **keywords)
        results: list[TensorValue] = [returned] if isinstance(returned, TensorValue) else list(returned)
        if results:
            narrowing.forbid_overflow(f, call, inputs, results[0], partial(self._lower, subgraphs=subgraphs))
        return results

    def _as_value(self, x: Shaped) -> TensorValue:
        if isinstance(x, TensorValue):
            return x
        assert x.known is not None
        return self._f.known(x.known, x.dtype)


def emit(program: Program, device: Device) -> Lowered:
    """Of a program that has been through the pipeline."""
    return _EntryFunction(program, device).write()


class _EntryFunction:
    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        self._f = FunctionBuilder(device)
        self._named_sizes: dict[str, Dim] = {}

    def write(self) -> Lowered:
        main = self._program.main
        ports = [self._input_port(argument) for argument in main.body.arguments]
        views = [self._f.code.fresh() for _ in ports]
        outputs = GraphWriter(self._f).write(main.body, *map(self._argument, ports, views))
        output_ports = [
            Port(name, types.code_of(x.dtype), [*(x.static_type.shape or ())])
            for name, x in zip(main.result_names, outputs, strict=True)
        ]
        signature = Signature(
            ports,
            output_ports,
            self._program.frozen_inputs,
            types.INT64 in self._f.device.lacks,
            self._program.metadata.get(TRAINING),
        )
        text = self._module_text(views, [*map(self._result, main.result_names, outputs)], signature)
        return Lowered(text, self._f.workgroups, self._f.weights)

    def _input_port(self, argument: Value) -> Port:
        program = self._program
        name, declared = program.names[argument], program.tensor_type(argument)
        assert declared is not None and declared.shape is not None
        names = program.main.dim_names.get(name, {})
        shape = [names.get(axis) if size is None else size for axis, size in enumerate(declared.shape)]
        return Port(name, types.code_of(declared.dtype), shape, needs_alignment=False)

    def _argument(self, port: Port, view: str) -> TensorValue:
        """Sizes come from the buffer view: IREE folds `tensor.dim` to whatever size a later operation assumes."""
        f, shape = self._f, []
        f.subject = f"input '{port.name}'"
        for axis, declared in enumerate(port.shape):
            size = declared
            if not isinstance(declared, int):
                size = f.input_size(size_of_view(view, axis))
                f.ledger.add_input(size, port.name, axis)
            if isinstance(declared, str):
                first = self._named_sizes.setdefault(declared, size)
                size = f.require_equal(first, size, f"its size '{declared}' differs from an earlier input's")
            shape.append(size)
        return f.imported(view, port.name, types.dtype_of(port.element_type), shape)

    def _result(self, name: str, x: TensorValue) -> TensorValue:
        try:
            exported = self._f.exportable(x)
            return TensorValue(exported.dtype, exported.shape, exported.name)
        except Refusal as refusal:
            raise ModelError.about(self._program.file, f"output '{name}' cannot be compiled: {refusal}") from None

    def _module_text(self, views: Sequence[str], outputs: Sequence[TensorValue], signature: Signature) -> str:
        f = self._f
        output_types = ", ".join(output.type for output in outputs)
        returned = f"return {', '.join(output.name for output in outputs)} : {output_types}" if outputs else "return"
        records = {REFLECTION_KEY: signature.to_json(), LEDGER_KEY: f.ledger.to_json()}
        reflection = f"iree.reflection = {{{', '.join(f'{quoted(key)} = {quoted(x)}' for key, x in records.items())}}}"
        parameters = ", ".join(f"{view}: {BUFFER_VIEW}" for view in views)
        header = f"func.func @{ENTRY_FUNCTION}({parameters}) -> ({output_types}) attributes {{{reflection}}} {{"
        function = [header, *f.prologue, *f.body, *f.epilogue, returned, "}"]
        return "\n".join([*f.globals, *function, ""])
