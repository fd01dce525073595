"""Optimizers, and the loop that carries their state."""

import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_prism
from support import BFLOAT16, FORMATS, assert_close, compiled, parse, run_named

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


HALF = "g (float16[n, 2] x) => (float16[n, 2] y) <float16[2] w = {15360, 15872}> { y = Mul(x, w) }"  # 1 and 1.5
HALF_BATCH = {"x": np.ones((1, 2), "f2"), "labels": np.full((1, 2), -9, "f2")}
ENGINES = pytest.mark.parametrize("engine", [lambda step: step, compiled], ids=["onnxruntime", "compiled"])


def half_step():
    return onnx_prism.grad(parse(HALF), loss="mse", optimizer="adamw", optimizer_options={"weight_decay": 0})


@ENGINES
def test_small_updates_add_up_in_half_precision(engine):
    trainer = onnx_prism.Trainer(parse(HALF), engine(half_step()), learning_rate=1e-4)
    for _ in range(1000):
        trainer.step(HALF_BATCH)
    assert weights_of(trainer).dtype == np.float16
    assert_close(weights_of(trainer), np.array([0.9, 1.4], "f2"), rtol=1e-3)
    trainer.state["w"] = np.array([3, -3], "f2")  # the master copy gives way
    trainer.step(HALF_BATCH)
    assert weights_of(trainer).tolist() == [3, -3]


def test_small_updates_add_up_in_bfloat16():
    model = parse(HALF.replace("float16", "bfloat16").replace("15360, 15872", "16256, 16320"))
    trainer = onnx_prism.Trainer(model, compiled(onnx_prism.grad(model, loss="l1", optimizer="sgd")))
    for _ in range(250):
        trainer.step({name: x.astype(BFLOAT16) for name, x in HALF_BATCH.items()})
    assert weights_of(trainer).tolist() == [0.875, 1.375]


@pytest.mark.parametrize("is_old_step", [False, True])
def test_half_precision_of_format_1_goes_on_training(is_old_step):
    trainer = onnx_prism.Trainer(parse(HALF), FORMATS / "format1_half_step.onnx" if is_old_step else half_step())
    trainer.restore(FORMATS / "format1_half.npz")
    trainer.step(HALF_BATCH)
    with pytest.raises(onnx_prism.Error, match="NaN or an infinity"):
        trainer.step(HALF_BATCH | {"x": np.full((1, 2), np.inf, "f2")})
    assert weights_of(trainer).tolist() == [1 - 3 / 64, 1.5 - 3 / 64]


ROOTED = """g (float[n, 1] x, float[n, 1] z) => (float y)
<float[1] s = {1}, float[1] b = {2}, float[1] m = {0}, float[1] v = {1}, float[1] w = {1}> {
    normal, new_mean, new_variance = BatchNormalization<training_mode = 1>(x, s, b, m, v)
    scaled = Mul(z, w)  root = Sqrt(scaled)  both = Add(normal, root)  y = ReduceSum<keepdims = 0>(both)
}"""


@ENGINES
@pytest.mark.parametrize(
    ("x", "z", "rate"),
    [(np.nan, 1, 0.1), (1, 0, 0.1), (1, np.inf, 0.1), (1e30, 1, 0.1), (1, 1, np.inf), (1, 1, np.nan)],
)
def test_a_step_that_is_not_finite_changes_nothing(engine, x, z, rate):
    """The faults are in turn in the loss, a gradient alone, the loss, a statistic alone, and the rate."""
    step = onnx_prism.grad(parse(ROOTED), optimizer="adamw")
    trainer, ones = onnx_prism.Trainer(parse(ROOTED), engine(step)), np.ones((2, 1), "f4")
    trainer.step({"x": ones, "z": ones})
    before, trainer.learning_rate = dict(trainer.state), rate
    batch = {"x": np.array([[0], [x]], "f4"), "z": z * ones}
    with pytest.raises(onnx_prism.Error, match="NaN or an infinity"):
        trainer.step(batch)
    results = run_named(step, **batch, **before, learning_rate=np.array(rate, "f4"))
    assert results["optimizer.skipped"]
    for name, old in before.items():
        assert trainer.state[name].tolist() == results[f"{name}.updated"].tolist() == old.tolist()


def test_a_weight_that_would_overflow_stays():
    trainer = onnx_prism.Trainer(parse(HALF), half_step(), learning_rate=1e5)
    with pytest.raises(onnx_prism.Error, match="NaN or an infinity"):
        trainer.step(HALF_BATCH)
    assert weights_of(trainer).tolist() == [1, 1.5]


