"""A module in the `onnx` dialect, behind handles that are safe to hold.

The bindings crash rather than raise: on erasing an operation that is still used, on any handle to an erased one, and
on a child that outlives its module. So passes edit the IR only through `Program`, `Graph` and `Node`, and the program
keeps one `Node` per operation.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

from iree.compiler import ir
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.caching import Memo, cached
from prism_passes.dialect.operators import Operator, without_trailing_none
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Diagnostic, ModelError, Place, Refusal

# Without a module of this name, the bindings retry its import for every operation they hand out.
sys.modules.setdefault("iree.compiler.dialects.onnx", ModuleType("onnx"))

Value: TypeAlias = ir.Value


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address(operation: ir.Operation) -> int:
    """An operation's identity. Its hash will not do: that changes with its operands and attributes."""
    return int(_capsule_pointer(operation._CAPIPtr, b"iree.compiler.ir.Operation._CAPIPtr"))


def new_context() -> ir.Context:
    context = ir.Context(load_on_create_dialects=["func"])
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    return context


def place_of(location: ir.Location, file: str) -> Place:
    if location.typeid == ir.FileLineColLoc.static_typeid:
        location = ir.FileLineColLoc(location)
        return Place(file, location.start_line, location.start_col)
    return Place(file)


TERMINATORS = ("onnx.Return", "onnx.Yield", "func.return")


class Graph:
    """One block: the body of a function or of a subgraph."""

    def __init__(self, program: Program, block: ir.Block) -> None:
        self.program = program
        self.block = block
        self.source: GraphProto | None = None
        self._terminator: Node | None = None
        self._listed_at = -1
        self._nodes: list[Node] = []
        self._operators: list[Node] = []

    @classmethod
    def fill(cls, program: Program, region: ir.Region, argument_types: Sequence[str]) -> None:
        locations = [ir.Location.unknown(program.context)] * len(argument_types)
        ir.Block.create_at_start(region, [program.mlir_type(spelling) for spelling in argument_types], locations)

    @property
    def arguments(self) -> list[Value]:
        return list(self.block.arguments)

    @property
    def terminator(self) -> Node | None:
        if self._terminator is None or self._terminator.erased:  # finding it takes a walk through the block
            last = self.block.operations[-1] if len(self.block.operations) else None
            self._terminator = self.program.node(last) if last is not None and last.name in TERMINATORS else None
        return self._terminator

    @property
    def results(self) -> list[Value]:
        terminator = self.terminator
        return terminator.operands if terminator else []

    def nodes(self, *, structural: bool = False) -> list[Node]:
        """The operators in order; with `structural`, NoValue and the terminator too."""
        if self._listed_at != self.program.layout_revision:
            self._nodes = list(map(self.program.node, self.block.operations))
            self._operators = [node for node in self._nodes if not node.is_structural]
            self._listed_at = self.program.layout_revision
        return list(self._nodes if structural else self._operators)

    def walk(self, *, structural: bool = False) -> Iterator[Node]:
        for node in self.nodes(structural=structural):
            yield node
            if node.region_count and not node.erased:
                for region in node.regions.values():
                    yield from region.walk(structural=structural)

    def forget(self) -> None:
        for node in self.nodes(structural=True):
            node.forget()
        self.program.forget(self.arguments)


class Function:
    """A model's graph, or (when it `defines` an operator) a model-local function."""

    def __init__(self, program: Program, operation: ir.Operation) -> None:
        self.program = program
        self.operation = operation
        self.body = Graph(program, operation.regions[0].blocks[0])
        self.defines: FunctionProto | None = None
        """The local function's name and attributes, without its nodes."""
        self.result_names: list[str] = []
        self.dropped_inputs: list[str] = []
        self.retyped_results: set[str] = set()
        """Those whose declarations no longer hold."""
        self.dim_names: dict[str, dict[int, str]] = {}
        """Symbolic dimensions, by the name of an input or output and by axis."""

    def add_argument(self, spelling: str, name: str) -> Value:
        argument = self.body.block.add_argument(self.program.mlir_type(spelling), self.operation.location)
        self.program.names[argument] = name
        return argument

    def erase_argument(self, argument: Value) -> None:
        self.dropped_inputs.append(self.program.names.get(argument, ""))
        index = self.body.arguments.index(argument)
        self.program.forget([argument])
        self.body.block.erase_argument(index)

    def add_result(self, value: Value, name: str) -> None:
        self.set_results([*self.body.results, value], [*self.result_names, name])

    def set_results(self, values: list[Value], names: list[str]) -> None:
        old = self.body.terminator
        assert old is not None
        point = ir.InsertionPoint(old.operation)
        new = ir.Operation.create(old.dialect_name, operands=values, loc=old.operation.location, ip=point)
        self.body._terminator = self.program.adopt(new, values, [])
        old.erase()
        self.result_names = names
        for value, name in zip(values, names, strict=False):
            self.program.names.setdefault(value, name)

    @property
    def symbol(self) -> str:
        return str(self.operation.attributes["sym_name"].value)


