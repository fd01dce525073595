"""Losses attached to a model that has none."""

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.rules import loss, op
from support import assert_close, parse, run_named
from support.loss_formula import expected_loss

WEIGHT = np.array([1, 3, 0.5, 2])


def scores_model(shape="n, 4", element="float"):
    return parse(f"g ({element}[{shape}] x) => ({element}[{shape}] y) {{ y = Identity(x) }}")


def reduced(rows, reduction, divisor=None):
    mean = rows.sum() / (rows.size if divisor is None else divisor)
    return {"none": rows, "sum": rows.sum(), "mean": mean}[reduction]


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
    random = np.random.default_rng(0)
    x = random.normal(size=[{"n": 3, "s": 2, "4": 4}[size] for size in shape.split(", ")]).astype("f4")
    classes_second = np.moveaxis(x, axis, 1)
    t = random.integers(0, 4, classes_second.sum(1).shape)
    t.flat[0] = -100
    own, log_prob = expected_loss(classes_second, t, WEIGHT, reduction="none", ignore_index=-100)
    uniform = -(np.moveaxis(log_prob, 1, -1) * WEIGHT).mean(-1) * (t >= 0)
    expected = reduced((1 - smoothing) * own + smoothing * uniform, reduction, WEIGHT[t[t >= 0]].sum())
    options = {"axis": given, "weight": WEIGHT, "label_smoothing": smoothing, "reduction": reduction}
    assert_close(checked_loss(scores_model(shape), "cross-entropy", x, t, **options), expected, rtol=2e-6)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("kind", ["nll", "soft-cross-entropy", "mse", "l1", "bce-with-logits"])
def test_other_losses(kind, reduction):
    random = np.random.default_rng(0)
    x, t = random.normal(size=(3, 4)).astype("f4"), np.array([0, 3, 1])
    labels = t if kind == "nll" else random.dirichlet(np.ones(4), 3).astype("f4")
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


@pytest.mark.usefixtures("own_rules")
def test_a_loss_of_your_own():
    @loss("log-cosh")
    def log_cosh(prediction, labels, *, scale=1.0):
        return scale * op.Log(op.Cosh(prediction - labels)).mean(keepdims=False)

    x = np.random.default_rng(0).normal(size=(3, 4)).astype("f4")
    assert_close(checked_loss(scores_model(), "log-cosh", x, 2 * x, scale=3), 3 * np.log(np.cosh(x)).mean(), rtol=1e-6)


def ending_in(nodes, shape="1, 3", result="1, 3", opset=18):
    constants = "<int64[3] sizes = {1, 1, 3}, int64 last = {-1}, float low = {1e-7}>"
    return parse(f"g (float[{shape}] x) => (float[{result}] y) {constants} {{ {nodes} }}", opset)


@pytest.mark.parametrize("kind", ["cross-entropy", "nll", "soft-cross-entropy"])
@pytest.mark.parametrize(
    ("nodes", "shape", "result", "opset"),
    [
        ("y = Softmax(x)", (1, 3), (1, 3), 18),
        ("y = LogSoftmax(x)", (1, 3), (1, 3), 18),
        ("p = Softmax(x)  y = Identity(p)", (1, 3, 1, 1), (1, 3, 1, 1), 11),
        ("p = Softmax(x)  y = Reshape(p, sizes)", (1, 3), (1, 1, 3), 18),
        ("p = Softmax<axis = 0>(x)  y = Transpose(p)", (3, 1), (1, 3), 18),
        ("p = Softmax(x)  y = Gather<axis = 1>(p, last)", (1, 1, 3), (1, 3), 18),
    ],
)
def test_a_softmax_is_not_applied_twice(kind, nodes, shape, result, opset):
    model = ending_in(nodes, str(shape)[1:-1], str(result)[1:-1], opset)
    step, target = onnx_prism.grad(model, wrt="x", loss=kind), np.array([0, 1, 0], "f4")
    labels = target.reshape(result) if kind.startswith("soft") else np.ones([1] * (len(result) - 1), "i8")
    for logits, expected in ([0, 2, 1], 0.407606), ([0, -200, 0], 200 + np.log(2)):
        x = np.array(logits, "f4").reshape(shape)
        results = run_named(step, x=x, labels=labels)
        assert_close(results["loss"], expected, rtol=1e-5)
        assert_close(results["x_grad"].ravel(), np.exp(logits) / np.exp(logits).sum() - target, rtol=1e-5, atol=1e-7)
        assert results["y"].tolist() == run_named(model, x=x)["y"].tolist()


def test_a_sigmoid_is_not_applied_twice():
    model = ending_in("p = Sigmoid(x)  q = Sigmoid(x)  y = Concat<axis = 0>(p, q)", result="2, 3")
    x, labels = np.array([[0, 200, -200]], "f4"), np.zeros((2, 3), "f4")
    results = run_named(onnx_prism.grad(model, wrt="x", loss="bce-with-logits"), x=x, labels=labels)
    assert_close(results["loss"], (np.log(2) + 200) / 3, rtol=1e-6)
    assert_close(results["x_grad"], [[1 / 6, 1 / 3, 0]], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "nodes", "removed"),
    [
        ("cross-entropy", "p = Softmax(x)  y = Clip(p, low)", []),
        ("cross-entropy", "e = Exp(x)  s = ReduceSum(e)  y = Div(e, s)", []),
        ("cross-entropy", "p = Softmax(x)  n = Neg(x)  q = Softmax(n)  s = Add(p, q)  y = Mul(s, low)", []),
        ("cross-entropy", "y = Softmax(x)", ["Softmax"]),
        ("bce-with-logits", "y = Sigmoid(x)", ["Sigmoid"]),
        ("bce-with-logits", "y = Softmax(x)", []),
    ],
)
def test_probabilities_with_no_way_back_are_refused(kind, nodes, removed):
    model = onnx_prism.decompose(ending_in(nodes), ops=removed)
    with pytest.raises(onnx_prism.Error, match="name the logits with --of"):
        onnx_prism.attach_loss(model, kind)
    assert onnx_prism.attach_loss(model, kind, of="x").graph.output[1].name == "loss"


def test_an_unclear_class_axis_is_asked_for(prism):
    onnx.save(scores_model("1, 4, 4"), "m.onnx")
    command = ["grad", "m.onnx", "-o", "g.onnx", "--wrt", "x", "--loss", "cross-entropy"]
    assert "--loss-option axis=1, or axis=-1" in prism(*command).said
    x, labels = np.random.default_rng(0).normal(size=(1, 4, 4)).astype("f4"), np.array([[0, 1, 1, 3]])
    for axis in 1, -1:
        assert prism(*command, "--loss-option", f"axis={axis}").status == 0
        expected, _ = expected_loss(np.moveaxis(x, axis, 1), labels)
        assert_close(run_named(onnx.load("g.onnx"), x=x, labels=labels)["loss"], expected, rtol=1e-6)


def test_the_class_axis_is_that_of_the_softmax():
    model = ending_in("y = Softmax(x)", "1, 3, 3", "1, 3, 3")
    x, labels = np.array([[[0, 2, 1]] * 3], "f4"), np.ones((1, 3), "i8")
    assert_close(run_named(onnx_prism.attach_loss(model, "nll"), x=x, labels=labels)["loss"], 0.407606, rtol=1e-5)
    with pytest.raises(onnx_prism.Error, match="not over the classes on its axis 1"):
        onnx_prism.attach_loss(model, "nll", axis=1)
