"""Losses inside subgraphs and model-local functions."""

import numpy as np
import onnx
import pytest

import onnx_prism
from support import (
    FORMS,
    assert_close,
    lowered_text,
    parse,
    run_onnxruntime,
    run_route,
)
from support.loss_formula import expected_loss
from support.text import through_text

X = np.random.default_rng(0).normal(size=(4, 5)).astype("f4")
T = np.array([0, 1, 4, 1])
W = np.linspace(1, 2, 5, dtype="f4")

FUNCTIONS = """
g (float[N,5] x, int64[N] t, float[5] w) => (float a, float b, double[N] c, float d) {
    a = local.Loss<how="mean", skip=1>(x, t, w)
    b = local.Loss(x, t)
    wide = Cast<to=11>(x)
    c = local.Loss<how="none">(wide, t)
    d = local.Outer<skip=4>(x, t)
}
<domain: "local", opset_import: ["": 18]>
Loss <skip, how: string = "sum"> (scores, labels, weights) => (loss) {
    loss = SoftmaxCrossEntropyLoss<reduction: string = @how, ignore_index: int = @skip>(scores, labels, weights)
}
<domain: "local", opset_import: ["": 18, "local": 1]>
Outer <skip> (scores, labels) => (loss) {
    twice = local.Twice(scores)
    loss = local.Loss<skip: int = @skip>(twice, labels)
}
<domain: "local", opset_import: ["": 18]>
Twice (x) => (y) { y = Add(x, x) }
"""
FUNCTION_RESULTS = [
    expected_loss(X, T, W, ignore_index=1)[0],
    expected_loss(X, T, reduction="sum")[0],
    expected_loss(X, T, reduction="none")[0],
    expected_loss(2 * X, T, reduction="sum", ignore_index=4)[0],
]


@pytest.mark.parametrize("route", [*FORMS, "compiled"])
def test_each_call_of_a_function_keeps_its_own_types_and_attributes(route):
    outputs = run_route(route, parse(FUNCTIONS), {"x": X, "t": T, "w": W})
    for actual, expected in zip(outputs, FUNCTION_RESULTS, strict=True):
        assert_close(actual, expected, rtol=1e-6)


def test_functions_stay_functions():
    model = parse(FUNCTIONS)
    decomposed = onnx_prism.decompose(model)
    onnx.checker.check_model(decomposed)
    names = {function.name for function in decomposed.functions}
    assert names == {"Loss", "Loss_2", "Loss_3", "Loss_4", "Outer", "Twice"}
    assert model.functions[2] in decomposed.functions
    assert lowered_text(decomposed).count("flow.dispatch @kernels::@cross_entropy") == 4


def test_functions_survive_text():
    outputs = run_route("gather", through_text(parse(FUNCTIONS)), {"x": X, "t": T, "w": W})
    for actual, expected in zip(outputs, FUNCTION_RESULTS, strict=True):
        assert_close(actual, expected, rtol=1e-6)


def test_a_recursive_function_is_refused():
    model = parse("""g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 18, "local": 1]> F (x) => (y) { [again] y = local.F(x) }""")
    with pytest.raises(onnx_prism.Error, match=r"'again'.*calls itself"):
        onnx_prism.decompose(model)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("condition", [True, False])
def test_branches_that_read_outer_values(form, condition):
    model = parse("""g (bool c, float[N,5] x, int64[N] t, float[5] w) => (float loss) {
        loss = If(c) <
            then_branch = yes () => (float a) { a = SoftmaxCrossEntropyLoss<ignore_index=1>(x, t, w) },
            else_branch = no () => (float b) { b = NegativeLogLikelihoodLoss<reduction="sum">(x, t) }>
    }""")
    expected = (
        expected_loss(X, T, W, ignore_index=1) if condition else expected_loss(X, T, reduction="sum", normalize=False)
    )
    assert_close(run_route(form, model, {"c": np.array(condition), "x": X, "t": T, "w": W})[0], expected[0], rtol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_a_loop_body_with_untyped_arguments(form):
    model = parse("""g (float[N,5] x, int64[N] t) => (float[N,5] last, float[3] losses) <int64 n = {3}, bool go = {1}> {
        last, losses = Loop(n, go, x) <body = step (int64 i, bool more, scores) => (bool again, doubled, loss) {
            again = Identity(more)
            doubled = Add(scores, scores)
            loss = SoftmaxCrossEntropyLoss<ignore_index=1>(scores, t)
        }>
    }""")
    expected = [expected_loss(X * scale, T, ignore_index=1)[0] for scale in (1, 2, 4)]
    assert_close(run_route(form, model, {"x": X, "t": T})[1], expected, rtol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_a_scan_body_that_calls_a_function(form):
    model = parse("""g (float[2,4,5] xs, int64[4] t) => (float[2] losses) {
        losses = Scan(xs) <num_scan_inputs=1, body = step (float[4,5] x) => (float loss) { loss = local.Loss(x, t) }>
    }
    <domain: "local", opset_import: ["": 18]> Loss (x, t) => (loss) { loss = SoftmaxCrossEntropyLoss(x, t) }""")
    feeds = {"xs": np.stack([X, -X]), "t": T}
    assert_close(run_route(form, model, feeds)[0], [expected_loss(x, T)[0] for x in (X, -X)], rtol=1e-6)
    assert_close(run_route(form, model, feeds)[0], run_onnxruntime(model, feeds)[0], rtol=1e-6)