NO_VALUE = "onnx.NoValue"
NODE_NAME = "onnx_node_name"
WEIGHT = "prism.weight"
REGIONS = "prism.regions"
LARGEST_INLINE_CONSTANT = 1024
"""Elements. Anything larger is a weight, which stays out of the IR."""

_BOOKKEEPING = {
    *(NODE_NAME, "function_name", "domain_name", "shape_infer_pattern", "inputs_for_infer", "output_element_type"),
    *("input_names", "output_names", "input_dim_params", "output_dim_params", "index_map", "target_layout"),
}
_NO_REGIONS: dict[str, Graph] = {}
_OF_ATTRIBUTES = ("attribute_key", "attributes", "constant")


@dataclass(frozen=True)
class Weight:
    type: TensorType
    load: Callable[[], Array]


class Node:
    """Its lists and dictionaries are shared: never modify them."""

    def __init__(self, program: Program, operation: ir.Operation, results: list[Value]) -> None:
        self.program = program
        self.region_count = len(operation.regions)
        self.results = results
        self.operation = operation
        self.dialect_name: str = operation.name
        self.is_structural = self.dialect_name == NO_VALUE or self.dialect_name in TERMINATORS
        self.erased = False
        self.source: NodeProto | None = None
        """The node as it was read, for as long as only its operands have changed."""
        self.origin: NodeProto | None = None
        """The node that was read and has become this one, or several."""
        self.is_initializer = False
        self.doc_string = ""
        """Of a new node."""
        self.title = ""
        """What a compiled module's errors call it: the node of the model that it is a part of."""
        if not self.region_count:
            self.regions = _NO_REGIONS

    def text(self, key: str) -> str:
        attribute = self.operation.attributes.get(key)
        return attribute.value_bytes.decode(errors="replace") if isinstance(attribute, ir.StringAttr) else ""

    def set_text(self, key: str, text: str) -> None:
        self.operation.attributes[key] = ir.StringAttr.get(text, self.program.context)
        self.changed("operator", *_OF_ATTRIBUTES)

    def changed(self, *properties: str) -> None:
        for name in properties:
            self.__dict__.pop(name, None)
        self.program.revision += 1

    @cached
    def operator(self) -> Operator:
        if self.dialect_name == operators.CUSTOM:
            return self.program.operator(self.text("function_name"), self.text("domain_name"))
        if self.dialect_name.startswith(f"{operators.KERNELS}."):
            return self.program.operator(self.dialect_name.partition(".")[2], operators.KERNELS)
        kind, opsets = operators.read_name(self.dialect_name)
        domain = operators.standard_domains().get(kind, "")
        opset = min(max(self.program.opsets.get(domain, 1), opsets[0]), opsets[-1])
        return operators.operator(kind, domain, opset)

    def is_a(self, *kinds: str) -> bool:
        operator = self.operator
        return self.dialect_name in kinds if operator.domain else operator.kind in kinds

    @cached
    def name(self) -> str:
        """It may be assigned to, and reaches the IR when that is printed."""
        return self.text(NODE_NAME)

    @cached
    def operands(self) -> list[Value]:
        return list(self.operation.operands)

    @property
    def inputs(self) -> list[Value | None]:
        return self.program.present(self.operands)

    @property
    def outputs(self) -> list[Value | None]:
        return self.program.present(self.results)

    @property
    def mlir_attributes(self) -> dict[str, ir.Attribute]:
        try:
            return {name: attribute for name, attribute in self.operation.attributes.items() if name != NODE_NAME}
        except TypeError:
            raise Refusal("MLIR's bindings cannot read a complex constant", "give the model as ONNX") from None

    @cached
    def attribute_key(self) -> tuple[tuple[str, ir.Attribute], ...]:
        return tuple(self.mlir_attributes.items())

    @property
    def signature(self) -> Hashable:
        """Equal for nodes with the same operator, attributes and types, so that work on one serves them all."""
        spellings = map(self.program.spelling, self.operands + self.results)
        return self.dialect_name, self.operator.opset, self.attribute_key, len(self.operands), *spellings

    @cached
    def attributes(self) -> dict[str, AttributeProto]:
        """ONNX's attributes other than subgraphs."""
        key = self.dialect_name, self.operator.opset, self.attribute_key
        if key not in self.program.read_attributes:
            self.program.read_attributes[key] = self._read_attributes()
        return self.program.read_attributes[key]

    def _read_attributes(self) -> dict[str, AttributeProto]:
        protos = {}
        for name, attribute in self.attribute_key:
            if name in _BOOKKEEPING or name.startswith(("prism.", "onnx.")):
                continue
            schema = self.operator.attribute_schemas.get(name)
            proto = attributes.to_proto(name, attribute, operators.kind_of(schema) if schema else None)
            # onnx-mlir prints the defaults of the newest schema whatever the opset.
            if not self.operator.is_later_default(proto):
                protos[name] = proto
        return protos

    def attribute(self, name: str) -> Any:
        """An attribute's Python value, its default, or None."""
        schema = self.operator.attribute_schemas.get(name)
        proto = self.attributes.get(name, schema.default_value if schema else None)
        return None if proto is None or proto.ref_attr_name else attributes.python_value(proto)

    def replace_operand(self, old: Value, new: Value) -> None:
        for index, operand in enumerate(self.operands):
            if operand == old:
                self.set_operand(index, new)

    def set_operand(self, index: int, value: Value) -> None:
        self.operation.operands[index] = value
        self.changed("operands")

    def set_attribute(self, name: str, proto: AttributeProto | None) -> None:
        if proto is None:
            del self.operation.attributes[name]
        else:
            self.operation.attributes[name] = attributes.to_mlir(proto, self.operator.kind, self.program.context)
        self.source = None
        self.changed(*_OF_ATTRIBUTES)

    @cached
    def regions(self) -> dict[str, Graph]:
        listed = self.operation.attributes.get(REGIONS)
        names = self.operator.region_names if listed is None else [name.value for name in listed]
        regions = zip(names, self.operation.regions, strict=False)
        return {name: Graph(self.program, region.blocks[0]) for name, region in regions if len(region.blocks) == 1}

    @cached
    def constant(self) -> Array | None:
        if self.dialect_name != "onnx.Constant" or len(self.attributes) != 1:
            return None
        return attributes.constant_value(*self.attributes.values())

    @property
    def weight(self) -> Weight | None:
        index = self.operation.attributes.get(WEIGHT) if self.program.weights and not self.operands else None
        return None if index is None else self.program.weights[int(index.value)]

    @property
    def is_used(self) -> bool:
        return any(map(self.program.is_used, self.results))

    @property
    def is_dead(self) -> bool:
        return not self.erased and bool(self.results) and not self.is_used

    @property
    def only_user(self) -> Node | None:
        """The node in the same graph that alone reads its result, and that only once."""
        users = self.program.users(self.results[0])
        return users[0] if len(users) == 1 and users[0].operation.block == self.operation.block else None

    def values_read(self) -> Iterator[Value]:
        """Its operands, and those of the nodes in its subgraphs."""
        yield from self.operands
        for region in self.regions.values():
            for inner in region.walk(structural=True):
                yield from inner.operands

    def precedes(self, other: Node) -> bool:
        """Whether this node's results are in scope at `other`."""
        operation = other.operation
        while operation.name != "func.func":
            if operation.block == self.operation.block:
                return bool(self.operation.is_before_in_block(operation))
            operation = operation.parent
        return False

    def move_before(self, other: Node) -> None:
        self.operation.move_before(other.operation)
        self.program.layout_changed()

    def replace_with(self, values: Sequence[Value]) -> None:
        """Give its users these values in place of its results, and erase it."""
        for old, new in zip(self.results, values, strict=False):
            self.program.replace(old, new)
        self.erase()

    def supersede(self, *values: Value) -> None:
        """The same, and erase all that only it needs."""
        for old, new in zip(self.results, values, strict=False):
            self.program.replace(old, new)
        self.erase_if_dead()

    def erase(self) -> None:
        if self.erased or self.is_used:
            raise AssertionError(f"cannot erase {self.dialect_name}: it is gone or still used")
        self.forget()
        self.operation.erase()

    def erase_if_dead(self) -> list[Value]:
        """With all that only it needs. Returns the values that are gone, which are good only for comparing."""
        pending, gone = [self], []
        while pending:
            if (node := pending.pop()).is_dead:
                pending += filter(None, map(self.program.producer, node.operands))
                gone += node.results
                node.erase()
        return gone

    def forget(self) -> None:
        for region in self.regions.values():
            region.forget()
        self.program.forget(self.results or [address(self.operation)])
        self.changed("results", "operands")  # so that asking for them raises
        self.erased = True

    def __str__(self) -> str:
        if self.title:
            return self.title
        if self.name:
            return f"node '{self.name}' ({self.operator})"
        outputs = [self.program.names[result] for result in self.results if result in self.program.names]
        if outputs and self.place.line is None:
            return f"the {self.operator} node that computes '{outputs[0]}'"
        return f"'{self.dialect_name}' op" + (f" ({self.operator})" if self.dialect_name == operators.CUSTOM else "")

    @property
    def place(self) -> Place:
        return place_of(self.operation.location, self.program.file)

    def diagnostic(self, message: object, severity: str = "error") -> Diagnostic:
        return Diagnostic(self.place, f"{self}: {message}", severity)


