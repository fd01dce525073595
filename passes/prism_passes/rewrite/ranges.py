"""The least and the greatest value of integers, which prove that a narrower type holds them."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from prism_passes.dialect import attributes
from prism_passes.dialect.operators import CROSS_ENTROPY, LIKELIHOOD
from prism_passes.dialect.types import BOOL, Array, DType
from prism_passes.rewrite.call import Bounds, Call, result_types_or_problem
from prism_passes.rewrite.folding import MOVING

KEEPING_ALL = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
"""Each element of the first input is one of the result."""
_PICKING = MOVING | KEEPING_ALL | {
    *("Compress", "DepthToSpace", "GatherElements", "GatherND", "MaxPool", "ReverseSequence", "SpaceToDepth", "Split"),
    *("TopK", "Unique"),
}  # fmt: skip
# By the positions of the inputs among whose elements the result's are.
_CHOOSING = {
    **dict.fromkeys(("Concat", "Max", "Min", "Range"), slice(None)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), slice(0, 3, 2)),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), slice(1)),
    "Where": slice(1, 3),
    "OneHot": slice(2, 3),
}
_POSITIONS = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape")
_LONGEST_AXIS = 2**31 - 1
"""Of a dynamic size. A target that lacks int64 can have no longer one."""


def of_type(dtype: DType) -> Bounds | None:
    if dtype == BOOL:
        return 0, 1
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else None


def of_array(array: Array) -> Bounds | None:
    if array.dtype.kind not in "biu":
        return None
    return (int(array.min()), int(array.max())) if array.size else (0, 0)


def is_within(inner: Bounds | None, outer: Bounds) -> bool:
    return inner is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


def common(first: Bounds | None, second: Bounds | None) -> Bounds | None:
    return (max(first[0], second[0]), min(first[1], second[1])) if first and second else first or second


def with_bounds(call: Call, operands: Sequence[Bounds | None], results: Sequence[Bounds | None] = ()) -> Call:
    """The call, with what is known of its operands and its results, and with what follows from that."""
    types = result_types_or_problem(call) if call.operator.schema else ""
    typed = [None] * len(call.wanted) if isinstance(types, str) else types
    given = [
        common(common(of_type(x.type.dtype), known), of_index(call, index)) if x else None
        for index, (x, known) in enumerate(zip(call.operands, operands, strict=True))
    ]
    found = []
    for index, (tensor, told) in enumerate(itertools.zip_longest(typed, results)):
        whole = of_type(tensor.dtype) if tensor else None
        computed = _of_result(call, given, index) if whole else None
        found.append(common(computed if whole and is_within(computed, whole) else whole, told))
    return replace(call, bounds=(*given, *found)) if any(given) or any(found) else call


def of_index(call: Call, position: int) -> Bounds | None:
    """What an operand must keep to, or the node fails."""
    kind, (first, *_) = str(call.operator), call.operands or (None,)
    if position != 1 or first is None or not first.type.shape:
        return None
    sizes = [_LONGEST_AXIS if size is None else size for size in first.type.shape]
    if kind in ("Gather", "GatherElements", "ScatterElements"):
        size = sizes[(call.attributes["axis"].i if "axis" in call.attributes else 0) % len(sizes)]
        return -size, size - 1
    if kind in (CROSS_ENTROPY, LIKELIHOOD) and len(sizes) > 1:
        ignored = call.attributes["ignore_index"].i if "ignore_index" in call.attributes else 0
        return min(ignored, -sizes[1]), max(ignored, sizes[1] - 1)
    return (-max(sizes), max(sizes) - 1) if kind in ("GatherND", "ScatterND") else None


def _of_result(call: Call, operands: Sequence[Bounds | None], index: int) -> Bounds | None:
    kind, first = str(call.operator), next(iter(call.operands), None)
    sizes = [_LONGEST_AXIS if size is None else size for size in (first and first.type.shape) or (None,)]
    if kind in _POSITIONS or (kind == "TopK" and index):
        return 0, max(sizes)
    if kind == "ConstantOfShape" and "value" in call.attributes:
        return of_array(attributes.python_value(call.attributes["value"]))
    if kind == "Cast" or (kind in _PICKING and (not index or kind == "Split")):
        return operands[0]
    known = [bounds for bounds, x in zip(operands, call.operands, strict=True) if x and bounds]
    if len(known) < sum(map(bool, call.operands)) or not known:
        return None
    if kind in _CHOOSING and ("reduction" not in call.attributes or call.attributes["reduction"].s == b"none"):
        return _hull(*(end for bounds in known[_CHOOSING[kind]] for end in bounds))
    if kind in ("Pad", "Relu", "Sign", "Trilu"):
        return _hull(0, *known[0], *(operands[2] or () if len(operands) > 2 else ()))
    if kind == "Clip":
        low, high = (*operands[1:], None, None)[:2]
        raised = _combined(max, known[0], low) if low else known[0]
        return _combined(min, raised, high) if high else raised
    if kind in ("CumSum", "ReduceSum"):
        return _hull(0, *(end * math.prod(sizes) for end in known[0]))
    if kind == "MatMul":
        return _hull(0, *(end * sizes[-1] for end in _combined(int.__mul__, *known)))
    if kind in ("Abs", "Div", "Mod", "Neg"):
        largest = max(map(abs, known[-1] if kind == "Mod" else known[0]))
        return -largest if kind == "Neg" or min(map(min, known)) < 0 else 0, largest
    combine = {"Add": int.__add__, "Mul": int.__mul__, "Sub": int.__sub__}.get(kind)
    return combine and _combined(combine, *known)


def _combined(combine: Callable[[int, int], int], first: Bounds, second: Bounds) -> Bounds:
    return _hull(*itertools.starmap(combine, itertools.product(first, second)))


def _hull(*values: int) -> Bounds:
    return min(values), max(values)
