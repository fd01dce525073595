"""Undoing a broadcast."""

from prism_passes.rewrite.tensor import Size, Tensor, op


def unbroadcast(gradient: Tensor, x: Tensor, y: Tensor, *, trailing: int = 0) -> Tensor:
    """Sum a gradient that is shaped like `y` over the axes along which `x` was broadcast, other than the last few."""
    if x.rank == 0:
        return gradient.sum(keepdims=False) if gradient.rank else gradient
    extra = gradient.rank - x.rank
    axes = range(-x.rank, -trailing)
    ones = [axis for axis in axes if x.type.size(axis) == 1 and gradient.type.size(axis) != 1]
    unsure = [axis for axis in axes if x.type.size(axis) is None and not x.has_size_of(y, axis)]
    if ones:
        total = gradient.sum([*range(extra), *ones]).squeeze(range(extra))
    else:
        total = gradient.sum(range(extra), keepdims=False)
    if not unsure:
        return total
    # Whether such an axis was broadcast shows only at run time. Split it into copies times size, one of which is 1,
    # and the axes to sum are constant.
    split: list[Size] = []
    copies = []
    for axis, size in enumerate(total.shape, start=-x.rank):
        if axis in unsure:
            copies.append(len(split))
            split += [op.Where(op.Equal(x.size(axis), 1), size, 1), x.size(axis)]
        else:
            split.append(size)
    return total.reshape(split).sum(copies, keepdims=False)
