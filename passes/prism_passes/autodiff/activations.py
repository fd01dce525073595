"""A loss that takes logits must not apply its activation again to a model that ends in one."""

import math
from dataclasses import dataclass, replace

from prism_passes.autodiff.stability import log_softmax_for
from prism_passes.dialect.annotations import replaced_operator
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.errors import ModelError

_KEEPING_AXES = ("Cast", "Concat", "Identity", "Slice", "Split")
_MOVING = (*_KEEPING_AXES, "Flatten", "Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_KEEPING_THE_RANGE = (
    *("Clip", "DequantizeLinear", "Dropout", "GlobalAveragePool", "GlobalMaxPool", "Max", "Mean", "Min"),
    *("QuantizeLinear", "ReduceMax", "ReduceMean", "Resize", "Upsample"),
)


@dataclass(frozen=True)
class Scores:
    value: Value
    axis: int | None = None
    """The axis of the model's own softmax, if that is known."""
    classes: int | None = None


def before_activation(program: Program, prediction: Value, activation: str) -> Scores:
    """The prediction as it would be with LogSoftmax for its Softmax, or without its Sigmoid."""
    return _undone(program, prediction, activation) or Scores(prediction)


def _undone(program: Program, value: Value, activation: str) -> Scores | None:
    """None if it does not come from an activation."""
    if (node := program.producer(value)) is None:
        return None
    if activation == "Sigmoid" and node.is_a("Sigmoid"):
        return Scores(node.operands[0])
    if activation == "Softmax" and node.is_a("Softmax", "LogSoftmax"):
        return Scores(log_softmax_for(node) if node.is_a("Softmax") else value, *_classes(node))
    data = node.operands if node.is_a("Concat", "Max", "Mean", "Min") else node.operands[:1]
    sources = data if node.is_a(*_MOVING, *_KEEPING_THE_RANGE) else []
    parts = [part for operand in sources if (part := _undone(program, operand, activation))]
    is_replayed = node.is_a(*_MOVING) and len(parts) == len(data)
    needs_replay = any(part.value not in data for part in parts)  # log-probabilities are logits already
    if not is_replayed:
        if needs_replay or _is_probability(node, activation):
            raise _refusal(node, "it gives probabilities, and the loss takes logits")
        return None
    moved = replace(parts[0], value=value, axis=_axis_after(node, parts[0].axis))
    if not needs_replay:
        return moved
    operands = {x: x for x in node.operands} | {x: part.value for x, part in zip(data, parts, strict=True)}
    copy = Builder(node).copy(node, operands)
    copy.source = None
    for result in copy.results:
        program.names.pop(result, None)
    return replace(moved, value=operands[value])


def _is_probability(node: Node, activation: str) -> bool:
    """Of those from which there is no way back."""
    kind = replaced_operator(node) or node.operator.kind
    if kind in ("Softmax", activation) or (activation == "Sigmoid" and kind in ("HardSigmoid", "LogSoftmax")):
        return True
    if "post_transform" in node.attributes:  # a classifier of ai.onnx.ml
        return node.attribute("post_transform") in ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
    if node.is_a("Add", "Div", "Mul", "Sum") and _is_mixture(node, activation):
        return True
    if not node.is_a("Div", "Exp") or (source := node.program.producer(node.operands[0])) is None:
        return False
    if node.is_a("Exp"):
        return source.is_a("LogSoftmax")
    total = node.program.producer(node.operands[1])
    return (
        source.is_a("Exp") and total is not None and total.is_a("ReduceSum") and total.operands[0] == node.operands[0]
    )


def _is_mixture(node: Node, activation: str) -> bool:
    """Whether it only scales and adds probabilities, as an ensemble does."""
    program = node.program
    sources = [program.producer(value) for value in node.operands if program.constant(value) is None]
    if node.is_a("Add", "Sum") or (node.is_a("Div", "Mul") and len(sources) == 1):
        return bool(sources) and all(source and _is_mixture(source, activation) for source in sources)
    return node.is_a(activation)


def _classes(softmax: Node) -> tuple[int | None, int | None]:
    """Their axis and their number. Before opset 13 it also spans every later axis."""
    if not (shape := softmax.program.shape(softmax.results[0])):
        return None, None
    axis = softmax.attribute("axis") % len(shape)
    if softmax.operator.opset < 13 and math.prod(size or 2 for size in shape[axis + 1 :]) > 1:
        raise _refusal(softmax, "it spans several axes, and the classes must be on one")
    return axis, shape[axis]


def _axis_after(node: Node, axis: int | None) -> int | None:
    if axis is None or node.is_a(*_KEEPING_AXES):
        return axis
    before, after = (node.program.shape(value) or () for value in (node.operands[0], node.results[0]))
    if node.is_a("Transpose"):
        return list(node.attribute("perm") or range(len(before))[::-1]).index(axis)
    places = [place for place, size in enumerate(after) if size == before[axis]]
    if axis == len(before) - 1 and len(after) - 1 in places:
        return len(after) - 1
    return places[0] if len(places) == 1 and before[axis] else None


def _refusal(node: Node, problem: str) -> ModelError:
    return ModelError(node.diagnostic(f"{problem}; name the logits with --of"))
