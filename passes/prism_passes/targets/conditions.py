"""Conditions on a call.

A condition looks at some things (each data operand's type, each element of `dilations`) and yields a finding for each.
An `[[accept]]` entry needs every one to fit for certain. A `[[refuse]]` or `[[wrong]]` entry needs only one that may
fit. So what is unknown always counts against the target, and what is absent counts for it.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from onnx import TensorProto

from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.rewrite.call import Call
from prism_passes.targets import parameters

ELEMENT_TYPES: dict[str, DType] = {
    {"FLOAT": "float32", "DOUBLE": "float64"}.get(name, name.lower()): types.dtype_of(code)
    for name, code in TensorProto.DataType.items()
    if types.spell_element(code)
}
TYPE_NAMES = {dtype: name for name, dtype in ELEMENT_TYPES.items()}


class Finding(NamedTuple):
    fits: bool | None
    """None if that cannot be told before the model runs."""
    otherwise: str
    """The objection if it does not fit: a phrase that reads after "it"."""


class Condition(Protocol):
    def findings(self, call: Call) -> Iterator[Finding]: ...


@dataclass(frozen=True)
class Span:
    """Numbers between two bounds, both included."""

    low: float = -math.inf
    high: float = math.inf

    def __str__(self) -> str:
        if self.low == -math.inf:
            return f"at most {self.high}"
        return f"at least {self.low}" if self.high == math.inf else f"{self.low} to {self.high}"


@dataclass(frozen=True)
class Allowed:
    choices: Sequence[Any]
    """Numbers, strings, spans, or lists that stand for a whole list."""

    def __contains__(self, value: Any) -> bool:
        return any(_matches(choice, value) for choice in self.choices)

    def __str__(self) -> str:
        *others, last = [f"'{choice}'" if isinstance(choice, str) else str(choice) for choice in self.choices]
        return f"{', '.join(others)} or {last}" if others else last


def _matches(choice: Any, value: Any) -> bool:
    if isinstance(choice, Span):
        return isinstance(value, int | float) and choice.low <= value <= choice.high
    if isinstance(choice, list):
        return isinstance(value, list) and len(choice) == len(value) and all(map(_matches, choice, value))
    if isinstance(choice, float) and isinstance(value, float):  # attributes are stored in float32
        with np.errstate(over="ignore"):
            return value in (choice, float(np.float32(choice)))
    return bool(choice == value)


def _describe(name: str) -> str:
    match = parameters.BY_POSITION.fullmatch(name)
    return f"{match[1]} {match[2]}" if match else f"'{name}'"


@dataclass(frozen=True)
class Opsets:
    allowed: Allowed

    def findings(self, call: Call) -> Iterator[Finding]:
        yield Finding(call.operator.opset in self.allowed, f"is not supported in opset {call.operator.opset}")


@dataclass(frozen=True)
class ElementTypes:
    name: str | None
    """None stands for all the data."""
    allowed: frozenset[DType]

    def findings(self, call: Call) -> Iterator[Finding]:
        for argument in parameters.given(call, self.name) if self.name else parameters.data(call):
            if argument.side == "attribute":
                continue
            if (tensor := argument.type) is None:
                yield Finding(None, "is not supported for a result of unknown type")
            else:
                where = f" in {_describe(self.name)}" if self.name else ""
                yield Finding(tensor.dtype in self.allowed, f"is not supported for {TYPE_NAMES[tensor.dtype]}{where}")


def _shapes(call: Call, name: str | None) -> Iterator[tuple[int | None, ...] | None]:
    for argument in parameters.given(call, name) if name else parameters.inputs(call):
        if argument.side != "attribute":
            yield argument.type.shape if argument.type else None
        else:
            yield np.shape(argument.value)


@dataclass(frozen=True)
class Ranks:
    name: str
    allowed: Allowed

    def findings(self, call: Call) -> Iterator[Finding]:
        wanted = "a known rank" if Span(0) in self.allowed.choices else f"rank {self.allowed}"
        for shape in _shapes(call, self.name):
            fits = None if shape is None else len(shape) in self.allowed
            yield Finding(fits, f"needs {_describe(self.name)} to have {wanted}")


@dataclass(frozen=True)
class Size:
    name: str
    axis: int
    allowed: Allowed

    def findings(self, call: Call) -> Iterator[Finding]:
        for shape in _shapes(call, self.name):
            if shape is None or -len(shape) <= self.axis < len(shape):
                size = None if shape is None else shape[self.axis]
                needs = f"needs axis {self.axis} of {_describe(self.name)} to have a static size of {self.allowed}"
                yield Finding(None if size is None else size in self.allowed, needs)


@dataclass(frozen=True)
class Values:
    name: str
    allowed: Allowed

    def findings(self, call: Call) -> Iterator[Finding]:
        needs = f"needs {_describe(self.name)} to be {self.allowed}"
        for argument in parameters.given_or_default(call, self.name):
            if (value := argument.value) is None:
                yield Finding(None, f"{needs}, in a small constant")
            elif isinstance(value, list) and not any(isinstance(choice, list) for choice in self.allowed.choices):
                yield from (Finding(element in self.allowed, needs) for element in value)
            else:
                yield Finding(value in self.allowed, needs)


@dataclass(frozen=True)
class Constant:
    name: str

    def findings(self, call: Call) -> Iterator[Finding]:
        for argument in parameters.given(call, self.name):
            yield Finding(argument.is_constant, f"needs a constant {_describe(self.name)}")


@dataclass(frozen=True)
class Presence:
    name: str
    wanted: bool

    def findings(self, call: Call) -> Iterator[Finding]:
        otherwise = f"is not supported {'without' if self.wanted else 'with'} {_describe(self.name)}"
        yield Finding(bool(parameters.given(call, self.name)) == self.wanted, otherwise)


@dataclass(frozen=True)
class StaticShape:
    name: str | None
    """None stands for every input."""
    wanted: bool

    def findings(self, call: Call) -> Iterator[Finding]:
        kind = "static" if self.wanted else "dynamic"
        needs = f"needs a {kind} shape for {_describe(self.name)}" if self.name else f"needs {kind} shapes"
        is_static = all(shape is not None and None not in shape for shape in _shapes(call, self.name))
        yield Finding(is_static == self.wanted, needs)


@dataclass(frozen=True)
class EqualShapes:
    wanted: bool

    def findings(self, call: Call) -> Iterator[Finding]:
        shapes = list(_shapes(call, None))
        known = [shape for shape in shapes if shape is not None]
        differ = len({len(shape) for shape in known}) > 1 or any(
            len(set(sizes) - {None}) > 1 for sizes in zip(*known, strict=True)
        )
        is_certain = differ or len(shapes) < 2 or all(shape is not None and None not in shape for shape in shapes)
        needs = "needs inputs of one static shape" if self.wanted else "needs inputs of different shapes"
        yield Finding(differ != self.wanted if is_certain else None, needs)


@dataclass(frozen=True)
class BroadcastBatch:
    """Before the last two axes, a static size of 1 in one input faces another size in the next."""

    wanted: bool

    def findings(self, call: Call) -> Iterator[Finding]:
        shapes = list(_shapes(call, None))
        batches = [shape[-3::-1] for shape in shapes if shape is not None]
        does = any(1 in sizes and set(sizes) != {1} for sizes in zip(*batches, strict=False))
        needs = f"is {'supported only' if self.wanted else 'not supported'} with a batch axis that is broadcast"
        yield Finding(None if None in shapes else does == self.wanted, needs)


@dataclass(frozen=True)
class LastAxis:
    wanted: bool

    def findings(self, call: Call) -> Iterator[Finding]:
        is_last = _is_on_last_axis(call)
        needs = f"is {'supported only' if self.wanted else 'not supported'} on the last axis"
        yield Finding(None if is_last is None else is_last == self.wanted, needs)


def _is_on_last_axis(call: Call) -> bool | None:
    shape = next(_shapes(call, "input0"), None)
    named = parameters.given_or_default(call, "axis") or parameters.given_or_default(call, "axes")
    value = named[0].value if named else []
    axes = value if isinstance(value, list) else [value]
    if axes == [-1]:
        return True
    if shape is None or value is None:
        return None
    return axes == [len(shape) - 1] if axes else len(shape) == 1


@dataclass(frozen=True)
class ChangedAxes:
    """Those on which the result has another static size than the first input, at the same rank."""

    allowed: Allowed

    def findings(self, call: Call) -> Iterator[Finding]:
        before, after = (next(filter(None, _shapes(call, name)), ()) for name in ("input0", "output0"))
        for axis, sizes in enumerate(zip(before, after, strict=True) if len(before) == len(after) else ()):
            if None not in sizes and sizes[0] != sizes[1]:
                yield Finding(axis in self.allowed, f"can change only the axes {self.allowed}")


@dataclass(frozen=True)
class SharedTable:
    wanted: bool

    def findings(self, call: Call) -> Iterator[Finding]:
        is_shared = any(operand and operand.is_shared_table for operand in call.operands)
        yield Finding(
            is_shared == self.wanted, f"needs a table that {'another' if self.wanted else 'no other'} node reads"
        )


@dataclass(frozen=True)
class Matches:
    name: str
    pattern: re.Pattern[str]

    def findings(self, call: Call) -> Iterator[Finding]:
        for argument in parameters.given_or_default(call, self.name):
            yield Finding(
                bool(self.pattern.search(str(argument.value))), f"needs '{self.name}' to match {self.pattern.pattern}"
            )


@dataclass(frozen=True)
class Unless:
    conditions: Sequence[Condition]

    def findings(self, call: Call) -> Iterator[Finding]:
        fits = {finding.fits for condition in self.conditions for finding in condition.findings(call)}
        yield Finding(False in fits or (None if None in fits else False), "is not supported in this form")


@dataclass(frozen=True)
class Beyond:
    """An integer is known to lie outside a narrower type, as a small constant may."""

    dtype: DType

    def findings(self, call: Call) -> Iterator[Finding]:
        limits = np.iinfo(self.dtype)
        for argument in parameters.inputs(call):
            if argument.type and argument.type.dtype.kind in "iu":
                does = any(not limits.min <= value <= limits.max for value in argument.value or ())
                yield Finding(does, f"needs a value beyond {self.dtype}")


@dataclass(frozen=True)
class InputCount:
    allowed: Allowed

    def findings(self, call: Call) -> Iterator[Finding]:
        yield Finding(len(parameters.inputs(call)) in self.allowed, f"needs {self.allowed} inputs")
