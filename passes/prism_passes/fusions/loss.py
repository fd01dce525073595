"""The losses, found again in what their own rules wrote."""

from prism_passes.dialect.types import INT64
from prism_passes.matching.fusion import Guess, Probe, fusion


@fusion("NegativeLogLikelihoodLoss", dynamic_axis=1)
def likelihood_from_either_form(result: Probe) -> Guess | None:
    loss = result.past("Cast")
    reduction = "mean" if loss.through("Div") else "sum" if loss.through("ReduceSum") else "none"
    losses = loss.past("Div").past("ReduceSum")
    product, ignored = losses.through("Where", 1), losses.through("Where", 2).through("Where")
    picked, class_weight = product.through("Mul").through("Neg"), product.through("Mul", 1).through("Where", 1)
    log_prob = picked.through("Squeeze").through("GatherElements") or picked.through("ReduceSum").through("Where", 1)
    if not log_prob:
        return None
    in_range = losses.through("Where").through("And") if ignored else losses.through("Where")
    labels = in_range.through("And").through("Greater")
    weights = class_weight.through("Gather") or class_weight.through("Einsum", 1)
    index = ignored.through("Equal", 1).constant
    ignore_index = index.item() if index is not None and index.shape == () and index.dtype == INT64 else None
    return Guess([log_prob, labels, weights], {"reduction": reduction, "ignore_index": ignore_index})


@fusion("SoftmaxCrossEntropyLoss")
def cross_entropy_from_likelihood(result: Probe) -> Guess | None:
    loss = result.past("Cast")
    log_prob, labels, weights = (loss.through("NegativeLogLikelihoodLoss", index) for index in range(3))
    scores = log_prob.through("LogSoftmax") or log_prob.through("Transpose").through("LogSoftmax").through("Transpose")
    if not scores:
        return None
    return Guess([scores, labels, weights], {name: loss.attribute(name) for name in ("reduction", "ignore_index")})
