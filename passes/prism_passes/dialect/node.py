"""One operation. Asking the bindings is slow, so a `Node` remembers its answers, until an edit changes them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from iree.compiler import ir
from onnx import AttributeProto, NodeProto

from prism_passes.dialect import attributes, operators
from prism_passes.dialect.bindings import Value, address, place_of
from prism_passes.dialect.caching import cached
from prism_passes.dialect.graph import TERMINATORS, Graph
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Diagnostic, Place, Refusal

if TYPE_CHECKING:
    from prism_passes.dialect.program import Program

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
        kind, opsets = operators.read_name(self.dialect_name)
        domain = operators.standard_domains().get(kind, "")
        opset = min(max(self.program.opsets.get(domain, 1), opsets[0]), opsets[-1])
        return operators.operator(kind, domain, opset)

    def is_a(self, *kinds: str) -> bool:
        operator = self.operator
        return operator.kind in kinds and not operator.domain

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
            raise Refusal("MLIR's bindings cannot read a complex constant; give the model as ONNX") from None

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

    def erase(self) -> None:
        if self.erased or self.is_used:
            raise AssertionError(f"cannot erase {self.dialect_name}: it is gone or still used")
        self.forget()
        self.operation.erase()

    def forget(self) -> None:
        for region in self.regions.values():
            region.forget()
        self.program.forget(self.results or [address(self.operation)])
        self.changed("results", "operands")  # so that asking for them raises
        self.erased = True

    def __str__(self) -> str:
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
