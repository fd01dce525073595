"""Checking arrays against the inputs that they are meant for."""

from collections.abc import Collection, Sequence

from prism_passes.dialect.types import Array, DType
from prism_passes.errors import ModelError, suggestion


def check_feed(file: str, name: str, array: Array, dtype: DType, shape: Sequence[int | str | None] | None) -> None:
    """Either byte order will do. Sizes that are not numbers match any."""
    if dtype not in (array.dtype, array.dtype.newbyteorder()):
        raise ModelError.about(file, f"input '{name}' is {array.dtype}; convert it to {dtype}")
    if shape is None:
        return
    pairs = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(isinstance(size, int) and size != given for size, given in pairs):
        expected = ", ".join("?" if size is None else str(size) for size in shape)
        raise ModelError.about(file, f"input '{name}' has shape {[*array.shape]}, but must be [{expected}]")


def check_names(file: str, given: Collection[str], needed: Collection[str]) -> None:
    takes = f"the model takes {', '.join(map(repr, needed)) or 'no inputs'}"
    for name in given:
        if name not in needed:
            raise ModelError.about(file, f"there is no input '{name}'{suggestion(str(name), needed) or '; ' + takes}")
    for name in needed:
        if name not in given:
            raise ModelError.about(file, f"input '{name}' is missing; {takes}")
