"""Checking the sizes that an operator without a lowering is asked for. Its route would take a bad one for 0."""

from collections.abc import Sequence

from prism_passes.dialect.node import Node
from prism_passes.lowering import dims
from prism_passes.lowering.folds import forbid
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor

_SIZES = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), 0),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT"), 1),
    "MaxUnpool": 2,
    "Resize": 3,
    "STFT": 3,
}
"""Which input holds them."""


def check_requested_sizes(f: Function, node: Node, inputs: Sequence[Tensor | None]) -> None:
    given = dict(enumerate(inputs))
    if node.is_a(*_SIZES) and (sizes := given.get(_SIZES[node.operator.kind])) and dims.is_static(sizes.count):
        f.host.require_room([f.host.as_size(size) for size in f.integers(sizes, "its sizes")])
    scales = given.get(1 if node.operator.opset < 11 else 2) if node.is_a("Resize", "Upsample") else None
    if scales and (scales.constant is None or not ((scales.constant > 0) & (scales.constant < 2**31)).all()):
        forbid(f, scales, lambda scale: ~((scale > 0) & (scale < 2**31)), "a scale is not between 0 and 2^31")