def test_a_mask_of_infinities_is_no_fault():
    model = parse("g (float[n, 3] x) => (float[n, 3] y) <float[3] w = {0, 0, -inf}> { y = Add(x, w) }")
    trainer = onnx_prism.Trainer(model, onnx_prism.grad(model, loss="cross-entropy", optimizer="sgd"), learning_rate=1)
    trainer.step({"x": np.zeros((1, 3), "f4"), "labels": np.array([0])})
    assert_close(weights_of(trainer), [0.5, -0.5, -np.inf], rtol=1e-6)


@pytest.mark.parametrize("opset", [13, 18])
def test_the_trained_model_predicts_in_evaluation_mode(opset):
    node = "new_m, new_v = BatchNormalization<training_mode = 1>" if opset > 13 else "a, c, d, e = BatchNormalization"
    text = f"""g (float[n, 1] x) => (float[n, 1] y)
    <float[1] s = {{1}}, float[1] b = {{0}}, float[1] m = {{0}}, float[1] v = {{1}}, float p = {{0.5}}, bool on = {{1}}>
    {{ normal, {node}(x, s, b, m, v)  y = Dropout(normal, p, on) }}"""
    trainer, x = trainer_for("sgd", parse(text, opset)), np.arange(20, dtype="f4")[:, None]
    trainer.step({"x": x, "labels": x})
    s, b, m, v = (trainer.state[name] for name in "sbmv")
    assert_close(m, [0.95], rtol=1e-6)
    onnx.checker.check_model(trainer.trained_model(), full_check=True)
    assert_close(run_named(trainer.trained_model(), x=x)["y"], (x - m) / np.sqrt(v + 1e-5) * s + b, rtol=1e-5)
    assert trainer.trained_model(training=True).graph.node == parse(text, opset).graph.node


NOISY = """g (float[n] x) => (float[n] y)
<float[1] w = {{2}}, float zero = {{0}}, float drop = {{0.2}}, float keep = {{0.8}}, float scale = {{1.25}}> {{
    h = Mul(x, w)  noise = RandomUniformLike(h)  {}
}}"""


@pytest.mark.parametrize(
    "dropout",
    [
        "kept = GreaterOrEqual(noise, drop)  scaled = Mul(h, scale)  y = Where(kept, scaled, zero)",
        "kept = Less(noise, keep)  mask = Cast<to = 1>(kept)  scaled = Div(mask, keep)  y = Mul(h, scaled)",
        "kept = Less(noise, keep)  mask = Cast<to = 1>(kept)  scaled = Mul(mask, scale)  y = Mul(scaled, h)",
    ],
)
def test_a_dropout_that_is_spelled_out_is_switched_off(dropout):
    trained = trainer_for("sgd", parse(NOISY.format(dropout))).trained_model()
    onnx.checker.check_model(trained, full_check=True)
    assert run_named(trained, x=np.ones(50, "f4"))["y"].tolist() == [2] * 50


def test_other_noise_is_kept_only_on_request():
    model = parse(NOISY.format("kept = Less(noise, keep)  mask = Cast<to = 1>(kept)  y = Mul(h, mask)"))
    trainer = trainer_for("sgd", model)
    with pytest.raises(onnx_prism.Error, match=r"trained_model\(training=True\)"):
        trainer.trained_model()
    assert trainer.trained_model(training=True).graph.node == model.graph.node


def test_a_weight_without_an_initializer_gets_one():
    model, ones = parse("g (float[n] x, float[1] w) => (float[n] y) { y = Mul(x, w) }"), np.ones(1, "f4")
    step = onnx_prism.grad(model, wrt="w", loss="mse", optimizer="sgd")
    trainer = onnx_prism.Trainer(model, step, learning_rate=0.25, initial={"w": ones})
    trainer.step({"x": ones, "labels": 0 * ones})
    assert run_named(trainer.trained_model(), x=ones)["y"].tolist() == [0.5]


def test_dropout_that_no_gradient_passes_still_drops():
    text = """g (float[n] x) => (float[n] y) <float[1] w = {1}, float p = {0.5}, bool on = {1}> {
        kept = Dropout(x, p, on)  y = Mul(kept, w)
    }"""
    ones = np.ones(100, "f4")
    assert set(trainer_for("sgd", parse(text)).step({"x": ones, "labels": ones})["y"].tolist()) == {0, 2}


def test_without_onnxruntime_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(onnx_prism.Error, match=r"^this needs onnxruntime .* pip install onnxruntime"):
        trainer_for()
