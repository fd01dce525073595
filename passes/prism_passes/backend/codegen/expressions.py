"""Scalars and vectors with Python's operators. Each operation appends a line of MLIR to a `Code`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.errors import Refusal


def is_small(dtype: DType) -> bool:
    """Whether it is one of the floats of up to 8 bits or the integers of up to 4, which NumPy holds in a byte each."""
    return dtype.itemsize == 1 and dtype.kind not in "biu"


@dataclass(frozen=True)
class Element:
    """A machine type. MLIR's integers are signless, so the sign lives here."""

    spelling: str
    bits: int
    is_float: bool = False
    is_signed: bool = True
    is_code: bool = False
    """A byte that holds a number of one of the small types. It can be moved, but not computed with."""

    @classmethod
    def of(cls, dtype: DType) -> Element:
        if is_small(dtype):
            return cls("i8", 8, is_signed=False, is_code=True)
        spelling = str(types.spell_element(types.code_of(dtype))).removeprefix("u")
        bits = 1 if dtype == types.BOOL else dtype.itemsize * 8
        return cls(spelling, bits, is_float=dtype in types.FLOATS, is_signed=dtype.kind not in "ub")

    def literal(self, value: float) -> str:
        if self.is_float:
            dtype = types.dtype_of(types.read_element(self.spelling) or 0)
            with np.errstate(over="ignore"):
                return f"0x{np.array(value, dtype).view(f'u{dtype.itemsize}').item():X}"
        half = 2 ** (self.bits - 1)
        return str(int(value) if self.bits == 1 else (int(value) + half) % (2 * half) - half)


INDEX = Element("index", 64)
I1, I32, I64, F32, F64 = map(Element.of, (types.BOOL, types.INT32, types.INT64, types.FLOAT32, types.FLOAT64))


def spell(element: Element, lanes: int | None) -> str:
    return element.spelling if lanes is None else f"vector<{lanes}x{element.spelling}>"


def beyond_32_bits(what: object) -> str:
    return f"{what} is beyond the 32 bits in which this device computes int64; choose another --device or --arch"


FLOAT_LAYOUTS = {F32: (I32, 23, 127), F64: (I64, 52, 1023)}
"""The integer of the same width, the bits of the fraction, and the bias of the exponent."""


