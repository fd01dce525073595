"""Moving square blocks of pixels into the channels, and back."""

from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rules.idioms.refusals import require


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
