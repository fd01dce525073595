"""Finding the occurrences of fusions in a program, and putting one operator in the place of each."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from onnx import helper

from prism_passes.analysis.propagation import ShapeAnalysis, analyze
from prism_passes.dialect import operators, types
from prism_passes.dialect.builder import Builder, with_outputs
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import DType, TensorType
from prism_passes.rewrite.algebra import Reader
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.fusion import FUSIONS, Fusion, Occurrence
from prism_passes.rewrite.pattern import Capture


def onnx_fusions() -> list[Fusion]:
    return [fusion for fusion in FUSIONS if fusion.domain != operators.KERNELS]


def reader_of(analysis: ShapeAnalysis) -> Reader:
    return Reader(analysis.program, analysis.values, lambda value: x.shape if (x := analysis.shaped(value)) else None)


def occurrences(analysis: ShapeAnalysis, fusions: Sequence[Fusion]) -> list[Occurrence]:
    """Those that do not overlap, in order. Of two that do, the one that ends later has the other inside it."""
    reader, taken, found = reader_of(analysis), set[Node](), []
    ending_in = Memo[str, list[Fusion]](lambda kind: [each for each in fusions if each.pattern.may_end_in(kind)])
    for node in reversed(list(analysis.program.walk())):
        matches = () if node in taken else (fusion.match(node, reader) for fusion in ending_in[str(node.operator)])
        if occurrence := next(filter(None, matches), None):
            taken.update(occurrence.found.nodes)
            found.append(occurrence)
    return found[::-1]


def fuse_all(program: Program, fusions: Sequence[Fusion]) -> None:
    """Those whose operator the program's opset has, until none is left: one may be a part of the next."""
    opset = program.opsets.get("", 1)
    while fusions and (found := [x for x in occurrences(analyze(program), fusions) if first_opset(x) <= opset]):
        fuse(found, opset, analyze(program))


def first_opset(occurrence: Occurrence) -> int:
    """The oldest opset of the standard in which the fused operator can stand."""
    return 1 if occurrence.domain else operators.history(occurrence.fused.kind)[0].since_version


def fused_call(occurrence: Occurrence, opset: int) -> Call:
    program, fused, operands = occurrence.root.program, occurrence.fused, list[Operand | None]()
    for x in occurrence.inputs:
        tensor = None if x is None else TensorType.of_array(x) if isinstance(x, np.ndarray) else program.tensor_type(x)
        is_constant = isinstance(x, np.ndarray) or bool(
            tensor and (node := program.producer(x)) and node.is_a("Constant")
        )
        typed = None if tensor is None else TensorType(occurrence.dtype or tensor.dtype, tensor.shape)
        operands.append(None if typed is None else Operand(typed, None, is_constant))
    protos = [helper.make_attribute(name, value) for name, value in fused.attributes.items() if value is not None]
    domain = occurrence.domain
    operator = program.operator(fused.kind, domain) if domain else operators.operator(fused.kind, "", opset)
    return Call.of(operator, protos, operands, [True])


def fuse(found: Collection[Occurrence], opset: int, analysis: ShapeAnalysis) -> None:
    """The fused operators are of `opset`. If that is not the program's, the caller has to move the program there."""
    program, fused_nodes = analysis.program, []
    # Backwards, since the result of one may be an operand of the next. Nothing is erased while others refer to it.
    for occurrence in reversed(list(found)):
        root, call, builder = occurrence.root, fused_call(occurrence, opset), Builder(occurrence.root)
        result = program.tensor_type(root.results[0])
        assert result is not None
        spelling = str(TensorType(occurrence.dtype or result.dtype, result.shape))
        inputs, namesake = list(_inputs(occurrence, builder)), occurrence.fused.named_after or root
        node = builder.add(call.operator, inputs, [spelling], call.attributes.values(), name=_fused_name(namesake))
        node.operator, node.title = call.operator, namesake.title
        if occurrence.domain != operators.KERNELS:
            program.opsets.setdefault(occurrence.domain, call.operator.opset)
        analysis.replace(root.results[0], _cast(node.results[0], result.dtype, builder))
        fused_nodes += [(node, program.producer(x), x) for x in occurrence.fused.further_outputs if x is not None]
    for occurrence in found:
        analysis.erase_if_dead(occurrence.root)
    for node, producer, old in fused_nodes:  # whose users keep the old operators unless they all come later
        if producer and not producer.erased and all(map(node.precedes, program.users(old))):
            whole = with_outputs(node, [program.spelling(node.results[0]), program.spelling(old)])
            analysis.replace(old, whole.results[1])
            analysis.erase_if_dead(producer)


def _fused_name(root: Node) -> str:
    """The name that it had before it was decomposed, or that of the module that it was exported from."""
    return re.sub(rf"(?<=.)/{root.operator.kind}(_\d+)?$", "", root.name)


def _inputs(occurrence: Occurrence, builder: Builder) -> Iterator[Value | None]:
    found, dtype = occurrence.found, occurrence.dtype
    for given, x in zip(occurrence.fused.inputs, occurrence.inputs, strict=False):
        if isinstance(x, np.ndarray):
            yield builder.constant(x.astype(dtype or x.dtype)).results[0]
        elif dtype is not None and x is not None and isinstance(given, Capture):
            copies = (each for each in found.values[given.name][::-1] if found.reader.float_type(each) == dtype)
            yield _cast(next(copies, x), dtype, builder)
        else:
            yield x


def _cast(value: Value, dtype: DType, builder: Builder) -> Value:
    tensor = builder.program.tensor_type(value)
    if tensor is None or tensor.dtype == dtype or tensor.dtype not in types.FLOATS:
        return value
    to, spelling = helper.make_attribute("to", types.code_of(dtype)), str(TensorType(dtype, tensor.shape))
    return builder.add(builder.program.operator("Cast"), [value], [spelling], [to]).results[0]
