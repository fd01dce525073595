"""What a probe tries: each sample, and the plainest of each operator with one thing changed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper, parser

from onnx_prism.io.model import Model
from onnx_prism.toolchains.samples.operands import SHAPES, Fixed, Sample, call, x
from onnx_prism.toolchains.samples.plainest import OF_ANY_RANK
from onnx_prism.toolchains.samples.variants import samples
from onnx_prism.verification.oracles.evaluators import EvaluationError, Feeds, Outputs, Runtimes
from prism_passes.dialect import operators, types
from prism_passes.dialect.operators import ROOMY_OPSET
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.fallbacks import with_defaults
from prism_passes.rewrite.trace import Trace

OLDEST_OPSET_TRIED = 11
_TYPES = "int64", "int32", "bool", "float16", "float64", "uint8", "int8"
_LOOPING = {
    "If": "(bool c, float[3] x) => (float[3] y) { y = If (c) <then_branch = a () => (float[3] p) { p = Add(x, x) },"
    " else_branch = b () => (float[3] q) { q = Mul(x, x) }> }",
    "Loop": "(float[3] x) => (float[3] y, float[2, 3] all) <int64 n = {2}, bool go = {1}> { y, all = Loop (n, go, x)"
    " <body = turn (int64 i, bool c, float[3] s) => (bool d, float[3] t, float[3] r)"
    " { d = Identity(c) t = Add(s, x) r = Mul(s, x) }> }",
    "Scan": "(float[3] x, float[2, 3] rows) => (float[3] y, float[2, 3] all) { y, all = Scan (x, rows)"
    " <num_scan_inputs = 1, body = turn (float[3] s, float[3] row) => (float[3] t, float[3] r)"
    " { t = Add(s, row) r = Mul(s, row) }> }",
}


@dataclass(eq=False)
class Case:
    call: Call
    proto: ModelProto
    feeds: Feeds
    change: str = ""
    """What sets it apart from the plainest call, if that is a thing that a toolchain may lack for all operators."""

    @property
    def kind(self) -> str:
        return self.call.operator.kind

    def __post_init__(self) -> None:
        self.serialized = self.proto.SerializeToString()

    def with_defaults(self) -> "Case":
        if not self.call.operands:
            return self
        call, proto = with_defaults(self.call), ModelProto.FromString(self.serialized)
        del proto.graph.node[-1].attribute[:]
        proto.graph.node[-1].attribute.extend(call.attributes.values())
        return Case(call, proto, self.feeds, self.change)

    @cached_property
    def expected(self) -> Outputs | None:
        """None if no oracle is known to be sound on it."""
        try:
            outputs = Runtimes(Model(self.proto, self.kind)).run(self.feeds)[1]
        except EvaluationError:
            return None
        for info in self.proto.graph.output:
            if not info.type.tensor_type.HasField("shape"):
                info.type.CopyFrom(TensorType(outputs[info.name].dtype, (None,) * outputs[info.name].ndim).to_proto())
        return outputs


def trivial(opset: int, *, is_dynamic: bool = False) -> Iterator[Case]:
    """Models that any toolchain should take one of."""
    for sample in (
        call("Relu", x(1, 2, 3, 4)),
        call("Add", x(1, 2, 3, 4), x(1, 2, 3, 4)),
        call("MatMul", x(2, 3), x(3, 2)),
    ):
        yield from filter(None, [case_of(sample, opset, is_dynamic=is_dynamic)])


def sampled_operators() -> set[str]:
    return {sample.kind for sample in samples()} | _LOOPING.keys()


def cases_by_operator(opsets: range, wanted: Iterable[str] | None, *, is_dynamic: bool) -> dict[str, list[Case]]:
    """The first of each operator is its plainest."""
    by_kind: dict[str, list[Sample]] = {}
    for sample in samples():
        by_kind.setdefault(sample.kind, []).append(sample)
    kinds, usual = [*by_kind, *_LOOPING], min(max(ROOMY_OPSET, opsets[0]), opsets[-1])
    found = {
        kind: [_looping(kind, usual)] if kind in _LOOPING else list(_cases(by_kind[kind], opsets, usual, is_dynamic))
        for kind in kinds
        if wanted is None or kind in wanted
    }
    return {
        kind: list({case.call: case for case in cases[::-1]}.values())[::-1] for kind, cases in found.items() if cases
    }


def _cases(listed: Sequence[Sample], opsets: range, usual: int, is_dynamic: bool) -> Iterator[Case]:
    def first_case(sample: Sample, change: str = "", **options: Any) -> Iterator[Case]:
        later = sorted(opset for opset in versions if opset > usual)
        found = next(filter(None, (case_of(sample, opset, **options) for opset in (usual, *later))), None)
        if found:
            yield replace(found, change=change)

    plainest = listed[0]
    history = operators.history(plainest.kind)
    versions = {
        x.since_version: x for x in history if x.since_version in opsets and x.since_version > OLDEST_OPSET_TRIED
    }
    if (oldest := max(OLDEST_OPSET_TRIED, opsets[0])) in opsets and (
        schema := operators.operator(plainest.kind, "", oldest).schema
    ):
        versions[oldest] = schema
    for sample in listed:
        yield from first_case(sample)
    for rank, shape in SHAPES.items() if plainest.kind in OF_ANY_RANK else ():
        with suppress(IndexError):
            yield from first_case(OF_ANY_RANK[plainest.kind](shape), f"rank {rank}")
    for name in _TYPES:
        yield from (case for sample in _retyped(plainest, np.dtype(name)) for case in first_case(sample, name))
    for index, given in enumerate(plainest.inputs):
        if given is not None and not isinstance(given, np.ndarray):
            yield from first_case(plainest, unfixed=index)
    if is_dynamic:
        yield from first_case(plainest, "dynamic sizes", is_dynamic=True)
    main = operators.operator(plainest.kind, "", usual).schema
    for opset, schema in sorted(versions.items()):
        if main is not None and schema is not main:  # most versions only add a type
            is_alike = len(schema.inputs) == len(main.inputs) and schema.attributes.keys() == main.attributes.keys()
            is_alike &= all(
                x.default_value == main.attributes[x.name].default_value for x in schema.attributes.values() if is_alike
            )
            yield from filter(None, (case_of(sample, opset) for sample in listed[: 1 if is_alike else None]))


def _retyped(sample: Sample, dtype: np.dtype[Any]) -> Iterator[Sample]:
    """With its data in another type, if the standard allows that."""
    formals = operators.history(sample.kind)[-1].inputs
    data = formals[1 if sample.kind == "Where" else 0]

    def converted(index: int, given: Any) -> Any:
        formal = operators.parameter_at(formals, index)
        if isinstance(given, Fixed):
            return Fixed(converted(index, given.array))
        if not isinstance(given, np.ndarray) or formal is None or formal.type_str != data.type_str:
            return given
        if dtype.kind in "iu" and given.dtype.kind == "f":  # no divisor becomes 0
            given = np.where(given > 0, np.ceil(given), np.floor(given) * (-1 if dtype.kind == "u" else 1))
        return np.asarray(given > 0 if dtype == types.BOOL else given).astype(dtype)

    if types.schema_name(str(TensorType(dtype))) in data.types:
        yield replace(sample, inputs=[converted(*each) for each in enumerate(sample.inputs)])


def case_of(sample: Sample, opset: int, *, unfixed: int | None = None, is_dynamic: bool = False) -> Case | None:
    """None if the opset cannot say it in one node."""
    arrays = [given.array if isinstance(given, Fixed) else given for given in sample.inputs]
    with Trace(
        opset, [Operand(TensorType.of_array(x)) if isinstance(x, np.ndarray) else None for x in arrays]
    ).active() as trace:
        values = {tensor: array for tensor, array in zip(trace.inputs, arrays, strict=True) if tensor is not None}
        arguments = [
            trace.constant(given.array) if isinstance(given, Fixed) else given if tensor is None else tensor
            for given, tensor in zip(sample.inputs, trace.inputs, strict=True)
        ]
        try:
            results = trace.emit(sample.kind, arguments, sample.attributes, [True] * sample.outputs, folds=False)
        except Refusal:
            return None
    assert results[0] is not None and results[0].step is not None
    step = results[0].step
    if step.call.operator.opset != opset or any(
        x is not None and x not in values and x.constant is None for x in step.inputs
    ):
        return None
    operands: list[Operand | None] = []
    feeds: dict[str, Array] = {}
    graph = helper.make_graph([node := step.call.node_proto()], sample.kind, [], [])
    for index, (name, tensor, operand) in enumerate(zip(node.input, step.inputs, step.call.operands, strict=True)):
        if tensor is not None and (tensor in values or index == unfixed):
            feeds[name] = array = np.array(values.get(tensor, tensor.constant), order="C")
            is_batched = is_dynamic and array.ndim > 1 and array.shape[:1] == next(iter(feeds.values())).shape[:1]
            operand = Operand(TensorType(array.dtype, (None, *array.shape[1:]) if is_batched else array.shape))
            named = [f"batch_of_{len(array)}" if size is None else size for size in operand.type.shape or ()]
            graph.input.append(helper.make_tensor_value_info(name, types.code_of(array.dtype), named))
        elif tensor is not None and tensor.constant is not None:
            graph.initializer.append(numpy_helper.from_array(tensor.constant, name))
        operands.append(operand)
    for info in [info for info in graph.input if not feeds[info.name].ndim]:
        _as_vector(graph, info, feeds)
    whole = replace(step.call, operands=tuple(operands))
    for name, result in zip(node.output, whole.result_types(), strict=True):
        graph.output.add(name=name, type=result and result.to_proto())
    return Case(whole, _model(graph, opset), feeds)


def _as_vector(graph: GraphProto, info: ValueInfoProto, feeds: dict[str, Array]) -> None:
    """A toolchain may have scalars, and still take none as an input."""
    scalar, info.name = info.name, f"{info.name}_vector"
    info.type.tensor_type.shape.dim.add(dim_value=1)
    feeds[info.name] = feeds.pop(scalar).reshape(1)
    graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.int64), f"{scalar}_shape"))
    graph.node.insert(0, helper.make_node("Reshape", [info.name, f"{scalar}_shape"], [scalar]))


def _model(graph: GraphProto, opset: int) -> ModelProto:
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=max(helper.find_min_ir_version_for(imports), 4))


def _looping(kind: str, opset: int) -> Case:
    proto = _model(parser.parse_graph(f"{kind} {_LOOPING[kind]}"), opset)
    inputs = Model(proto, kind).input_types().items()
    feeds = {name: x(*(size or 0 for size in each.shape or ())).astype(each.dtype) for name, each in inputs}
    return Case(Call.of(operators.operator(kind, "", opset), [], [], []), proto, feeds)