OVERLOAD = "prism.overload"


class Library:
    def __init__(self, functions: Iterable[Function]) -> None:
        self._by_name = {(d.domain, d.name, d.overload): f for f in functions if (d := f.defines) is not None}
        self.functions = list(self._by_name.values())
        self.names = {name for _, name, _ in self._by_name}

    def callee(self, node: Node) -> Function | None:
        if not self._by_name or node.operator.is_standard:
            return None
        return self._by_name.get((node.operator.domain, node.operator.kind, node.text(OVERLOAD)))


class Program:
    def __init__(self, file: str, opsets: Mapping[str, int], module: ir.Operation | None = None) -> None:
        self.file = file
        self.opsets = dict(opsets)
        self.context = new_context() if module is None else module.context
        self.module = ir.Operation.parse("module {}", context=self.context) if module is None else module
        self.functions: list[Function] = []
        self.weights: list[Weight] = []
        self.names: dict[Value, str] = {}
        self.entry_point = "main_graph"
        self.frozen_inputs: list[str] = []
        self.metadata: dict[str, str] = {}
        self.loaders: dict[str, Callable[[], Array]] = {}
        """For each initializer of the model's graph whose data is at hand."""
        self.has_corrected_sizes = False
        """Whether the model declared sizes that no runtime computes; see ceil_mode.py."""
        self.is_compiled = False
        """Whether it will check at run time what the shape analysis assumes."""
        self.ir_version = 0
        """Of the model, if it was read as ONNX."""
        self.is_retargeted = False
        """Whether the opset was chosen, so that the IR version and the imports should follow it."""
        self.keeps_value_info = True
        self.fused_by_target: set[Node] = set()
        """Parts of a formula that the target takes as a whole."""
        self.warnings: list[Diagnostic] = []
        self.statistics = Counter[str]()
        """What the passes have done, for a summary."""
        self.analyses: dict[object, tuple[int, Any]] = {}
        """Each with the revision for which it holds."""
        self._nodes: dict[Value | int, Node] = {}
        """By each of their results, or by the address of an operation that has none."""
        self.revision = 0
        """Grows with every edit."""
        self.layout_revision = 0
        """The revision at which a node last came, went or moved."""
        self.read_attributes: dict[Hashable, dict[str, AttributeProto]] = {}
        """Shared by the nodes that have the same operator and attributes."""
        self._spellings_of_types = Memo[ir.Type, str](str)
        self._spellings = Memo[Value, str](lambda value: self._spellings_of_types[value.type])
        self.spelling: Callable[[Value], str] = self._spellings.__getitem__
        self.mlir_type: Callable[[str], ir.Type] = Memo[str, ir.Type](self._parse_type).__getitem__
        self.mlir_attributes: dict[tuple[str, bytes], ir.Attribute] = {}
        """By the kind of operator and the serialised AttributeProto."""

    @property
    def main(self) -> Function:
        entries = [function for function in self.functions if function.defines is None]
        chosen = [function for function in entries if function.symbol == self.entry_point] or entries
        if not entries:
            raise ModelError.about(self.file, "it holds no function, so it is not a model")
        if len(chosen) != 1:
            raise ModelError.about(self.file, f"found {len(entries)} functions; name the model's own @main_graph")
        return chosen[0]

    @property
    def is_model(self) -> bool:
        """Whether it was read as ONNX, rather than as text."""
        return any(function.body.source is not None for function in self.functions)

    def is_too_new_for(self, opset: int) -> bool:
        """Whether a runtime that knows no later opset may refuse the file for its IR version."""
        return self.ir_version > helper.find_min_ir_version_for([helper.make_opsetid("", opset)])

    def library(self) -> Library:
        return Library(self.functions)

    def warn(self, message: str) -> None:
        self.warnings.append(Diagnostic(Place(self.file), message, "warning"))

    def walk(self) -> Iterator[Node]:
        return itertools.chain.from_iterable(function.body.walk() for function in list(self.functions))

    def operator(self, kind: str, domain: str = "") -> Operator:
        return operators.operator(kind, domain, self.opsets.get(domain, 1))

    def node(self, operation: ir.Operation) -> Node:
        results = operation.results
        known = self._nodes.get(results[0] if results else address(operation.operation))
        return known or self._add_node(operation.operation, list(results))

    def adopt(self, operation: ir.Operation, operands: list[Value], result_types: Sequence[str]) -> Node:
        """The node of an operation that was just created."""
        results = [operation.result] if len(result_types) == 1 else list(operation.results)
        for index, spelling in enumerate(result_types):
            self._spellings[results[index]] = spelling
        node = self._add_node(operation, results)
        node.operands = operands
        self.layout_changed()
        return node

    def layout_changed(self) -> None:
        self.revision = self.layout_revision = self.revision + 1

    def _add_node(self, operation: ir.Operation, results: list[Value]) -> Node:
        node = Node(self, operation, results)
        for key in results or [address(operation)]:
            self._nodes[key] = node
        return node

    def _parse_type(self, spelling: str) -> ir.Type:
        return ir.Type.parse(spelling, self.context)

    def tensor_type(self, value: Value) -> TensorType | None:
        return types.read_tensor(self.spelling(value))

    def shape(self, value: Value) -> tuple[int | None, ...] | None:
        """None unless the value is a tensor of a known rank."""
        return tensor.shape if (tensor := self.tensor_type(value)) else None

    def described_type(self, value: Value) -> str:
        tensor = self.tensor_type(value)
        return tensor.described(self.main.dim_names.get(self.names.get(value, ""))) if tensor else self.spelling(value)

    def set_type(self, value: Value, spelling: str) -> None:
        if spelling != self.spelling(value):
            value.set_type(self.mlir_type(spelling))
            self._spellings[value] = spelling
            self.revision += 1

    def present(self, values: list[Value]) -> list[Value | None]:
        if types.NONE not in map(self.spelling, values):
            return values
        return without_trailing_none(None if self.spelling(value) == types.NONE else value for value in values)

    def producer(self, value: Value) -> Node | None:
        return self._nodes.get(value) or (self.node(value.owner) if isinstance(value, ir.OpResult) else None)

    def users(self, value: Value) -> list[Node]:
        return [self.node(use.owner) for use in value.uses]

    def is_used(self, value: Value) -> bool:
        return next(iter(value.uses), None) is not None

    def constant(self, value: Value) -> Array | None:
        """The value's contents, if it is a constant in the IR. Weights are not loaded."""
        producer = self.producer(value)
        return producer.constant if producer else None

    def loader(self, value: Value) -> Callable[[], Array] | None:
        """For a constant or a weight."""
        if (node := self.producer(value)) and (weight := node.weight):
            return weight.load
        return None if (array := self.constant(value)) is None else array.copy

    def replace(self, old: Value, new: Value) -> None:
        for user in self.users(old):
            user.changed("operands")
        old.replace_all_uses_with(new)
        if old in self.names and new not in self.names:
            self.names[new] = self.names.pop(old)

    def forget(self, values: Iterable[Value | int]) -> None:
        """The memory of an erased value is reused, so nothing may stay known about it."""
        for value in values:
            for known in self.names, self._spellings, self._nodes:
                known.pop(value, None)
        self.layout_changed()

    def add_function(self, symbol: str, argument_types: Sequence[str]) -> Function:
        location = ir.Location.unknown(self.context)
        operation = ir.Operation.create(
            "func.func",
            attributes={"sym_name": ir.StringAttr.get(symbol, self.context)},
            regions=1,
            loc=location,
            ip=ir.InsertionPoint(self.module.regions[0].blocks[0]),
        )
        Graph.fill(self, operation.regions[0], argument_types)
        self.functions.append(Function(self, operation.operation))
        return self.functions[-1]

    def erase_function(self, function: Function) -> None:
        self.functions.remove(function)
        function.body.forget()
        function.operation.erase()
