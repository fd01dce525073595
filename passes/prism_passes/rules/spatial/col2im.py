"""Col2Im, which adds up overlapping windows."""

import functools
from typing import Any

from prism_passes.rewrite import Tensor, decomposition, full, op, require
from prism_passes.rules.idioms import elements, product
from prism_passes.rules.spatial.windows import Window, reframed, spaced, windows_of, without_margins

_MOST_SHIFTED_TAPS = 32


def _block_windows(image_shape: Tensor, block_shape: Tensor, steps: dict[str, Any]) -> list[Window]:
    return windows_of(elements(image_shape, "image_shape"), elements(block_shape, "block_shape"), **steps)


@decomposition("Col2Im", widen=True)
def scattered_blocks(columns: Tensor, image_shape: Tensor, block_shape: Tensor, **steps: Any) -> Tensor:
    """Each element is added at its place in the padded image."""
    windows = _block_windows(image_shape, block_shape, steps)
    rank = len(windows)
    sizes = [window.padded_size for window in windows]
    places = (
        (window.positions() * product(sizes[axis + 1 :])).unsqueeze([i for i in range(2 * rank) if i % rank != axis])
        for axis, window in enumerate(windows)
    )
    taps = product([window.kernel for window in windows])
    batch, rows, blocks = columns.shape
    planes = [batch, rows // taps]
    updates = columns.reshape([*planes, taps * blocks])
    index = functools.reduce(op.Add, places).reshape([taps * blocks]).expand_like(updates)
    zeros = full([*planes, product(sizes)], 0, columns.dtype)
    image = op.ScatterElements(zeros, index, updates, axis=2, reduction="add")
    return without_margins(image.reshape([*planes, *sizes]), windows)


@decomposition("Col2Im", widen=True)
def shifted_blocks(columns: Tensor, image_shape: Tensor, block_shape: Tensor, **steps: Any) -> Tensor:
    """Along each axis, the sum of every tap's elements, moved to their places by padding."""
    kernel = block_shape.known("its block_shape")
    require(max(kernel) <= _MOST_SHIFTED_TAPS, "its blocks are too large to add tap by tap")
    windows = [window.tight() for window in _block_windows(image_shape, block_shape, steps)]
    planes = [columns.shape[0], columns.shape[1] // product(kernel)]
    image = columns.reshape([product(planes), product(kernel), *(window.count for window in windows)])
    for axis, (taps, window) in enumerate(zip(kernel, windows, strict=True), 2):
        rest = image.shape[1] // taps
        kept = [(0, 0)] * (image.rank - axis - 1)
        wide = spaced(image, axis, window.stride)
        last = (taps - 1) * window.dilation
        shifted = (
            reframed(wide.slice(1, tap * rest, (tap + 1) * rest), [(shift, last - shift + 1 - window.stride), *kept])
            for tap, shift in enumerate(range(0, last + 1, window.dilation))
        )
        image = functools.reduce(op.Add, shifted)
    return without_margins(image, windows).reshape([*planes, *(window.size for window in windows)])


def _is_channel_first(x: Tensor, mode: str) -> bool:
    """Whether a block's elements are neighbours among the channels."""
    require(mode in ("DCR", "CRD") and x.rank == 4, "it needs an input of rank 4, and the mode DCR or CRD")
    return mode == "CRD"


@decomposition("DepthToSpace")
def channels_into_blocks(x: Tensor, *, blocksize: int, mode: str) -> Tensor:
    """Transposes between Reshapes, with at most five axes, which more targets take than six."""
    is_channel_first = _is_channel_first(x, mode)
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if not is_channel_first:
        x = x.reshape([batch, blocksize**2, channels, height, width]).swap(1, 2)
    blocks = x.reshape([batch * channels, blocksize, blocksize, height, width]).transpose([0, 3, 1, 4, 2])
    return blocks.reshape([batch, channels, height * blocksize, width * blocksize])


@decomposition("SpaceToDepth")
def blocks_into_channels(x: Tensor, *, blocksize: int, mode: str) -> Tensor:
    """Transposes between Reshapes, with at most five axes, which more targets take than six."""
    is_channel_first = _is_channel_first(x, mode)
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape([batch * channels, rows, blocksize, columns, blocksize]).transpose([0, 2, 4, 1, 3])
    if not is_channel_first:
        blocks = blocks.reshape([batch, channels, blocksize**2, rows, columns]).swap(1, 2)
    return blocks.reshape([batch, channels * blocksize**2, rows, columns])
