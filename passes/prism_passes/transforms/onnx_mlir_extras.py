"""What the operators mean that onnx-mlir adds to the standard's."""

from collections.abc import Callable, Sequence
from typing import Any

from prism_passes.dialect import operators
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import Refusal
from prism_passes.rewrite.binding import PrivateBinding
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.rule import Rule, try_rule
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.onnxruntime.normalization import standard_rms_norm
from prism_passes.transforms.propagation import Knowledge
from prism_passes.transforms.shape_inference import infer_shapes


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


def rule_for_extra(node: Node) -> Rule:
    """These are not registered: no ONNX model holds them."""
    if node.dialect_name not in _MEANINGS:
        raise Refusal("this operator is internal to onnx-mlir; take its text from --EmitONNXBasic")
    return Rule(node.operator.kind, ("",), PrivateBinding(_MEANINGS[node.dialect_name]), False, None, None)


def infer_shapes_past_extras(program: Program, *, strict: bool = False) -> None:
    """ONNX's inference knows nothing of onnx-mlir's own operators."""
    infer_shapes(program, strict=strict)
    if any(node.dialect_name in _MEANINGS for node in program.walk()):
        learn_types(program)


def learn_types(program: Program) -> None:
    knowledge = Knowledge(program)
    for node in program.walk():
        if node.dialect_name not in _MEANINGS:
            knowledge.learn(node)
            continue
        try:
            outputs = try_rule(rule_for_extra(node), Call.of_node(node), operators.NEWEST_OPSET).outputs
        except Refusal:
            continue
        for result, output in zip(node.results, outputs, strict=False):
            knowledge.refine(result, None if output is None else output.type)
