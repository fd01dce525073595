"""Pack and Unpack."""

import numpy as np

from prism_passes.dialect.types import INT64, dtype_of
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.idioms.axes import padded_at_end
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.idioms.sizes import product, with_size


def _layout(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    radix, group_size = (2**bits, 1) if bits else (radix or 0, group_size or 0)
    require(radix > 1 and group_size > 0, "it needs either bits, or radix and group_size")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _split(numbers: Tensor, radix: int, count: int) -> Tensor:
    """Each number of the last axis becomes its digits, lowest first."""
    if count == 1:
        return numbers
    digits = op.Mod(numbers.unsqueeze(numbers.rank) // np.array([radix**place for place in range(count)]), radix)
    return digits.reshape(with_size(numbers, -1, numbers.shape[-1] * count))


def _joined(digits: Tensor, radix: int, count: int) -> Tensor:
    """The reverse of `_split`. Zeros complete the last number."""
    if count == 1:
        return digits
    length = (digits.shape[-1] + (count - 1)) // count
    padded = padded_at_end(digits, -1, length * count - digits.shape[-1])
    rows = padded.reshape([product(with_size(digits, -1, length)), count])
    return (rows @ np.array([[radix**place] for place in range(count)])).reshape(with_size(digits, -1, length))


@decomposition("Pack", since=29)
def bits_of_groups_as_words(
    x: Tensor, *, axis: int, bits: int | None, radix: int | None, group_size: int | None, output_type: int
) -> Tensor:
    radix, group_size, width = _layout(bits, radix, group_size)
    groups = _joined(x.cast(INT64).move(axis, -1), radix, group_size)
    return _joined(_split(groups, 2, width), 2, 8 * dtype_of(output_type).itemsize).move(-1, axis)


@decomposition("Unpack", since=29)
def bits_of_words_as_groups(
    x: Tensor, count: Tensor, *, axis: int, bits: int | None, radix: int | None, group_size: int | None
) -> Tensor:
    radix, group_size, width = _layout(bits, radix, group_size)
    groups = _joined(_split(x.cast(INT64).move(axis, -1), 2, 8 * x.dtype.itemsize), 2, width)
    return _split(groups, radix, group_size).slice(x.rank - 1, 0, count).move(-1, axis)
