"""Comparing one output of two models. It is only as precise as the arithmetic behind it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from prism_passes.analysis.propagation import analyze
from prism_passes.dialect import types
from prism_passes.dialect.program import Graph, Program, Value
from prism_passes.dialect.types import FLOAT32, Array, DType
from prism_passes.rewrite.folding import MOVING

# Relative tolerance, and the floor of the absolute one. Other types must be equal.
_DEFAULTS = {
    types.FLOAT64: (1e-9, 1e-12),
    types.FLOAT32: (5e-5, 1e-6),
    types.FLOAT16: (2e-3, 1e-4),
    types.BFLOAT16: (1.6e-2, 1e-3),
}


def coarsest(dtypes: Iterable[types.DType | None]) -> types.DType | None:
    """The least precise of the float types among them."""
    floats = [dtype for dtype in dtypes if dtype is not None and dtype in _DEFAULTS]
    return max(floats, key=_DEFAULTS.__getitem__, default=None)


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    precisions: Mapping[str, types.DType] = field(default_factory=dict)
    """The type whose defaults apply to a float value of that name, if it is coarser than the value's own."""
    precision: types.DType | None = None

    def of(self, name: str) -> "Tolerance":
        return replace(self, precision=coarsest([self.precision, self.precisions.get(name)]))

    def type_for(self, dtype: types.DType) -> types.DType | None:
        """The float type whose defaults apply."""
        dtype = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
        return coarsest([dtype, self.precision]) if dtype in _DEFAULTS else None

    def allowed(self, expected: Array) -> Array:
        """For each element."""
        if expected.dtype.kind in "OSU":
            return np.zeros(expected.shape)
        default_rtol, floor = _DEFAULTS[dtype] if (dtype := self.type_for(expected.dtype)) is not None else (0.0, 0.0)
        magnitudes = np.nan_to_num(np.abs(widened(expected)), nan=0, posinf=0)
        rtol = default_rtol if self.rtol is None else self.rtol
        atol = _default_atol(magnitudes, rtol, floor) if self.atol is None else self.atol
        return np.asarray(atol + rtol * magnitudes)


def _default_atol(magnitudes: Array, rtol: float, floor: float) -> float:
    """An element near zero may be off by as much as a typical element of its tensor."""
    magnitudes = np.unique(magnitudes[magnitudes != 0])
    if not magnitudes.size or not floor:
        return floor
    # For normal values both are the median, but the huge values of a mask cannot raise the first.
    typical = min(5 * magnitudes[magnitudes.size // 10], magnitudes[(magnitudes.size - 1) // 2])
    # The floor must not swallow a tensor whose values are all small.
    return float(max(rtol * typical, min(floor, magnitudes[-1] / 50)))


@dataclass(frozen=True)
class Difference:
    largest_error: float = 0.0
    problem: str | None = None
    elements: int = 0
    numbers: int = 0
    """How many of the elements were not NaN."""
    excess: float = 0.0
    """The most that an element is off, in multiples of its tolerance."""

    @classmethod
    def total(cls, problem: str) -> "Difference":
        return cls(np.inf, problem, excess=np.inf)

    def __or__(self, other: "Difference") -> "Difference":
        return Difference(
            max(self.largest_error, other.largest_error),
            self.problem or other.problem,
            self.elements + other.elements,
            self.numbers + other.numbers,
            max(self.excess, other.excess),
        )


def tensors_in(value: Any, path: tuple[object, ...] = ()) -> dict[object, Array]:
    """By their place in a tensor; or in sequences, maps and optionals of them."""
    if isinstance(value, list | Mapping):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {place: x for key, part in parts for place, x in tensors_in(part, (*path, key)).items()}
    return {} if value is None else {path: np.asarray(value)}


def compare(
    expected: Any, actual: Any, tolerance: Tolerance, excused: Mapping[object, Array] | None = None
) -> Difference:
    """`excused` marks elements that do not count, by the place of their tensor."""
    before, after = tensors_in(expected), tensors_in(actual)
    if before.keys() != after.keys():
        return Difference.total("its structure differs")
    difference = Difference()
    for place, tensor in before.items():
        difference |= _compare_tensors(tensor, after[place], tolerance, (excused or {}).get(place, np.False_))
    return difference


def distances(expected: Array, actual: Array) -> Array:
    """Between arrays of one type and shape. NaN equals only NaN, and an infinity only itself."""
    if expected.dtype.kind in "OSU":
        return np.where(expected == actual, 0, np.inf)
    with np.errstate(all="ignore"):
        first, second = widened(expected), widened(actual)
        agree = (expected == actual) | (np.isnan(first) & np.isnan(second))
        least = 1 if expected.dtype.kind in "iu" else 0  # two int64 may differ and still be the same float64
        return np.where(agree, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf).clip(least))


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _compare_tensors(expected: Array, actual: Array, tolerance: Tolerance, excused: Any) -> Difference:
    if expected.dtype.kind in "OSU":
        expected, actual = expected.astype(object), actual.astype(object)
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return Difference.total(f"it was {expected.dtype} {[*expected.shape]} and is {actual.dtype} {[*actual.shape]}")
    with np.errstate(all="ignore"):
        numbers = int(np.count_nonzero(expected == expected))
        if np.array_equal(expected, actual):
            return Difference(0, None, expected.size, numbers)
        errors, allowed, problem = distances(expected, actual), tolerance.allowed(expected), None
        if (wrong := (errors > allowed) & ~excused).any():
            worst = np.unravel_index(np.argmax(np.where(wrong, errors, -1)), errors.shape)
            where = f" at {[*map(int, worst)]}" if errors.shape else ""
            problem = f"it was {expected.item(worst)} and is {actual.item(worst)}{where}"
        excess = float(np.max(errors / allowed, where=errors > 0, initial=0))
    return Difference(float(errors.max(initial=0)), problem, expected.size, numbers, excess)


# Weights that are only stored in a narrow type, or looked up in it, are the same in every runtime.
EXACT = (*MOVING, "Cast", "CastLike", "Concat", "Identity", "Split", "Where")
_IN_FLOAT32 = ("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix")
"""The standard defines them so, whatever the type of the result."""


def limits_of(dtype: DType) -> Any:
    """NumPy's `iinfo` or `finfo`, for the narrow types too."""
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype)


def precisions(program: Program) -> dict[str, DType]:
    """For each named value, the least precise float type in which anything behind it is computed."""
    analyze(program)
    found: dict[Value, DType | None] = {}

    def visit(graph: Graph) -> list[DType | None]:
        for node in graph.nodes():
            behind = [found.get(value) for value in node.operands]
            behind += [dtype for region in node.regions.values() for dtype in visit(region)]
            behind += [FLOAT32] * node.is_a(*_IN_FLOAT32)
            is_exact = node.is_a(*EXACT) or not node.operands
            for value in node.results:
                tensor = None if is_exact else program.tensor_type(value)
                found[value] = coarsest([*behind, tensor.dtype if tensor else None])
        return [found.get(value) for value in graph.results]

    outputs = zip(program.main.result_names, visit(program.main.body), strict=True)
    inner = [(program.names[value], dtype) for value, dtype in found.items() if value in program.names]
    return {name: dtype for name, dtype in (*inner, *outputs) if dtype is not None}
