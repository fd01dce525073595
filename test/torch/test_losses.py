"""Every option of the losses survives, at every opset."""

import pytest
import torch
import torch.nn.functional as F

from training_step import Formula, check_training, parameter

CLASSES = 4


def classifier(loss, weighted):
    weight = torch.linspace(0.5, 2, CLASSES) if weighted else None
    return Formula(
        lambda self, x, t: loss((x @ self.w).movedim(-1, min(1, x.dim() - 1)), t, self.weight),
        w=parameter(3, CLASSES),
        weight=weight,
    )


def batch(*shape, ignored=None, soft=False):
    labels = torch.rand(shape[0], CLASSES, *shape[1:]).softmax(1) if soft else torch.randint(CLASSES, shape)
    if ignored is not None:
        labels.view(-1)[:2] = torch.tensor([ignored, 2])
    return {"x": torch.randn(*shape, 3), "t": labels}


def nll_loss(scores, *rest, **options):
    return F.nll_loss(scores.log_softmax(1), *rest, **options)


@pytest.mark.parametrize("opset", [10, 11, 12, 18, 23])
@pytest.mark.parametrize("function", [F.cross_entropy, nll_loss])
@pytest.mark.parametrize(
    ("reduction", "weighted", "ignored", "sizes"),
    [("mean", True, 0, ()), ("sum", False, -100, (2, 3)), ("none", True, 255, (2,))],
)
def test_options_at_every_opset(opset, function, reduction, weighted, ignored, sizes):
    module = classifier(lambda *given: function(*given, reduction=reduction, ignore_index=ignored), weighted)
    model = check_training(module, batch(5, *sizes, ignored=ignored), batch(3, *sizes, ignored=ignored), opset=opset)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
    assert any(node.op_type.endswith("Loss") for node in model.graph.node) == (opset >= 12)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("weighted", "sizes", "opset"), [(False, (), 18), (True, (2,), 18), (True, (), 10)])
@pytest.mark.parametrize(("smoothing", "soft"), [(0.2, False), (0.0, True), (0.2, True)])
def test_smoothing_and_soft_labels(reduction, weighted, sizes, opset, smoothing, soft):
    module = classifier(
        lambda *given: F.cross_entropy(*given, reduction=reduction, label_smoothing=smoothing), weighted
    )
    labels = {"soft": True} if soft else {"ignored": -100}
    check_training(module, batch(5, *sizes, **labels), batch(3, *sizes, **labels), opset=opset)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("label", [torch.tensor(2), torch.tensor([0.1, 0.2, 0.3, 0.4])], ids=["hard", "soft"])
def test_without_a_batch(label, smoothing):
    module = classifier(lambda *given: F.cross_entropy(*given, label_smoothing=smoothing), weighted=True)
    check_training(module, {"x": torch.randn(3), "t": label})


def test_a_likelihood_loss_without_a_batch():
    check_training(classifier(lambda *given: F.nll_loss(*given, reduction="none"), weighted=True), batch())


@pytest.mark.parametrize("function", [F.cross_entropy, nll_loss])
def test_a_focal_loss_over_a_dynamic_batch(function):
    def focal(*given):
        losses = function(*given, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).sum() / losses.shape[0]

    check_training(classifier(focal, weighted=True), batch(5, ignored=-100), batch(3))
