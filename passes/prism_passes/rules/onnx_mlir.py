"""What the operators mean that onnx-mlir adds to the standard's."""

from collections.abc import Callable, Sequence
from typing import Any

from prism_passes.dialect.program import Node
from prism_passes.rewrite import Tensor, op
from prism_passes.rewrite.binding import PrivateBinding
from prism_passes.rewrite.rule import Rule
from prism_passes.rules.onnxruntime.normalization import standard_rms_norm


def _dim(x: Tensor, *, axis: int = 0) -> Tensor:
    return op.Gather(op.Shape(x), [axis])


def _concat_shape_transpose(
    *parts: Tensor, axis: int, start: int = 0, end: int | None = None, perm: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    whole = op.Concat(*parts, axis=axis)
    return op.Shape(whole, start=start, end=end), op.Transpose(whole, perm=perm)


def _rms_layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor | None]:
    y, inverse = standard_rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type, wanted=wanted)
    return y if bias is None else y + bias, inverse


_MEANINGS: dict[str, Callable[..., Any]] = {
    "onnx.ConcatShapeTranspose": _concat_shape_transpose,
    "onnx.Dim": _dim,
    "onnx.RMSLayerNormalization": _rms_layer_norm,
}


def rules_for_extra(node: Node) -> list[Rule]:
    """These are not registered: no ONNX model holds them."""
    meaning = _MEANINGS.get(node.dialect_name)
    return [Rule(node.operator.kind, ("",), PrivateBinding(meaning), False, None, None)] if meaning else []
