"""What a model does with each input, which decides the values and the shape that are valid, and those worth trying."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto

from prism_passes.dialect import operators, types
from prism_passes.dialect.operators import LOSSES
from prism_passes.dialect.program import Node, Program, Value

# Operators that pass some elements on unchanged, and the inputs that those come from.
_FIRST_INPUT = (
    *("Abs", "Cast", "CastLike", "Ceil", "Clip", "Compress", "Dropout", "Expand", "Flatten", "Floor", "Gather"),
    *("GatherElements", "GatherND", "Identity", "LeakyRelu", "MaxPool", "Mod", "Pad", "ReduceMax", "ReduceMin", "Relu"),
    *("Reshape", "Round", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_CARRIERS = {
    **dict.fromkeys(_FIRST_INPUT, slice(1)),
    **dict.fromkeys(("Concat", "Max", "Min"), slice(None)),
    "Where": slice(1, None),
}
_COMPARING = ("Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "ThresholdedRelu")
_MOST_ORIGINS, _MOST_VALUES_OF_A_CONSTANT = 8, 64
_LARGEST_ORDINARY = 1e9
"""Squares of larger numbers overflow inside operators, so they count only as thresholds."""
_NO_BOUND = 1e36
"""Exporters write the largest float where they mean none."""


class Origin(NamedTuple):
    """An element of the value may be `scale * element of the input + offset`."""

    input: str
    scale: float = 1
    offset: float = 0


Origins = Mapping[Value, list[Origin]]


def find_origins(program: Program) -> Origins:
    found: dict[Value, list[Origin]] = defaultdict(list)
    found |= {argument: [Origin(program.names[argument])] for argument in program.main.body.arguments}
    for node in program.main.body.walk():
        if origins := list(dict.fromkeys(_origins_of(node, found)))[:_MOST_ORIGINS]:
            found |= dict.fromkeys(node.results if node.is_a("Split") else node.results[:1], origins)
        for body in node.regions.values():
            found |= {inner: found[outer] for inner, outer in zip(body.arguments, node.operands, strict=False)}
    return found


def _origins_of(node: Node, found: Origins) -> Iterator[Origin]:
    if node.is_a(*_CARRIERS):
        yield from (each for value in node.operands[_CARRIERS[node.operator.kind]] for each in found[value])
    elif node.is_a("Neg"):
        yield from (Origin(name, -scale, -offset) for name, scale, offset in found[node.operands[0]])
    elif node.is_a("Add", "Sub", "Mul", "Div"):
        for side, value in enumerate(node.operands):
            if (number := number_in(node.program, node.operands[1 - side])) is None:
                continue
            maps = {"Add": (1, number), "Sub": (-1, number) if side else (1, -number), "Mul": (number, 0)}
            factor, term = maps.get(node.operator.kind, (0 if side or not number else 1 / number, 0))
            if factor:
                yield from (Origin(x, scale * factor, offset * factor + term) for x, scale, offset in found[value])


def number_in(program: Program, value: Value) -> float | None:
    constant = _constant(program, value)
    return constant[0] if len(constant) == 1 and np.isfinite(constant[0]) else None


def _constant(program: Program, value: Value) -> list[float]:
    """Its distinct numbers."""
    while (producer := program.producer(value)) and producer.is_a("Cast", "CastLike", "Expand", "Identity"):
        value = producer.operands[0]
    constant = program.constant(value)
    if constant is None or constant.dtype.kind in "Oc":
        return []
    return list(np.unique(constant if constant.dtype.kind in "iu" else constant.astype(float)).tolist())


def find_thresholds(program: Program, *, with_non_finite: bool) -> dict[str, list[float]]:
    """For each input, the values that make an operand equal to one of its node's constants or attributes."""
    origins, found = find_origins(program), defaultdict[str, list[float]](list)
    for node in program.main.body.walk():
        if not (reaching := [origin for value in node.operands for origin in origins[value]]):
            continue
        is_comparison = node.is_a(*_COMPARING, "Cast")
        numbers = list(_numbers_of(node))
        for number in numbers:
            for name, scale, offset in reaching:
                at = number - offset if scale == 1 else (number - offset) / scale  # whole numbers stay exact
                found[name] += [at] if abs(at) < (_NO_BOUND if is_comparison else _LARGEST_ORDINARY) else []
        if with_non_finite:
            tests_for_nan = node.is_a("IsNaN") or any(map(math.isnan, numbers))
            for origin in reaching:
                found[origin.input] += [np.nan] * tests_for_nan + [np.inf, -np.inf] * node.is_a("IsInf")
    return {name: list(dict.fromkeys(numbers)) for name, numbers in found.items()}


def _numbers_of(node: Node) -> Iterator[float]:
    if not node.is_a(*_CARRIERS) or node.is_a(*_COMPARING, "Mod"):
        for value in node.operands:
            yield from _constant(node.program, value)[:_MOST_VALUES_OF_A_CONSTANT]
    if not node.is_a(*_CARRIERS):
        yield 0
    for name in {*node.operator.attribute_schemas, *node.attributes} - set(node.operator.region_names):
        if name not in node.attributes or node.attributes[name].type in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            numbers = np.ravel(node.attribute(name))[:_MOST_VALUES_OF_A_CONSTANT]
            yield from numbers.tolist() if numbers.dtype.kind == "f" else ()
    if node.is_a("Cast") and (dtype := types.dtype_of(node.attribute("to"))).kind in "iu" and dtype.itemsize <= 4:
        yield from (np.iinfo(dtype).min, np.iinfo(dtype).max)


