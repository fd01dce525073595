"""The losses, found again in what their own rules wrote."""

from prism_passes.dialect.types import INT64
from prism_passes.matching.fusion import Guess, Probe, fusion


@fusion("NegativeLogLikelihoodLoss", dynamic_axis=1)
def likelihood_from_either_form(result: Probe) -> Guess | None:
    loss = result.past("Cast")
    losses = loss.past("Div").past("ReduceSum")
    product = losses.through("Where", 1)
    picked = product.through("Mul").through("Neg")
    log_prob = picked.through("Squeeze").through("GatherElements") or picked.through("ReduceSum").through("Where", 1)
    if not log_prob:
        return None
    class_weight = product.through("Mul", 1).through("Where", 1)
    weights = class_weight.through("Gather") or class_weight.through("Einsum", 1)
    is_counted, is_ignored = losses.through("Where"), losses.through("Where", 2).through("Where")
    in_range = is_counted.through("And") if is_ignored else is_counted
    labels = in_range.through("And").through("Greater")
    attributes = {"reduction": _reduction(loss), "ignore_index": _ignore_index(is_ignored)}
    return Guess([log_prob, labels, weights], attributes)


def _reduction(loss: Probe) -> str:
    if loss.through("Div"):
        return "mean"
    return "sum" if loss.through("ReduceSum") else "none"


def _ignore_index(is_ignored: Probe) -> int | None:
    index = is_ignored.through("Equal", 1).constant
    return int(index) if index is not None and index.shape == () and index.dtype == INT64 else None


@fusion("SoftmaxCrossEntropyLoss")
def cross_entropy_from_likelihood(result: Probe) -> Guess | None:
    loss = result.past("Cast")
    log_prob, labels, weights = (loss.through("NegativeLogLikelihoodLoss", index) for index in range(3))
    scores = log_prob.through("LogSoftmax") or log_prob.through("Transpose").through("LogSoftmax").through("Transpose")
    if not scores:
        return None
    return Guess([scores, labels, weights], {name: loss.attribute(name) for name in ("reduction", "ignore_index")})
