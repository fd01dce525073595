"""Weights that are initializers of a subgraph, or Constant nodes."""

import numpy as np
import onnx
import pytest

import onnx_prism
from support import assert_close, parse, run_onnxruntime

BRANCHES = """g (float[n, 2] x, bool c) => (float[n, 2] y) <float[2] bias = {0.5, -1}> {
    h = If(c) <
        then_branch = a () => (float[n, 2] p) <float[2, 2] w = {1, 2, 3, 4}> { ["one.layer"] p = MatMul(x, w) },
        else_branch = b () => (float[n, 2] q) <float[2, 2] w = {0, 1, -1, 2}> { ["two.layer"] q = MatMul(x, w) }
    >
    s = If(c) <
        then_branch = d () => (float[2] u) <float[2] u = {1, 2}> {},
        else_branch = e () => (float[2] v) <float[2] v = {2, 1}> {}
    >
    t = Mul(h, s)
    y = Add(t, bias)
}"""
CONSTANTS = """g (float[n, 2] x) => (float[n, 2] y) {
    "fc.w" = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
    "fc.half" = Constant <value = float[1] {0.5}> ()
    h = MatMul(x, "fc.w")
    y = Mul(h, "fc.half")
}"""
X = np.array([[1, 0.5], [-1, 2], [0.25, 1]], "f4")


def batch(**feeds):
    return {"x": X, "labels": np.zeros_like(X), **{name: np.array(value) for name, value in feeds.items()}}


def assert_learns(model, step, feeds):
    trainer = onnx_prism.Trainer(model, step, learning_rate=0.1)
    first, *_ = (trainer.step(feeds)["loss"] for _ in range(20))
    onnx.checker.check_model(trained := trainer.trained_model(), full_check=True)
    (y,) = run_onnxruntime(trained, {name: x for name, x in feeds.items() if name != "labels"})
    assert_close(trainer.evaluate(feeds)["loss"], (y**2).mean(), rtol=1e-5)
    assert (y**2).mean() < first / 4


@pytest.mark.parametrize("condition", [True, False])
def test_each_branch_has_its_own_gradients(condition):
    errors = onnx_prism.check_grad(parse(BRANCHES), {"x": X, "c": np.array(condition)})
    assert errors.keys() == {"x", "bias", "w_", "w__", "u_", "v_"}


@pytest.mark.parametrize("options", [{}, {"weights_as_stored": True}, {"lora": "*.layer"}], ids=str)
@pytest.mark.parametrize("condition", [True, False])
def test_branches_train(condition, options):
    model = parse(BRANCHES)
    assert_learns(model, onnx_prism.grad(model, loss="mse", optimizer="adamw", **options), batch(c=condition))


@pytest.mark.parametrize("wrt", ["fc.*", "fc.w"])
def test_constants_train_on_request(wrt):
    model = parse(CONSTANTS)
    with pytest.raises(onnx_prism.Error, match="Constants to differentiate by"):
        onnx_prism.grad(model, loss="mse")
    step = onnx_prism.grad(model, loss="mse", optimizer="adamw", wrt=wrt)
    assert [x.name for x in step.graph.output if x.name.endswith("_grad")] == ["fc.w_grad"]
    assert_learns(model, step, batch())


def test_a_rewrite_that_changes_the_gradient_in_a_branch_is_noted():
    model = parse(BRANCHES.replace("y = Add(t, bias)", "y = Abs(t)"))
    with pytest.raises(onnx_prism.Error, match="decompose has replaced Abs"):
        onnx_prism.grad(onnx_prism.decompose(model, ops=["Abs"]), loss="mse")
