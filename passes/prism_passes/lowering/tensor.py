"""A tensor during lowering."""

from collections.abc import Callable, Sequence
from functools import cached_property

from prism_passes.codegen.elements import Element, is_small
from prism_passes.dialect import types
from prism_passes.dialect.types import Array, DType, TensorType
from prism_passes.errors import Misfit, Refusal
from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim


def spell_tensor(element: Element, shape: Sequence[Dim]) -> str:
    return "tensor<" + "".join(f"{size}x" if dims.is_static(size) else "?x" for size in shape) + f"{element.spelling}>"


class Tensor:
    def __init__(
        self, dtype: DType, shape: Sequence[Dim], name: str | Callable[[], str], known: Array | None = None
    ) -> None:
        """`name` is the SSA value, or a function that emits it on first use: constants are often never needed as one.

        `known` holds the elements where the host has them: numbers, or expressions in an array of objects.
        """
        self.dtype = dtype
        self.shape = tuple(map(dims.plain, shape))
        self.known = known
        self.unexpanded: Tensor | None = None
        """For the result of an Expand: its input, which broadcasts to it."""
        self.untransposed: Tensor | None = None
        """For the result of swapping the last two axes: what they were swapped in."""
        self.unreshaped: Tensor | None = None
        """For the result of a reshape: the tensor with the same memory, which is all that a kernel needs."""
        self.with_channels_last: Tensor | None = None
        """For an image that was computed with axis 1 at the end: that tensor. Often nothing needs this one."""
        self.added_and_clipped: Callable[[Tensor | None, float | None, float | None], Tensor] | None = None
        """For the result of a kernel that can also add a tensor of this shape, and clip: calls it again to do so."""
        self.movable_contents: Callable[[], Array] | None = None
        """For a weight that only a matrix product reads, and so may be stored in another order."""
        self._name = name

    @cached_property
    def name(self) -> str:
        return self._name if isinstance(self._name, str) else self._name()

    def emitted(self) -> "Tensor":
        """Now, rather than on first use."""
        _ = self.name
        return self

    @property
    def element(self) -> Element:
        return Element.of(self.dtype)

    @property
    def type(self) -> str:
        return spell_tensor(self.element, self.shape)

    @property
    def static_type(self) -> TensorType:
        return TensorType(self.dtype, tuple(size if dims.is_static(size) else None for size in self.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Dim:
        return dims.product(self.shape)

    @property
    def constant(self) -> Array | None:
        return None if self.known is None or self.known.dtype == object else self.known


def require_machine_type(dtype: DType) -> None:
    if dtype not in types.FLOATS and dtype.kind not in "biu" and not is_small(dtype):
        raise Refusal(f"tensors of {types.spell_element(types.code_of(dtype))} are not compiled")


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Misfit(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    checked = [checked_axis(axis, rank) for axis in axes]
    if len(set(checked)) != len(checked):
        raise Misfit(f"the axes {list(axes)} repeat")
    return checked
