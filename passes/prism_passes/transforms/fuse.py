"""Finding the formulas in a program, and putting one operator in the place of each."""

import re
from collections.abc import Collection, Iterator

from onnx import helper

import prism_passes.fusions  # noqa: F401  (registers the formulas)
from prism_passes.dialect import operators, types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import DType, TensorType
from prism_passes.matching.formula import FORMULAS, Occurrence
from prism_passes.matching.pattern import Operand
from prism_passes.matching.spelling import Reader
from prism_passes.rewrite import call
from prism_passes.rewrite.call import Call
from prism_passes.transforms.propagation import Knowledge


def occurrences(program: Program, kinds: Collection[str] | None = None) -> list[Occurrence]:
    """Those that do not overlap, in order. Of two that do, the one that ends later has the other inside it."""
    formulas = [each for each in FORMULAS if kinds is None or each.kind in kinds]
    reader, taken, found = Reader(program), set[Node](), []
    for node in reversed(list(program.walk())) if formulas else ():
        matches = () if node in taken else (formula.match(node, reader) for formula in formulas)
        if occurrence := next(filter(None, matches), None):
            taken.update(occurrence.found.nodes)
            found.append(occurrence)
    return found[::-1]


def first_opset(occurrence: Occurrence) -> int:
    """The oldest opset of the standard in which the fused operator can stand."""
    return 1 if occurrence.domain else operators.history(occurrence.fused.kind)[0].since_version


def fused_call(occurrence: Occurrence, opset: int) -> Call:
    fused, operands = occurrence.fused, []
    for operand in fused.inputs:
        source = occurrence.found.values[operand.name][-1] if isinstance(operand, Operand) else None
        producer = None if source is None else occurrence.root.program.producer(source)
        shape = occurrence.found.shape(operand) if isinstance(operand, Operand) else operand.shape
        is_constant = source is None or (producer is not None and producer.is_a("Constant"))
        operands.append(call.Operand(TensorType(occurrence.dtype, shape), None, is_constant))
    protos = [helper.make_attribute(name, value) for name, value in fused.attributes.items()]
    return Call.of(_operator(occurrence, opset), protos, operands, [True])


def fuse(found: Collection[Occurrence], opset: int, knowledge: Knowledge) -> None:
    """The fused operators are of `opset`. If that is not the program's, the caller has to move the program there."""
    # Backwards, since the result of one may be an operand of the next. Nothing is erased while others refer to it.
    for occurrence in reversed(list(found)):
        root, fused = occurrence.root, fused_call(occurrence, opset)
        program, builder = root.program, Builder(root)
        result = program.tensor_type(root.results[0])
        assert result is not None
        inputs = list(_inputs(occurrence, builder))
        spelling = str(TensorType(occurrence.dtype, result.shape))
        node = builder.add(fused.operator, inputs, [spelling], fused.attributes.values(), name=fused_name(root))
        node.operator = fused.operator
        program.opsets.setdefault(occurrence.domain, fused.operator.opset)
        knowledge.replace(root.results[0], _cast(node.results[0], result.dtype, builder))
    for occurrence in found:
        knowledge.forget_with_dead_producers(occurrence.root)


def fused_name(root: Node) -> str:
    """The name that it had before it was decomposed, or that of the module that it was exported from."""
    return re.sub(rf"(?<=.)/{root.operator.kind}(_\d+)?$", "", root.name)


def _operator(occurrence: Occurrence, opset: int) -> Operator:
    kind, domain = occurrence.fused.kind, occurrence.domain
    return occurrence.root.program.operator(kind, domain) if domain else operators.operator(kind, "", opset)


def _inputs(occurrence: Occurrence, builder: Builder) -> Iterator[Value]:
    found, dtype = occurrence.found, occurrence.dtype
    for operand in occurrence.fused.inputs:
        if isinstance(operand, Operand):
            copies = found.values[operand.name][::-1]
            yield _cast(next((x for x in copies if found.reader.float_type(x) == dtype), copies[0]), dtype, builder)
        else:
            yield builder.constant(operand.astype(dtype)).results[0]


def _cast(value: Value, dtype: DType, builder: Builder) -> Value:
    tensor = builder.program.tensor_type(value)
    if tensor is None or tensor.dtype == dtype:
        return value
    to, spelling = helper.make_attribute("to", types.code_of(dtype)), str(TensorType(dtype, tensor.shape))
    return builder.add(builder.program.operator("Cast"), [value], [spelling], [to]).results[0]
