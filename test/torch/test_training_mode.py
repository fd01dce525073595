"""Stopped gradients, batch statistics and dropout keep their meaning, or are refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_prism
from onnx_prism.torch import export
from training_step import Formula, assert_close, check_training, parameter, run


def without_gradient(y):
    with torch.no_grad():
        norm = y.exp().sum()
    return y / norm


def with_gradient_again(y):
    with torch.no_grad():
        first = y.sin()
        with torch.enable_grad():
            second = y.cos()
    return first * second


def of_a_product(function):
    return Formula(lambda self, x: function(x * self.w), w=parameter(3))


STOPS = {
    "detach": lambda y: y * y.detach(),
    "straight through": lambda y: y + (y.floor() - y).detach(),
    "inside a normalisation": lambda y: y / ((y * y).mean(-1, keepdim=True).detach() + 0.1).sqrt(),
    "data": lambda y: y * y.data,
    "written after detach": lambda y: y * (y + 1).detach().mul_(2),
    "no_grad": without_gradient,
    "enable_grad": with_gradient_again,
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", STOPS)
def test_stops(name, opset):
    check_training(of_a_product(STOPS[name]), {"x": torch.randn(2, 3)}, {"x": torch.randn(4, 3)}, opset=opset)


def test_a_detached_parameter_and_a_teacher():
    def distance(self, x):
        return (self.student(x) - torch.no_grad()(self.teacher)(x)) * self.student.bias.detach()

    check_training(Formula(distance, student=nn.Linear(3, 2), teacher=nn.Linear(3, 2)), {"x": torch.randn(2, 3)})


def test_the_callers_no_grad_is_not_the_modules():
    module, x = of_a_product(without_gradient), torch.randn(3)
    with torch.no_grad():
        inside = export(module, x)
    assert inside == export(module, x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, y: y.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, y: 2 * y)
    backward = staticmethod(lambda _, gradient: 2 * gradient)


def hooked(y):
    if y.requires_grad:
        y.register_hook(lambda gradient: 3 * gradient)
    return y + 1


def clamped_behind_autograds_back(y):
    with torch.no_grad():
        y.clamp_(-0.01, 0.01)
    return y + 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [(Reversed.apply, "the backward of Reversed"), (hooked, "a hook"), (clamped_behind_autograds_back, "no_grad")],
)
def test_a_gradient_that_onnx_cannot_hold_is_refused(function, cause):
    with pytest.raises(onnx_prism.Error, match=f"Formula: error: the gradient of 'w' would change.*{cause}"):
        export(of_a_product(function), torch.randn(2, 3))


def test_a_hand_written_backward_that_is_the_derivative_gets_a_warning():
    with pytest.warns(UserWarning, match="the backward of Doubled"):
        check_training(of_a_product(Doubled.apply), {"x": torch.randn(2, 3)})


@pytest.mark.parametrize(
    ("layer", "opset"),
    [
        (nn.BatchNorm2d(3, momentum=0.3), 18),
        (nn.BatchNorm2d(3, affine=False), 11),
        (nn.BatchNorm2d(3, track_running_stats=False), 18),
        (nn.InstanceNorm2d(3, affine=True), 18),
        (nn.InstanceNorm2d(3, track_running_stats=True).eval(), 18),
    ],
    ids=str,
)
def test_batch_statistics(layer, opset):
    module = nn.Sequential(nn.Conv2d(2, 3, 1), layer)
    check_training(module, {"input": torch.randn(3, 2, 2, 4) + 1}, {"input": torch.randn(2, 2, 2, 4)}, opset=opset)
    assert getattr(layer, "num_batches_tracked", None) in (None, 0)


def test_instance_statistics_that_would_stand_still_are_refused():
    with pytest.raises(onnx_prism.Error, match="InstanceNorm would stop updating"):
        export(nn.InstanceNorm1d(3, track_running_stats=True), torch.randn(2, 3, 4))


def test_a_running_average_becomes_an_output():
    def centered(self, x):
        y = x * self.w
        with torch.no_grad():
            self.average.mul_(0.9).add_(0.1 * y.mean(0))
        self.last = y.detach().sum(0)
        return y - self.average

    module = Formula(centered, w=parameter(3), average=torch.rand(3), last=torch.zeros(3), fixed=torch.zeros(3))
    model = check_training(module, {"x": torch.randn(2, 3)})
    assert [output.name for output in model.graph.output] == ["output", "average.updated", "last.updated"]


def attention(y):
    """With one key, the result is the value, unless dropout takes its weight."""
    rows = y.reshape(1, -1, 1, 1)
    return F.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.25).reshape(y.shape)


@pytest.mark.parametrize("dropout", [nn.Dropout(0.25), attention, lambda y: F.dropout1d(y[..., None], 0.25)[..., 0]])
@pytest.mark.parametrize("opset", [10, 18])
def test_dropout_drops_and_its_gradient_has_the_same_mask(dropout, opset):
    module, x = Formula(lambda self, x: dropout(x * self.w).relu(), w=nn.Parameter(torch.ones(4000))), torch.ones(4000)
    model = export(module, x, opset=opset)
    step = onnx_prism.grad(model)
    found = run(step, {info.name: x for info in step.graph.input})
    np.testing.assert_allclose(found["w_grad"], found["output"], rtol=1e-6)
    for result in (found["output"], run(model, {"x": x})["output"]):
        np.testing.assert_allclose(np.unique(result), [0, 4 / 3], rtol=1e-6)
        assert abs(np.mean(result == 0) - 0.25) < 0.05


def test_two_dropouts_of_one_value_are_independent():
    x = torch.ones(4000)
    step = onnx_prism.grad(export(Formula(lambda self, x: F.dropout(x) * F.dropout(x) * self.w, w=nn.Parameter(x)), x))
    assert abs(np.mean(run(step, {info.name: x for info in step.graph.input})["w_grad"] == 4) - 0.25) < 0.05


def test_dropout_in_eval_mode_does_nothing():
    check_training(nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)).eval(), {"input": torch.randn(2, 3)}, opset=10)


def test_dropout_between_recurrent_layers():
    module, x = Formula(lambda self, x: self.layer(x)[0], layer=nn.LSTM(3, 8, 2, dropout=0.5)), torch.randn(4, 2, 3)
    model = export(module, x)
    assert not np.allclose(run(model, {"x": x})["output"], module.eval()(x).detach(), atol=1e-4)


def test_a_trainer_carries_the_running_statistics():
    net = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
    module = Formula(lambda self, x, t: F.cross_entropy(self.net(x), t), net=net)
    batches = [{"x": torch.randn(6, 3), "t": torch.randint(4, (6,))} for _ in range(3)]
    model = export(module, kwargs=batches[0])
    trainer = onnx_prism.Trainer(model, onnx_prism.grad(model, optimizer="sgd"), learning_rate=0.1)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for batch in batches:
        trainer.step(batch)
        optimizer.zero_grad()
        module(**batch).backward()
        optimizer.step()
    for name, tensor in module.state_dict().items():
        assert_close(trainer.state[name], tensor, name)
