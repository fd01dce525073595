"""Optimizers, and the loop that carries their state."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_prism
from support import FORMATS, assert_close, parse

LINEAR = (
    "g (float[n, 2] x) => (float[n] y) <float[2] w = {1, -2}, float[1] b = {3}> { p = MatMul(x, w)  y = Add(p, b) }"
)
BATCH = {"x": np.array([[1, 2], [0, -1], [3, 1]], "f4"), "labels": np.array([1, 0, 2], "f4")}


def by_hand(kind, steps, rate, momentum=0, weight_decay=0, nesterov=False, beta1=0.9, beta2=0.999, eps=1e-8):
    x, w, first, second = np.column_stack([BATCH["x"], np.ones(3)]), np.array([1.0, -2, 3]), 0, 0
    for step in range(1, steps + 1):
        gradient = 2 * x.T @ (x @ w - BATCH["labels"]) / 3
        if kind == "sgd":
            gradient += weight_decay * w
            first = momentum * first + gradient
            w -= rate * (gradient + momentum * first if nesterov else first)
        else:
            first, second = beta1 * first + (1 - beta1) * gradient, beta2 * second + (1 - beta2) * gradient**2
            w -= rate * (weight_decay * w + first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + eps))
    return w


def trainer_for(kind="adamw", model=None, **options):
    model = model or parse(LINEAR)
    step = onnx_prism.grad(model, loss="mse", optimizer=kind, optimizer_options=options)
    onnx.checker.check_model(step, full_check=True)
    return onnx_prism.Trainer(model, step, learning_rate=0.05)


def weights_of(trainer):
    return np.concatenate([numpy_helper.to_array(tensor) for tensor in trainer.trained_model().graph.initializer])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.8, "weight_decay": 0.1}),
        ("sgd", {"momentum": 0.8, "nesterov": True}),
        ("adamw", {"weight_decay": 0.1}),
        ("adamw", {"weight_decay": 0, "beta1": 0, "beta2": 0.9, "eps": 0.1}),
    ],
)
def test_optimizer(kind, options):
    trainer = trainer_for(kind, **options)
    losses = [trainer.step(BATCH)["loss"] for _ in range(6)]
    assert losses[-1] < losses[0]
    assert_close(weights_of(trainer), by_hand(kind, 6, 0.05, **options), rtol=3e-6, atol=1e-6)
    assert trainer.trained_model().graph.node == parse(LINEAR).graph.node


def test_a_compiled_step():
    step = onnx_prism.compile(onnx_prism.grad(parse(LINEAR), loss="mse", optimizer="adamw"))
    trainer = onnx_prism.Trainer(parse(LINEAR), step, learning_rate=0.05)
    assert [set(trainer.step(BATCH)) for _ in range(4)] == [{"y", "loss"}] * 4
    assert_close(weights_of(trainer), by_hand("adamw", 4, 0.05, weight_decay=0.01), rtol=3e-6)


def test_weights_that_are_also_inputs_are_trained():
    model = parse(LINEAR.replace("x)", "x, float[2] w, float[1] b)", 1), 9)
    for ir_version in 3, 8:
        model.ir_version = ir_version
        trainer = trainer_for("sgd", model)
        for _ in range(2):
            trainer.step(BATCH)
        assert_close(weights_of(trainer), by_hand("sgd", 2, 0.05), rtol=3e-6)


@pytest.mark.parametrize("is_training", [False, True])
def test_batch_statistics_are_carried_but_not_trained(is_training):
    outputs = "y, new_mean, new_variance" if is_training else "y"
    text = f"""g (float[n, 1] x) => (float[n, 1] y)
    <float[1] s = {{1}}, float[1] b = {{0}}, float[1] m = {{0}}, float[1] v = {{1}}> {{
        {outputs} = BatchNormalization<training_mode = {int(is_training)}>(x, s, b, m, v)
    }}"""
    trainer = trainer_for("sgd", parse(text))
    trainer.step({"x": np.array([[2], [6]], "f4"), "labels": np.ones((2, 1), "f4")})
    assert weights_of(trainer)[0] != 1
    assert_close(weights_of(trainer)[2:], [0.4, 1.3] if is_training else [0, 1], rtol=1e-6)


def test_saved_state_goes_on_where_it_stopped(tmp_path):
    first, second = trainer_for(), trainer_for()
    first.step(BATCH)
    first.learning_rate = 0.01
    first.save(tmp_path / "state.npz")
    second.restore(tmp_path / "state.npz")
    for trainer in first, second:
        trainer.step(BATCH)
    np.testing.assert_array_equal(weights_of(first), weights_of(second))
    with pytest.raises(onnx_prism.Error, match="state of another step"):
        trainer_for("sgd").restore(tmp_path / "state.npz")


def test_state_of_format_1_is_read():
    trainer = trainer_for()
    trainer.restore(FORMATS / "format1.npz")
    trainer.step(BATCH)
    assert_close(weights_of(trainer), by_hand("adamw", 3, 0.05, weight_decay=0.01), rtol=3e-6)


def test_a_bad_batch_leaves_the_state_alone():
    trainer = trainer_for()
    for feeds, message in [
        ({"x": BATCH["x"]}, "'labels' is missing"),
        (BATCH | {"label": 0}, "did you mean 'labels'"),
        (BATCH | {"x": np.ones((3, 2))}, "convert it to float32"),
        (BATCH | {"labels": np.ones(5, "f4")}, "the step failed"),
    ]:
        with pytest.raises(onnx_prism.Error, match=message):
            trainer.step(feeds)
    assert weights_of(trainer).tolist() == [1, -2, 3]


@pytest.mark.parametrize(
    ("loss", "labels", "words"),
    [
        ("cross-entropy", [0], "the step failed"),
        ("mse", np.ones((1, 2), "f4"), "the step failed"),
        ("cross-entropy", [1, 2, 1], "NaN"),
    ],
)
def test_a_bad_batch_raises_and_leaves_the_weights(loss, labels, words):
    model = parse("g (float[n, 2] x) => (float[m, 2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }")
    trainer = onnx_prism.Trainer(
        model, onnx_prism.grad(model, loss=loss, optimizer="sgd"), providers="CPUExecutionProvider"
    )
    with pytest.raises(onnx_prism.Error, match=words):
        trainer.step({"x": np.ones((3, 2), "f4"), "labels": labels})
    assert trainer.state["w"].tolist() == [1, 2]
