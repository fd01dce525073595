"""Finding the gradient of a cross-entropy, as either form of its rule writes it:

Where(ignored, 0, (Exp(LogSoftmax(scores, axis=1)) - one_hot(index)) * scale)
"""

from dataclasses import dataclass

from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.matching.fusion import Probe
from prism_passes.rules.loss import CROSS_ENTROPY


@dataclass(frozen=True)
class SoftmaxError:
    root: Node
    scores: Value
    index: Value
    """With a class axis of size 1, unless it `is_one_hot`."""
    scale: Value
    ignored: Value | None
    is_one_hot: bool


def softmax_errors(program: Program) -> list[SoftmaxError]:
    return [found for node in program.walk() if node.is_a("Mul") and (found := _around(node))]


def _around(product: Node) -> SoftmaxError | None:
    program = product.program
    errors, scale = (Probe(program, operand) for operand in product.operands)
    probabilities, index, is_one_hot = _scattered(errors) or _less_one_hot(errors) or (None, None, False)
    if not probabilities or not index or (scores := _scores_of(probabilities.through("Exp"))) is None:
        return None
    tensor = program.tensor_type(scores)
    if tensor is None or (tensor.rank or 0) < 2 or not _is_per_position(program, scale.value, tensor.rank):
        return None
    if (result := program.tensor_type(product.results[0])) is None or result.dtype != types.widened(tensor.dtype):
        return None
    root, ignored = product, None
    where = _only_user(root, "Where")
    is_mask = where and _holds(Probe(program, where.operands[1]), [0]) and where.operands[2] == root.results[0]
    if where and is_mask and _is_per_position(program, where.operands[0], tensor.rank):
        root, ignored = where, where.operands[0]
    if (cast := _only_user(root, "Cast")) and cast.attribute("to") == types.code_of(tensor.dtype):
        root = cast
    return SoftmaxError(root, scores, index.value, scale.value, ignored, is_one_hot)


def _scattered(errors: Probe) -> tuple[Probe, Probe, bool] | None:
    probabilities, index, lessened = (errors.through("ScatterElements", position) for position in range(3))
    picked = lessened.through("Sub")
    if not picked.through("GatherElements") or not _holds(lessened.through("Sub", 1), [1]):
        return None
    is_same = all(picked.through("GatherElements", at).value == x.value for at, x in enumerate([probabilities, index]))
    is_plain = errors.attribute("axis") == picked.attribute("axis") == 1
    replaces = errors.attribute("reduction") in (None, "none")
    return (probabilities, index, False) if is_same and is_plain and replaces else None


def _less_one_hot(errors: Probe) -> tuple[Probe, Probe, bool] | None:
    probabilities, hot = errors.through("Sub"), errors.through("Sub", 1).past("Cast")
    if not hot.through("OneHot") or hot.attribute("axis") != 1 or not _holds(hot.through("OneHot", 2), [0, 1]):
        return None
    first, second = (errors.program.tensor_type(x.value) for x in (probabilities, hot))
    is_alike = first and second and (first.rank, first.size(1)) == (second.rank, second.size(1))
    return (probabilities, hot.through("OneHot"), True) if is_alike else None


def _scores_of(log_prob: Probe) -> Value | None:
    """The log-probabilities of half precision are computed again, and not rounded this time."""
    program = log_prob.program
    while (inner := log_prob.through("Cast")) and _is_float(inner):
        log_prob = inner
    node = program.producer(log_prob.value) if log_prob else None
    if node is not None and node.is_a(CROSS_ENTROPY) and log_prob.value != node.results[0]:
        return node.operands[0]
    if node is None or not node.is_a("LogSoftmax") or (tensor := program.tensor_type(node.operands[0])) is None:
        return None
    is_one_axis = node.operator.opset >= 13 or tensor.rank == 2
    return node.operands[0] if is_one_axis and tensor.rank and node.attribute("axis") % tensor.rank == 1 else None


def _is_float(probe: Probe) -> bool:
    return (tensor := probe.program.tensor_type(probe.value)) is not None and tensor.dtype in types.FLOATS


def _holds(probe: Probe, values: list[int]) -> bool:
    return probe.constant is not None and probe.constant.ndim <= 1 and probe.constant.ravel().tolist() == values


def _is_per_position(program: Program, value: Value, rank: int | None) -> bool:
    tensor = program.tensor_type(value)
    return tensor is not None and tensor.rank == rank and tensor.size(1) == 1


def _only_user(node: Node, kind: str) -> Node | None:
    users = node.program.users(node.results[0])
    return users[0] if len(users) == 1 and users[0].is_a(kind) else None
