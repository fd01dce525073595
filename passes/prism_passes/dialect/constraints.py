"""What the standard demands of an operator in prose only, so that `onnx.defs` cannot check it."""

from collections.abc import Callable, Iterator

from prism_passes.dialect import types
from prism_passes.dialect.node import Node

# By attribute, or by operator and attribute: the words that any opset allows.
_CHOICES = {
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "DepthToSpace.mode": "DCR CRD",
    "Gelu.approximate": "none tanh",
    "BitShift.direction": "LEFT RIGHT",
    "GridSample.mode": "linear nearest cubic bilinear bicubic",
    "GridSample.padding_mode": "zeros border reflection",
    "Pad.mode": "constant reflect edge wrap",
    "Resize.mode": "nearest linear cubic",
    "Resize.nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "Resize.keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "Resize.coordinate_transformation_mode": "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners "
    "asymmetric tf_half_pixel_for_nn tf_crop_and_resize",
    "RoiAlign.mode": "avg max",
    "RoiAlign.coordinate_transformation_mode": "half_pixel output_half_pixel",
    **{f"{kind}.direction": "forward reverse bidirectional" for kind in ("GRU", "LSTM", "RNN")},
    **{f"Scatter{kind}.reduction": "none add mul max min mean" for kind in ("Elements", "ND")},
    **{f"{kind}Loss.reduction": "none sum mean" for kind in ("NegativeLogLikelihood", "SoftmaxCrossEntropy")},
}
_WITH_AN_AXIS_OF_THE_FIRST_INPUT = {
    *("ArgMax", "ArgMin", "Concat", "Gather", "GatherElements", "Hardmax", "LayerNormalization", "LogSoftmax"),
    *("LpNormalization", "RMSNormalization", "ScatterElements", "Softmax", "Split", "TopK"),
}


def prose_problems(node: Node) -> Iterator[str]:
    kind = str(node.operator)
    for name in node.attributes:
        choices = _CHOICES.get(f"{kind}.{name}", _CHOICES.get(name, "")).split()
        if choices and (value := node.attribute(name)) not in (None, *choices) and (value or name != "auto_pad"):
            yield f"{name} is '{value}', but must be {', '.join(map(repr, choices[:-1]))} or '{choices[-1]}'"
    if kind in _WITH_AN_AXIS_OF_THE_FIRST_INPUT and "axis" in node.attributes and node.operator.opset >= 11:
        axis, shape = node.attribute("axis"), _shape(node, 0)
        if axis is not None and shape is not None and not -len(shape) <= axis < len(shape):
            yield f"axis is {axis}, but its input has rank {len(shape)}"
    if constraint := _CONSTRAINTS.get(kind):
        yield from constraint(node)


def _branches(node: Node) -> Iterator[str]:
    for name, branch in node.regions.items():
        if branch.arguments or len(branch.results) != len(node.results):
            yield f"its {name} must take nothing and yield its {len(node.results)} results"


def _loop(node: Node) -> Iterator[str]:
    carried = max(len(node.operands) - 2, 0)
    for body in node.regions.values():
        if len(body.arguments) != 2 + carried or len(body.results) <= carried:
            yield f"its body must take {2 + carried} values, and yield a condition and the {carried} that it carries"


def _loss(node: Node) -> Iterator[str]:
    scores, labels, weights = (_shape(node, index) for index in range(3))
    if scores is not None and len(scores) < 2:
        yield f"the scores have shape {_show(scores)}, but need a batch axis and a class axis"
    elif scores is not None:
        if not _may_equal(labels, expected := scores[:1] + scores[2:]):
            yield f"the labels have shape {_show(labels)}, but scores of {_show(scores)} need {_show(expected)}"
        if not _may_equal(weights, scores[1:2]):
            yield f"the weights have shape {_show(weights)}, but need one per class: {_show(scores[1:2])}"
    elif not _may_equal(weights, (None,)):
        yield f"the weights have shape {_show(weights)}, but need one per class"


def _cast(node: Node) -> Iterator[str]:
    if isinstance(to := node.attribute("to"), int) and types.spell_element(to) is None:
        yield f"attribute 'to' is {to}, which is not an element type"


def _constant(node: Node) -> Iterator[str]:
    if len(node.attributes) != 1 and node.weight is None:
        yield "needs exactly one value attribute"
    elif node.constant is not None:
        declared = node.program.tensor_type(node.results[0])
        if declared and (declared.dtype != node.constant.dtype or not _may_equal(declared.shape, node.constant.shape)):
            yield f"holds {node.constant.dtype} {_show(node.constant.shape)}, but its result is {declared}"


_Shape = tuple[int | None, ...] | None


def _shape(node: Node, index: int) -> _Shape:
    return node.program.shape(node.operands[index]) if index < len(node.operands) else None


def _may_equal(first: _Shape, second: _Shape) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(None in (a, b) or a == b for a, b in zip(first, second, strict=True))


def _show(shape: _Shape) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape or ()) + "]"


_CONSTRAINTS: dict[str, Callable[[Node], Iterator[str]]] = {
    "Cast": _cast,
    "Constant": _constant,
    "If": _branches,
    "Loop": _loop,
    "NegativeLogLikelihoodLoss": _loss,
    "SoftmaxCrossEntropyLoss": _loss,
}
