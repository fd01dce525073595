"""Which inputs' elements reach each value of a program, and the numbers at which its behaviour changes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto

from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program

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
