"""Attached losses, optimizers, and the loop that carries their state."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_prism
from onnx_prism.rules import loss, op
from support import ROOT, assert_close, parse, run_named
from support.loss_formula import expected_loss

RANDOM = np.random.default_rng(0)
WEIGHT = np.array([1, 3, 0.5, 2])


def scores_model(shape="n, 4", element="float"):
    return parse(f"g ({element}[{shape}] x) => ({element}[{shape}] y) {{ y = Identity(x) }}")


def reduced(rows, reduction, divisor=None):
    return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / (rows.size if divisor is None else divisor)}[
        reduction
    ]


def checked_loss(model, kind, x, labels, **options):
    """The loss, once its gradient has passed the checker."""
    with_loss = onnx_prism.attach_loss(model, kind, **options)
    onnx.checker.check_model(with_loss, full_check=True)
    onnx_prism.check_grad(with_loss, {"x": x, "labels": labels}, of="loss", wrt="x")
    return run_named(with_loss, x=x, labels=labels)["loss"]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize(
    ("shape", "axis", "given"), [("n, 4", 1, None), ("n, s, 4", 2, None), ("n, 4, s", 1, 1), ("4, n", 0, -2)]
)
def test_cross_entropy(shape, axis, given, smoothing, reduction):
    x = RANDOM.normal(size=[{"n": 3, "s": 2, "4": 4}[size] for size in shape.split(", ")]).astype("f4")
    second = np.moveaxis(x, axis, 1)
    t = RANDOM.integers(0, 4, second.sum(1).shape)
    t.flat[0] = -100
    own, log_prob = expected_loss(second, t, WEIGHT, reduction="none", ignore_index=-100)
    uniform = -(np.moveaxis(log_prob, 1, -1) * WEIGHT).mean(-1) * (t >= 0)
    expected = reduced((1 - smoothing) * own + smoothing * uniform, reduction, WEIGHT[t[t >= 0]].sum())
    options = {"axis": given, "weight": WEIGHT, "label_smoothing": smoothing, "reduction": reduction}
    assert_close(checked_loss(scores_model(shape), "cross-entropy", x, t, **options), expected, rtol=2e-6)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("kind", ["nll", "soft-cross-entropy", "mse", "l1", "bce-with-logits"])
def test_other_losses(kind, reduction):
    x, t = RANDOM.normal(size=(3, 4)).astype("f4"), np.array([0, 3, 1])
    labels = t if kind == "nll" else RANDOM.dirichlet(np.ones(4), 3).astype("f4")
    probability = 1 / (1 + np.exp(-x.astype("f8")))
    rows = {
        "nll": lambda: -x[np.arange(3), t],
        "soft-cross-entropy": lambda: -(expected_loss(x, t)[1] * labels).sum(1),
        "mse": lambda: (x - labels) ** 2,
        "l1": lambda: np.abs(x - labels),
        "bce-with-logits": lambda: -labels * np.log(probability) - (1 - labels) * np.log(1 - probability),
    }[kind]()
    assert_close(
        checked_loss(scores_model(), kind, x, labels, reduction=reduction), reduced(rows, reduction), rtol=3e-6
    )


def test_binary_cross_entropy_is_stable():
    model = onnx_prism.grad(scores_model("n"), wrt="x", loss="bce-with-logits", loss_options={"reduction": "none"})
    x, labels = np.array([200, -200, 30, 0], "f4"), np.array([0, 1, 1, 1], "f4")
    results = run_named(model, x=x, labels=labels, loss_grad=np.ones(4, "f4"))
    assert_close(results["loss"], [200, 200, np.exp(-30), np.log(2)], rtol=1e-6)
    assert_close(results["x_grad"], [1, -1, 0, -0.5], rtol=1e-6, atol=1e-12)


def test_smoothing_keeps_an_ignored_row_out():
    model = onnx_prism.grad(scores_model(), wrt="x", loss="cross-entropy", loss_options={"label_smoothing": 0.1})
    results = run_named(model, x=np.array([[0] * 4, [np.nan] * 4], "f4"), labels=np.array([1, -100]))
    assert_close(results["loss"], np.log(4), rtol=1e-6)
    assert results["x_grad"][1].tolist() == [0] * 4


def test_half_precision_sums_in_float32():
    x = np.ones((100_000, 4), "f2")
    assert run_named(onnx_prism.attach_loss(scores_model(element="float16"), "mse"), x=x, labels=3 * x)["loss"] == 4


def test_a_loss_of_your_own():
    @loss("log-cosh")
    def log_cosh(prediction, labels, *, scale=1.0):
        return scale * op.Log(op.Cosh(prediction - labels)).mean(keepdims=False)

    x = RANDOM.normal(size=(3, 4)).astype("f4")
    assert_close(checked_loss(scores_model(), "log-cosh", x, 2 * x, scale=3), 3 * np.log(np.cosh(x)).mean(), rtol=1e-6)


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
    for model.ir_version in 3, 8:
        trainer = trainer_for("sgd", model)
        trainer.step(BATCH), trainer.step(BATCH)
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
    first.step(BATCH), second.step(BATCH)
    np.testing.assert_array_equal(weights_of(first), weights_of(second))
    with pytest.raises(onnx_prism.Error, match="state of another step"):
        trainer_for("sgd").restore(tmp_path / "state.npz")


def test_state_of_format_1_is_read():
    trainer = trainer_for()
    trainer.restore(ROOT / "test" / "training" / "format1.npz")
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