_LIMIT_WHEN_UNKNOWN = 2
_INDEXING = ("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND")
SIZE_OPERANDS = {
    **dict.fromkeys(("Expand", "Pad", "Tile", "OneHot", "RoiAlign", "Upsample"), (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Loop", "MelWeightMatrix"), (0, 1)),
    "MaxUnpool": (2,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
}
"""The operands on which it depends how much memory or time a node takes."""


@dataclass(frozen=True)
class IndexUse:
    valid: range
    ignored: int | None


@dataclass
class Role:
    index_uses: list[IndexUse] = field(default_factory=list)
    is_label: bool = False
    """Runtimes accept some labels that are out of range, so their silence proves nothing."""
    is_class_weight: bool = False
    follows_scores: bool = False
    """Whether the input goes straight into a loss, whose scores then fix its shape."""
    implied_shape: tuple[int | None, ...] | None = None
    decides_sizes: bool = False
    is_setting: bool = False
    """Whether it leads to an axis, a bound or the like, of which only small ones are meant."""
    is_unchecked: bool = False
    """Whether it leads to a length or an index that a private operator may trust blindly."""

    def valid_indices(self) -> range:
        return range(max(use.valid.start for use in self.index_uses), min(use.valid.stop for use in self.index_uses))

    def ignored_label(self) -> int | None:
        """A value that some loss ignores, and that no other use of the input is broken by."""
        for label in [use.ignored for use in self.index_uses if use.ignored is not None]:
            if all(use.ignored == label or label in use.valid for use in self.index_uses):
                return label
        return None


def find_roles(program: Program) -> dict[str, Role]:
    roles: dict[str, Role] = defaultdict(Role)
    origins, nodes = find_origins(program), list(program.main.body.walk())
    for node in nodes:
        if node.is_a(*LOSSES, *_INDEXING, "OneHot") or node.operator.kind == "GatherBlockQuantized":
            _add_indices(node, origins, roles)
        if node.is_a(*LOSSES):
            _add_shapes_and_weights(node, origins, roles)
    for name in _inputs_behind(program, (value for node in nodes for value in _sizes(node))):
        roles[name].decides_sizes = True
    for name in _inputs_behind(program, (x for node in nodes for x in _settings(node))):
        roles[name].is_setting = True
    for name in _inputs_behind(
        program, (x for node in nodes if not node.operator.schema for x in _wide_integers(node))
    ):
        roles[name].is_unchecked = True
    return roles


def _add_indices(node: Node, origins: Origins, roles: dict[str, Role]) -> None:
    limit, ignored = _limit(node) or _LIMIT_WHEN_UNKNOWN, node.attribute("ignore_index")
    for name, scale, offset in origins[node.operands[0 if node.is_a("OneHot") else 1]]:
        if scale == 1 and offset == (added := int(offset)):
            use = IndexUse(range(-added, limit - added), None if ignored is None else ignored - added)
            roles[name].index_uses.append(use)
        roles[name].is_label |= node.is_a(*LOSSES)


def _limit(node: Node) -> int | None:
    if node.is_a("OneHot"):
        return int(number_in(node.program, node.operands[1]) or 0)
    table, indices = map(node.program.tensor_type, node.operands[:2])
    if table and indices and node.is_a("GatherND", "ScatterND"):
        indexed = (table.shape or ())[node.attribute("batch_dims") :][: indices.size(-1)]
        return min((size or 0 for size in indexed), default=None)
    axis = 1 if node.is_a(*LOSSES) else node.attribute("axis") or node.attribute("gather_axis") or 0
    return table.size(axis) if table else None


def _add_shapes_and_weights(loss: Node, origins: Origins, roles: dict[str, Role]) -> None:
    program, (scores, *others) = loss.program, loss.inputs
    shape = scores_type.shape if (scores_type := program.tensor_type(scores)) else None
    for value, implied in zip(others, (shape and shape[:1] + shape[2:], shape and shape[1:2]), strict=False):
        while (producer := program.producer(value)) and producer.is_a("Cast", "Identity"):
            value = producer.operands[0]
        if value in program.main.body.arguments:
            roles[program.names[value]].follows_scores = True
            roles[program.names[value]].implied_shape = implied
    for weights in others[1:]:
        for origin in origins[weights]:
            roles[origin.input].is_class_weight = True


def _sizes(node: Node) -> Iterator[Value]:
    if node.is_a(*SIZE_OPERANDS):
        yield from (value for index, value in enumerate(node.operands) if index in SIZE_OPERANDS[node.operator.kind])
    if node.is_a("Loop"):
        yield node.regions["body"].results[0]


def _wide_integers(node: Node) -> list[Value]:
    tensors = zip(node.operands, map(node.program.tensor_type, node.operands), strict=True)
    return [value for value, tensor in tensors if tensor and tensor.dtype in (types.INT32, types.INT64)]


def _settings(node: Node) -> Iterator[Value]:
    """Integer operands whose type is not that of the data."""
    schema, integers = node.operator.schema, _wide_integers(node)
    if schema is None or node.operator.domain or node.is_a(*LOSSES, *_INDEXING, "CastLike", "OneHot", "Pow", "Where"):
        return
    for index, value in enumerate(node.operands):
        parameter = operators.parameter_at(schema.inputs, index)
        if value in integers and parameter and parameter.type_str != schema.inputs[0].type_str and not node.regions:
            yield value


def _inputs_behind(program: Program, values: Iterable[Value]) -> Iterator[str]:
    """The inputs whose elements have any effect on these values."""
    holders = {x: node for node in program.main.body.walk() for body in node.regions.values() for x in body.arguments}
    arguments, seen, pending = set(program.main.body.arguments), set(), list(values)
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value in arguments:
            yield program.names[value]
        elif (node := holders.get(value) or program.producer(value)) and not node.is_a("Shape", "Size"):
            pending += node.operands[:1] if node.is_a("CastLike") else node.values_read()