Like: TypeAlias = "Expr | float"


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.lacks: frozenset[Element] = frozenset()
        """Of I64, which IREE then narrows to 32 bits, and F64."""
        self._numbers = itertools.count()

    @property
    def widest_float(self) -> Element:
        return F32 if F64 in self.lacks else F64

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def assign(self, text: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {text}")
        return name

    def assign_many(self, text: str, count: int) -> list[str]:
        names = [self.fresh() for _ in range(count)]
        self.lines.append(f"{', '.join(names)} = {text}" if names else text)
        return names

    def value(self, text: str, element: Element, lanes: int | None = None) -> Expr:
        if element == F64 and F64 in self.lacks:
            raise Refusal(
                "it is computed in float64, which this device lacks", "compile for another --device or --arch"
            )
        return Expr(self, self.assign(text), element, lanes)

    def argument(self, element: Element, lanes: int | None = None) -> Expr:
        return Expr(self, self.fresh(), element, lanes)

    def constant(self, value: float, element: Element = INDEX, lanes: int | None = None) -> Expr:
        if element == I64 and I64 in self.lacks and not -(2**31) <= value < 2**31:
            if value not in (-(2**63), 2**63 - 1):  # where a search for a maximum or a minimum starts
                raise Refusal(beyond_32_bits(value))
            value = int(value) >> 32
        literal = element.literal(value) if lanes is None else f"dense<{element.literal(value)}>"
        return self.value(f"arith.constant {literal} : {spell(element, lanes)}", element, lanes)

    @contextmanager
    def writing_to(self, lines: list[str]) -> Iterator[None]:
        outer, self.lines = self.lines, lines
        try:
            yield
        finally:
            self.lines = outer

    def region(self, body: Callable[[], Sequence[Expr]], terminator: str) -> tuple[str, Sequence[Expr]]:
        """The text of a region's operations, and what it yields."""
        lines: list[str] = []
        with self.writing_to(lines):
            results = body()
        operands = f" {', '.join(r.name for r in results)} : {', '.join(r.type for r in results)}" if results else ""
        return "\n".join([*lines, terminator + operands]), results

    def loop(
        self,
        bounds: tuple[Like, Like, Like],
        initial: Sequence[Expr],
        body: Callable[..., Sequence[Expr]],
    ) -> list[Expr]:
        """`for index in range(*bounds): state = body(index, *state)`"""
        start, stop, step = (bound if isinstance(bound, Expr) else self.constant(bound) for bound in bounds)
        index, state = self.argument(INDEX), [self.argument(value.element, value.lanes) for value in initial]
        text, _ = self.region(lambda: body(index, *state), "scf.yield")
        pairs = ", ".join(f"{inner.name} = {outer.name}" for inner, outer in zip(state, initial, strict=True))
        carried = f"iter_args({pairs}) -> ({', '.join(value.type for value in initial)})" if initial else ""
        header = f"scf.for {index.name} = {start.name} to {stop.name} step {step.name} {carried}"
        return self._results(f"{header} {{\n{text}\n}}", initial)

    def each(self, bounds: tuple[Like, Like, Like], body: Callable[[Expr], object]) -> None:
        self.loop(bounds, [], lambda index: _without_results(lambda: body(index)))

    def when(self, condition: Expr, then: Callable[[], object], otherwise: Callable[[], object] = list) -> None:
        first, second = (self.region(partial(_without_results, body), "scf.yield")[0] for body in (then, otherwise))
        self.lines.append(f"scf.if {condition.name} {{\n{first}\n}} else {{\n{second}\n}}")

    def branch(self, condition: Expr, then: Callable[[], Expr], otherwise: Callable[[], Expr]) -> Expr:
        then_text, results = self.region(lambda: [then()], "scf.yield")
        otherwise_text, _ = self.region(lambda: [otherwise()], "scf.yield")
        text = f"scf.if {condition.name} -> ({results[0].type}) {{\n{then_text}\n}} else {{\n{otherwise_text}\n}}"
        return self._results(text, results)[0]

    def _results(self, text: str, like: Sequence[Expr]) -> list[Expr]:
        names = self.assign_many(text, len(like))
        return [replace(value, name=name) for value, name in zip(like, names, strict=True)]


def _without_results(body: Callable[[], object]) -> list[Expr]:
    body()
    return []


def _arithmetic(for_floats: str, signed: str, unsigned: str = "") -> Callable[[Expr, Like], Expr]:
    def apply(this: Expr, other: Like) -> Expr:
        return this.apply(f"arith.{this.choose(for_floats, signed, unsigned or signed)}", other)

    return apply


def _comparison(for_floats: str, signed: str, unsigned: str) -> Callable[[Expr, Like], Expr]:
    def compare(this: Expr, other: Like) -> Expr:
        left, right = _alike(this, other)
        operation = this.choose(f"cmpf {for_floats}", f"cmpi {signed}", f"cmpi {unsigned}")
        return this.code.value(f"arith.{operation}, {left.name}, {right.name} : {left.type}", I1, left.lanes)

    return compare


@dataclass(frozen=True, eq=False)
class Expr:
    """An SSA value: one number, or with `lanes` a vector. Plain numbers and scalars broadcast to match it."""

    code: Code
    name: str
    element: Element
    lanes: int | None = None

    @property
    def type(self) -> str:
        return spell(self.element, self.lanes)

    def like(self, value: float) -> Expr:
        return self.code.constant(value, self.element, self.lanes)

    def choose(self, for_floats: str, signed: str, unsigned: str) -> str:
        if self.element.is_code:
            raise Refusal("it would compute in a type of 8 bits or fewer", "cast its inputs to a wider one")
        if self.element.is_float:
            return for_floats
        return signed if self.element.is_signed else unsigned

    def is_nan(self) -> Expr:
        return self.differs(self)

    def apply(self, operation: str, *others: Like) -> Expr:
        """An operation whose operands and result all have one type."""
        operands = _alike(self, *others)
        text = f"{operation} {', '.join(operand.name for operand in operands)} : {operands[0].type}"
        return self.code.value(text, self.element, operands[0].lanes)

    def spread(self, lanes: int | None) -> Expr:
        if lanes == self.lanes:
            return self
        text = f"vector.broadcast {self.name} : {self.type} to {spell(self.element, lanes)}"
        return self.code.value(text, self.element, lanes)

    def shuffled(self, other: Expr, lanes: Sequence[int]) -> Expr:
        """These lanes of the two vectors, laid end to end."""
        text = f"vector.shuffle {self.name}, {other.name} {list(lanes)} : {self.type}, {other.type}"
        return self.code.value(text, self.element, len(lanes))

    def pieces(self, lanes: int) -> list[Expr]:
        return [self.shuffled(self, range(start, start + lanes)) for start in range(0, self.lanes or 0, lanes)]

    def regrouped(self, target: Element) -> Expr:
        """The same bits, as a vector of narrower or wider elements."""
        lanes = (self.lanes or 1) * self.element.bits // target.bits
        return self.code.value(f"vector.bitcast {self.name} : {self.type} to {spell(target, lanes)}", target, lanes)

    def across_lanes(self, kind: str) -> Expr:
        """No lane of a maximum may be NaN."""
        if self.lanes is None:
            return self
        any_order = f" fastmath<{'nnan' if kind == 'maxnumf' else 'reassoc'}>" if self.element.is_float else ""
        text = f"vector.reduction <{kind}>, {self.name}{any_order} : {self.type} into {self.element.spelling}"
        return self.code.value(text, self.element)

    def to(self, target: Element) -> Expr:
        """Convert as ONNX's Cast does."""
        source = self.element
        if source == target:
            return self
        if target == I1:
            return self.differs(0)
        if source.spelling == target.spelling:
            return Expr(self.code, self.name, target, self.lanes)
        if any(side.is_float and side.bits == 16 for side in (source, target)) and F32 not in (source, target):
            return self.to(F32).to(target)
        if INDEX in (source, target):
            return self._converted("index_cast", target) if I64 in (source, target) else self.to(I64).to(target)
        if source.is_float and not target.is_signed:  # a negative number wraps around, as in NumPy and onnxruntime
            signed = I32 if target.bits < 32 or I64 in self.code.lacks else I64
            wrapped = self.to(signed).to(target)
            return (
                wrapped if target.bits < signed.bits else (self < 0).select(wrapped, self._converted("fptoui", target))
            )
        if source.is_float != target.is_float:
            return self._converted(self.choose("fptosi", "sitofp", "uitofp"), target)
        names = ("extf", "extsi", "extui") if source.bits < target.bits else ("truncf", "trunci", "trunci")
        return self._converted(self.choose(*names), target)

    def reinterpreted(self, target: Element) -> Expr:
        return self._converted("bitcast", target)

    def _converted(self, operation: str, target: Element) -> Expr:
        text = f"arith.{operation} {self.name} : {self.type} to {spell(target, self.lanes)}"
        return self.code.value(text, target, self.lanes)

    def select(self, if_true: Like, if_false: Like) -> Expr:
        first, second = _alike(if_true, if_false, lanes=self.lanes)
        condition = self.spread(first.lanes)
        spelled = first.type if first.lanes is None else f"{condition.type}, {first.type}"
        text = f"arith.select {condition.name}, {first.name}, {second.name} : {spelled}"
        return self.code.value(text, first.element, first.lanes)

    def safe_quotient(self, divisor: Expr) -> Expr:
        """Integers trap when divided by 0, and the most negative one by -1. This gives some number instead."""
        negates = divisor.equals(-1) & divisor.element.is_signed
        return negates.select(-self, self / (negates | divisor.equals(0)).select(1, divisor))

    def unraveled(self, sizes: Sequence[Like]) -> list[Expr]:
        """The coordinates of this position in a row-major block. The first size is not needed, and may be exceeded."""
        rest, coordinates = self, []
        for size in reversed(sizes[1:]):
            coordinates.append(rest % size)
            rest = rest / size
        return [rest, *reversed(coordinates)][: len(sizes)]

    def offset_in(self, sizes: Sequence[Like], strides: Sequence[Expr]) -> Expr:
        """Where this position of a row-major block lies, if the block's axes have these strides."""
        return sum((at * stride for at, stride in zip(self.unraveled(sizes), strides, strict=True)), self.like(0))

    def steps_of(self, step: int) -> Expr:
        """`len(range(0, self, step))`"""
        return (self.maximum(0) + (step - 1)) / step

    def __neg__(self) -> Expr:
        return self.apply("arith.negf") if self.element.is_float else self.like(0) - self

    def __abs__(self) -> Expr:
        return self.apply("math.absf") if self.element.is_float else (self < 0).select(-self, self)

    def __invert__(self) -> Expr:
        return self ^ (1 if self.element == I1 else -1)

    def __rsub__(self, other: float) -> Expr:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Expr:
        return self.like(other) / self

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time; use select or branch")

    __add__ = __radd__ = _arithmetic("addf", "addi")
    __mul__ = __rmul__ = _arithmetic("mulf", "muli")
    __sub__ = _arithmetic("subf", "subi")
    __truediv__ = _arithmetic("divf", "divsi", "divui")
    __mod__ = _arithmetic("remf", "remsi", "remui")
    __and__, __or__, __xor__ = _arithmetic("", "andi"), _arithmetic("", "ori"), _arithmetic("", "xori")
    __lshift__, __rshift__ = _arithmetic("", "shli"), _arithmetic("", "shrsi", "shrui")
    maximum, minimum = _arithmetic("maximumf", "maxsi", "maxui"), _arithmetic("minimumf", "minsi", "minui")
    __lt__, __le__ = _comparison("olt", "slt", "ult"), _comparison("ole", "sle", "ule")
    __gt__, __ge__ = _comparison("ogt", "sgt", "ugt"), _comparison("oge", "sge", "uge")
    equals, differs = _comparison("oeq", "eq", "eq"), _comparison("une", "ne", "ne")


def joined(vectors: Sequence[Expr]) -> Expr:
    """End to end. Their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return first.shuffled(second, range(2 * (first.lanes or 0)))


def _alike(*values: Like, lanes: int | None = None) -> list[Expr]:
    scalars = [value for value in values if isinstance(value, Expr)]
    lanes = next((scalar.lanes for scalar in scalars if scalar.lanes), lanes)
    code, element = scalars[0].code, scalars[0].element
    return [v.spread(lanes) if isinstance(v, Expr) else code.constant(v, element, lanes) for v in values]


def quoted(text: str) -> str:
    """An MLIR string literal in which any text is inert."""
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:02X}" for b in text.encode(errors="replace")) + '"'
