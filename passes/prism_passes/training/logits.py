"""Finding a loss whose scores come from a matrix product, and everything else that reads them or their gradient.

These "wide" values are all one matrix of rows by classes, with its rows arranged in various shapes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.errors import Refusal
from prism_passes.training.softmax_error import SoftmaxError


@dataclass
class Logits:
    loss: Node
    product: Node
    """A MatMul or Gemm of the hidden rows and a matrix."""
    bias: Value | None
    classes: int
    error: SoftmaxError | None = None
    views: dict[Value, Value] = field(default_factory=dict)
    """For each wide value but the product's result, one that it is shaped from."""
    shapes: list[Node] = field(default_factory=list)
    """The Shape nodes that read wide values."""
    by_row: list[Node] = field(default_factory=list)
    """Products of the gradient with a matrix."""
    summed: list[Node] = field(default_factory=list)
    """Products and sums over all rows of the gradient."""


def logits_of(loss: Node, errors: list[SoftmaxError]) -> Logits:
    """Refuses if the scores are needed whole."""
    program, scores = loss.program, loss.operands[0]
    shape = program.shape(scores) or ()
    if len(shape) != 2 or (classes := shape[1]) is None or loss.attribute("reduction") == "none":
        raise Refusal("it is not a mean or sum over a matrix with a static number of classes")
    chain, bias = [], None
    while (node := program.producer(scores)) and not node.is_a("Gemm", "MatMul"):
        chain.append(node)
        is_bias = [node.program.shape(operand) == (classes,) for operand in node.operands]
        if node.is_a("Add") and bias is None and is_bias.count(True) == 1:
            bias, scores = node.operands if is_bias[0] else node.operands[::-1]
        elif _is_view(node, classes):
            scores = node.operands[0]
        else:
            break
    if node is None or not _is_linear(node, classes) or (bias is not None and len(node.inputs) > 2):
        raise Refusal("its scores do not come from a product with a matrix")
    found = Logits(loss, node, node.inputs[2] if len(node.inputs) > 2 else bias, classes)
    for link, source in zip(chain, [*chain[1:], node], strict=False):
        found.views[link.results[0]] = source.results[0]
    for user in (user for link in (*chain, node) for user in program.users(link.results[0])):
        if user.is_a("Shape"):
            found.shapes.append(user)
        elif user is not loss and user not in chain:
            raise Refusal(f"its scores are {_use_by(user)}")
    found.error = next((error for error in errors if error.scores == loss.operands[0] and not error.is_one_hot), None)
    if any(user.is_structural for x in loss.outputs[1:] for user in _downstream(loss, x, found.error)):
        raise Refusal("its log-probabilities are needed")
    if found.error:
        found.views[found.error.root.results[0]] = loss.operands[0]
        _sort_readers(found, found.error.root)
    return found


def _sort_readers(found: Logits, node: Node) -> None:
    (wide,) = node.results
    for user in dict.fromkeys(node.program.users(wide)):
        positions = [index for index, operand in enumerate(user.operands) if operand == wide]
        is_plain_product = user.is_a("Gemm", "MatMul") and len(user.inputs) == 2 and len(positions) == 1
        if user.is_a("Shape"):
            found.shapes.append(user)
        elif _is_view(user, found.classes):
            found.views[user.results[0]] = wide
            _sort_readers(found, user)
        elif is_plain_product and positions == [0] and _is_linear(user, None):
            found.by_row.append(user)
        elif (is_plain_product and _sums_over_rows(user)) or _is_sum_of_rows(user):
            found.summed.append(user)
        else:
            raise Refusal(f"the gradient of its scores is {_use_by(user)}")


def _use_by(user: Node) -> str:
    return "an output" if user.is_structural else f"also read by {user}"


def _downstream(loss: Node, value: Value | None, error: SoftmaxError | None) -> Iterator[Node]:
    """Up to the gradient."""
    pending, seen = [] if value is None else [value], set[Node]()
    while pending:
        for user in set(loss.program.users(pending.pop())) - seen:
            seen.add(user)
            yield user
            pending += [] if error and user is error.root else user.results


def _is_view(node: Node, classes: int) -> bool:
    """A cast between half and single precision counts: the blocks are computed in single precision."""
    if not node.is_a("Cast", "Reshape"):
        return False
    ends = [node.program.tensor_type(value) for value in (node.operands[0], node.results[0])]
    if not all(tensor and tensor.dtype in types.FLOATS and tensor.size(-1) == classes for tensor in ends):
        return False
    return len({types.widened(tensor.dtype) for tensor in ends if tensor}) == 1


def _is_linear(node: Node, columns: int | None) -> bool:
    if not node.is_a("Gemm", "MatMul") or len(node.program.shape(node.operands[1]) or ()) != 2:
        return False
    result = node.program.shape(node.results[0])
    if result is None or columns not in (None, result[-1]):
        return False
    if len(node.inputs) > 2 and (node.program.shape(node.operands[2]) != result[-1:] or node.attribute("beta") != 1):
        return False
    return node.is_a("MatMul") or (node.attribute("alpha"), node.attribute("transA")) == (1, 0)


def _sums_over_rows(node: Node) -> bool:
    is_of_matrices = all(len(node.program.shape(operand) or ()) == 2 for operand in node.operands[:2])
    return is_of_matrices and [node.attribute(name) for name in ("alpha", "transA", "transB")] == [1, 1, 0]


def _is_sum_of_rows(node: Node) -> bool:
    if not node.is_a("ReduceSum") or node.attribute("keepdims") or not (shape := node.program.shape(node.operands[0])):
        return False
    axes = node.attribute("axes") if len(node.inputs) == 1 else node.program.constant(node.operands[1])
    all_but_last = list(range(len(shape) - 1))
    return axes is not None and len(shape) > 1 and sorted(axis % len(shape) for axis in axes) == all_but_last
