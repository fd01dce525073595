"""The losses and their gradient, found again in what their own rules wrote."""

from prism_passes.dialect import types
from prism_passes.dialect.operators import CROSS_ENTROPY, KERNELS, LIKELIHOOD
from prism_passes.dialect.program import Value
from prism_passes.rewrite import require
from prism_passes.rewrite.fusion import Fused, as_its_rule_writes, fusion
from prism_passes.rewrite.pattern import ANY, Capture, Found, either, op

scores, log_prob, labels, weights = map(Capture, ("scores", "log_prob", "labels", "weights"))
ignore_index, index, scale, ignored = map(Capture, ("ignore_index", "index", "scale", "ignored"))

_picked = either(op.Squeeze(op.GatherElements(log_prob, ANY), ...), op.ReduceSum(op.Where(ANY, log_prob, ANY), ...))
_weight = either(op.Where(ANY, either(op.Gather(weights, ANY), op.Einsum(ANY, weights)), ANY), op.Cast(ANY))
_product = op.Mul(op.Neg(_picked), _weight)
_is_a_class = op.And(op.Greater(labels, ANY), ANY)
_losses = either(
    op.Where(op.And(_is_a_class, ANY), _product, op.Where(op.Equal(ANY, ignore_index), ANY, ANY)),
    op.Where(_is_a_class, _product, ANY),
)
_total = op.ReduceSum(_losses, ...)


@fusion(LIKELIHOOD, either(op.Div(_total, ANY).named("mean"), _total.named("sum"), _losses).or_cast(), literal=True)
def likelihood_from_either_form(found: Found) -> Fused:
    constant = found.reader.constant(found[ignore_index]) if found.get(ignore_index) else None
    attributes = {
        "reduction": next((name for name in ("mean", "sum") if name in found.values), "none"),
        "ignore_index": int(constant) if constant is not None and constant.shape == () else None,
    }
    return as_its_rule_writes(found, LIKELIHOOD, [log_prob, labels, weights], attributes, dynamic_axis=1)


_log_softmax = either(
    op.LogSoftmax(scores),
    op.Transpose(op.LogSoftmax(op.Transpose(scores))),
    op.Sub(op.Sub(scores, op.ReduceMax(ANY, ...)), op.Log(ANY)),
)
_likelihood = op.NegativeLogLikelihoodLoss(_log_softmax, labels, weights.optional()).named("loss")


@fusion(CROSS_ENTROPY, _likelihood.or_cast(), literal=True)
def cross_entropy_from_likelihood(found: Found) -> Fused:
    attributes = {name: found.node("loss").attribute(name) for name in ("reduction", "ignore_index")}
    return as_its_rule_writes(found, CROSS_ENTROPY, [scores, labels, weights], attributes)


_probabilities = op.Exp(log_prob).named("probabilities")
_less_one = op.Sub(op.GatherElements(_probabilities, index, axis=1), 1)
_errors = either(
    op.ScatterElements(_probabilities, index, _less_one, axis=1).named("scatter"),
    op.Sub(_probabilities, op.OneHot(index, ANY, [0, 1], axis=1).named("one-hot").or_cast()),
)
_scaled = op.Mul(_errors, scale).named("scaled")


@fusion(
    "cross_entropy_gradient", either(op.Where(ignored, 0, _scaled), _scaled).or_cast(), domain=KERNELS, literal=True
)
def cross_entropy_gradient(found: Found) -> Fused:
    """(softmax - one-hot) * scale, and zeros where it is ignored. `index` has a class axis unless it `is_one_hot`."""
    program, logits = found.reader.program, _scores_of(found)
    tensor, result, scaled = map(program.tensor_type, (logits, found.nodes[0].results[0], found["scaled"]))
    assert tensor and result and scaled
    require(scaled.dtype == types.widened(tensor.dtype) and result.dtype in (scaled.dtype, tensor.dtype), "it rounds")
    for each in filter(None, map(found.get, (scale, ignored))):
        shape = program.shape(each) or ()
        require(2 <= len(shape) == tensor.rank and shape[1] == 1, "its scale is not one for each position")
    if is_one_hot := "one-hot" in found.values:
        hot = program.shape(found["one-hot"]) or ()
        require(len(hot) == tensor.rank and hot[1] == tensor.size(1), "its one-hot rows have another length")
    else:
        require(found.node("scatter").attribute("reduction") in (None, "none"), "it does not replace")
    attributes = {"to": types.code_of(result.dtype), "is_one_hot": int(is_one_hot)}
    return Fused("cross_entropy_gradient", [logits, index, scale, ignored], attributes)


def _scores_of(found: Found) -> Value:
    """The log-probabilities of half precision are computed again, and not rounded this time."""
    node, casts = found.reader.source(found[log_prob])
    tensor = node.program.tensor_type(node.operands[0]) if node and node.operands else None
    require(tensor and tensor.rank and node and node.is_a(CROSS_ENTROPY, "LogSoftmax"), "it reads no log-probabilities")
    assert node and tensor and tensor.rank
    if node.is_a(CROSS_ENTROPY):
        require((casts[-1].operands[0] if casts else found[log_prob]) != node.results[0], "it reads the loss")
    else:
        is_one_axis = node.operator.opset >= 13 or tensor.rank == 2
        require(is_one_axis and node.attribute("axis") % tensor.rank == 1, "its classes are on another axis")
    return node.operands[0]
