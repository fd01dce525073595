"""What the standard demands of an operator in prose only, so that `onnx.defs` cannot check it."""

from collections.abc import Callable, Iterator

from prism_passes.dialect import types
from prism_passes.dialect.program import Node


def _loss(node: Node) -> Iterator[str]:
    reduction = node.attribute("reduction")
    if reduction not in (None, "none", "sum", "mean"):
        yield f"reduction is '{reduction}', but must be 'none', 'sum' or 'mean'"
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
    tensor = node.program.tensor_type(node.operands[index]) if index < len(node.operands) else None
    return tensor.shape if tensor else None


def _may_equal(first: _Shape, second: _Shape) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(None in (a, b) or a == b for a, b in zip(first, second, strict=True))


def _show(shape: _Shape) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape or ()) + "]"


CONSTRAINTS: dict[str, Callable[[Node], Iterator[str]]] = {
    "Cast": _cast,
    "Constant": _constant,
    "NegativeLogLikelihoodLoss": _loss,
    "SoftmaxCrossEntropyLoss": _loss,
}
