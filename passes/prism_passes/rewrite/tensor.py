"""The language of rules: symbolic tensors, and `op`, which records operators in the active trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from prism_passes.dialect import types
from prism_passes.dialect.types import Array, DType, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call

Axes: TypeAlias = "int | Sequence[int] | None"
Like: TypeAlias = "Tensor | float | Array"
Size: TypeAlias = "int | Tensor"
"""The length of an axis: an int if it is static, and else an int64 scalar."""

_ALLOWZERO_SINCE = 14


@dataclass(frozen=True, eq=False)
class Step:
    """One operator that a rule has written."""

    call: Call
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]


class Recorder(Protocol):
    opset: int

    def constant(self, array: Array) -> Tensor: ...

    def emit(
        self, kind: str, arguments: Sequence[Any], keywords: Mapping[str, Any], wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]: ...

    def add(self, step: Step) -> None: ...


ACTIVE_TRACE: ContextVar[Recorder] = ContextVar("trace")


class _Operators:
    """`op.Gather(data, indices, axis=0)` records an operator with one output, written as in the newest opset."""

    def __getattr__(self, kind: str) -> Callable[..., Tensor]:
        return lambda *arguments, **keywords: outputs_of(kind, 1, *arguments, **keywords)[0]


op = _Operators()


def outputs_of(kind: str, count: int, /, *arguments: Any, **keywords: Any) -> list[Tensor]:
    """Like `op`, for an operator with several outputs."""
    return [x for x in ACTIVE_TRACE.get().emit(kind, arguments, keywords, [True] * count) if x is not None]


def constant(value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Tensor:
    return ACTIVE_TRACE.get().constant(np.array(value, dtype))


def current_opset() -> int:
    return ACTIVE_TRACE.get().opset


def vector(sizes: Sequence[Size]) -> Tensor:
    """Sizes as one int64 tensor of rank 1."""
    parts: list[Tensor | list[int]] = []
    for size in map(_plain, sizes):
        if isinstance(size, Tensor):
            parts.append(size.unsqueeze(0))
        elif parts and isinstance(parts[-1], list):
            parts[-1].append(size)
        else:
            parts.append([size])
    tensors = [part if isinstance(part, Tensor) else constant(part, types.INT64) for part in parts or [[]]]
    return concat(tensors, 0)


def arange(stop: Size) -> Tensor:
    return op.Range(0, stop, 1)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=axis)


def full(sizes: Sequence[Size], value: float, dtype: DType) -> Tensor:
    return op.ConstantOfShape(vector(sizes), value=np.array([value], dtype)).sized(sizes)


def widened(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.cast(types.widened(tensor.dtype)) for tensor in tensors]


def _plain(size: Size) -> Size:
    if isinstance(size, Tensor):
        return size if size.constant is None else int(size.constant)
    return int(size)


def _static(sizes: Sequence[Size]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in map(_plain, sizes))


def _listed(axes: int | Sequence[int]) -> list[int]:
    return [axes] if isinstance(axes, int) else list(axes)


def _binary(kind: str, *, swapped: bool = False, neutral: int | None = None) -> Callable[[Tensor, Like], Tensor]:
    def apply(this: Tensor, other: Like) -> Tensor:
        if type(other) is int and other == neutral and this.dtype.kind in "iu":
            return this
        result: Tensor = getattr(op, kind)(*((other, this) if swapped else (this, other)))
        return result

    return apply


class Tensor:
    """A value inside a rule. A rule may branch on its type, but not on what is known only at run time."""

    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to the tensor

    def __init__(self, tensor_type: TensorType, constant: Array | None = None, *, is_constant: bool = False) -> None:
        self.type = tensor_type
        self.constant = constant
        self.is_constant = is_constant or constant is not None
        """Also true of a weight, whose contents a rule cannot see."""
        self.repeats_along: tuple[int, ...] = ()
        """For a rule's input of indices: axes along which it is known not to change."""
        self.step: Step | None = None
        self.size_names: tuple[int, ...] = ()
        """Where they are known, sizes with one name are equal at run time."""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        if self.type.rank is None:
            raise Refusal("the rank of its input is unknown", "declare a shape in the graph's inputs or value_info")
        return self.type.rank

    @property
    def shape(self) -> list[Size]:
        return [_plain(self.size(axis)) for axis in range(self.rank)]

    def known(self, what: str) -> Any:
        """The contents, as Python numbers."""
        if self.constant is None:
            raise Refusal(f"{what} must be a constant")
        return self.constant.tolist()

    def size(self, axis: int) -> Tensor:
        """The length of an axis, as an int64 scalar: a constant if it is static."""
        if (static := self.type.size(axis)) is not None:
            return constant(static, types.INT64)
        return op.Gather(op.Shape(self), axis if axis >= 0 or self.type.rank is None else axis + self.rank)

    def has_size_of(self, other: Tensor, axis: int) -> bool:
        """Whether the two are sure to be equally long on an axis that counts from the end."""
        is_named = min(len(self.size_names), len(other.size_names)) >= -axis
        return is_named and self.size_names[axis] == other.size_names[axis]

    def static_size(self, axis: int, what: str) -> int:
        if (static := self.type.size(axis)) is None:
            raise Refusal(f"{what} must be static", "fix it with --input-shape")
        return static

    def sized(self, sizes: Sequence[Size]) -> Tensor:
        """Record sizes that the rule knows and inference does not."""
        inferred = self.type.shape or (None,) * len(sizes)
        merged = (told if size is None else size for size, told in zip(inferred, _static(sizes), strict=True))
        self.type = TensorType(self.dtype, tuple(merged))
        return self

    def cast(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else op.Cast(self, to=types.code_of(dtype))

    def reshape(self, sizes: Sequence[Size]) -> Tensor:
        """A size of 0 means 0. Prefer real sizes to -1, which an empty tensor leaves undefined."""
        static = _static(sizes)
        if static == self.type.shape and static.count(None) <= 1 and 0 not in static:
            return self
        plain = list(map(_plain, sizes))
        fixed = [size for size in plain if isinstance(size, int)]
        if current_opset() < _ALLOWZERO_SINCE and len(fixed) < len(plain) and min(fixed, default=1) > 0:
            if len(fixed) == len(plain) - 1:
                return op.Reshape(self, [size if isinstance(size, int) else -1 for size in plain]).sized(sizes)
            return self._reshaped_or_failing(vector(sizes)).sized(sizes)
        may_be_zero = len(fixed) < len(plain) or 0 in fixed
        return op.Reshape(self, vector(sizes), allowzero=int(may_be_zero) or None).sized(sizes)

    def _reshaped_or_failing(self, shape: Tensor) -> Tensor:
        """Without allowzero a 0 copies a size. Where that was not 0, the second Reshape gets one below -1, and fails.

        The exact route would copy the data, and hide the sizes from the compiler.
        """
        result = op.Reshape(self, shape)
        return op.Reshape(result, shape + 2 * (shape - op.Shape(result)))

    def resized(self, sizes: Sequence[Size | None]) -> Tensor:
        """Reshape, where None keeps the length of the axis, which needs neither Shape nor allowzero.

        Another size may be 0 only if the axis in its place is empty too.
        """
        told = [self.shape[axis] if size is None else size for axis, size in enumerate(sizes)]
        if None not in _static(told):
            return self.reshape(told)
        return op.Reshape(self, vector([0 if size is None else size for size in sizes])).sized(told)

    def reshape_like(self, other: Tensor) -> Tensor:
        if other.type.is_static:
            return self.reshape(other.shape)
        if current_opset() < _ALLOWZERO_SINCE:
            return self._reshaped_or_failing(op.Shape(other))._typed_like(other)
        return op.Reshape(self, op.Shape(other), allowzero=1)._typed_like(other)

    def expand(self, sizes: Sequence[Size]) -> Tensor:
        """Broadcast to exactly these sizes."""
        if self.type.is_static and _static(sizes) == self.type.shape:
            return self
        return op.Expand(self, vector(sizes)).sized(sizes)

    def expand_like(self, other: Tensor) -> Tensor:
        return self.expand(other.shape) if other.type.is_static else op.Expand(self, op.Shape(other))._typed_like(other)

    def _typed_like(self, other: Tensor) -> Tensor:
        return self if other.type.shape is None else self.sized([-1 if n is None else n for n in other.type.shape])

    def unsqueeze(self, axes: int | Sequence[int]) -> Tensor:
        return op.Unsqueeze(self, listed) if (listed := _listed(axes)) else self

    def squeeze(self, axes: int | Sequence[int]) -> Tensor:
        return op.Squeeze(self, listed) if (listed := _listed(axes)) else self

    def transpose(self, order: Sequence[int]) -> Tensor:
        perm = [axis % len(order) for axis in order]
        return self if perm == sorted(perm) else op.Transpose(self, perm=perm)

    def take(self, indices: Like, axis: int) -> Tensor:
        return op.Gather(self, indices, axis=axis)

    def swap(self, first: int, second: int) -> Tensor:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def move(self, source: int, destination: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.transpose(order)

    def slice(self, axis: int, start: Size, stop: Size | None = None, step: int = 1) -> Tensor:
        """As in Python, along one axis."""
        end = (2**63 - 1 if step > 0 else -(2**63)) if stop is None else stop
        result = op.Slice(self, vector([start]), vector([end]), [axis], None if step == 1 else [step])
        if self.type.shape is None:
            return result
        return result.sized([-1 if n is None or i == axis % self.rank else n for i, n in enumerate(self.type.shape)])

    def sum(self, axes: Axes = None, *, keepdims: bool = True) -> Tensor:
        """Over every axis if `axes` is None, and over none if it is empty."""
        return self._reduce("ReduceSum", axes, keepdims)

    def mean(self, axes: Axes = None, *, keepdims: bool = True) -> Tensor:
        return self._reduce("ReduceMean", axes, keepdims)

    def max(self, axes: Axes = None, *, keepdims: bool = True) -> Tensor:
        return self._reduce("ReduceMax", axes, keepdims)

    def _reduce(self, kind: str, axes: Axes, keepdims: bool) -> Tensor:
        listed = None if axes is None else _listed(axes)
        if listed and self.type.rank:  # onnxruntime leaves an empty tensor unreduced along a negative axis
            listed = [axis % self.rank for axis in listed]
        return self if listed == [] else getattr(op, kind)(self, axes=listed, keepdims=int(keepdims))

    def log_softmax(self, axis: int) -> Tensor:
        if current_opset() >= 13 or axis in (-1, self.rank - 1):
            return op.LogSoftmax(self, axis=axis)
        # Before opset 13, LogSoftmax also spans every later axis.
        return op.LogSoftmax(self.swap(axis, -1), axis=self.rank - 1).swap(axis, -1)

    def __neg__(self) -> Tensor:
        return op.Neg(self)

    def __invert__(self) -> Tensor:
        return op.Not(self)

    def __bool__(self) -> bool:
        raise Refusal("the rule branches on a value that is known only at run time")

    __add__, __radd__ = _binary("Add", neutral=0), _binary("Add", swapped=True, neutral=0)
    __sub__, __rsub__ = _binary("Sub", neutral=0), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul", neutral=1), _binary("Mul", swapped=True, neutral=1)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    # For sizes: Div rounds towards zero, which is the floor only from zero up.
    __floordiv__, __rfloordiv__ = _binary("Div", neutral=1), _binary("Div", swapped=True)
    __lt__, __gt__, __le__, __ge__ = map(_binary, ("Less", "Greater", "LessOrEqual", "GreaterOrEqual"))
    __and__, __or__, __matmul__ = _binary("And"), _binary("Or"), _binary("MatMul")
