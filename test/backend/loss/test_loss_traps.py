"""The inputs on which other implementations of the loss go wrong, in both forms, compiled, and through onnx-mlir."""

import math

import numpy as np
import pytest

import onnx_prism
from support import BFLOAT16, FORMS, NLL, SCE, assert_close, compiled, loss_model, run_route
from support.loss_formula import RTOL, expected_loss
from support.runtimes import needs

THROUGH_ONNX_MLIR = [pytest.param(f"onnx-mlir {form}", marks=needs("onnx-mlir")) for form in FORMS]
pytestmark = pytest.mark.parametrize("route", [*FORMS, "compiled", *THROUGH_ONNX_MLIR])
REDUCTIONS = ("none", "sum", "mean")
# The kernel walks rank 2 one way and higher ranks another.
TRAILING = pytest.mark.parametrize("trailing", [(), (3,)], ids=["rows", "columns"])


def loss_of(route, x, t, w=None, **attributes):
    model = loss_model([None] * x.ndim, x.dtype, t.dtype, weighted=w is not None, **attributes)
    (loss,) = run_route(route, model, {"x": x, "t": t} | ({} if w is None else {"w": w}))
    assert loss.dtype == x.dtype
    return loss


def check(route, x, t, w=None, *, kind=SCE, **attributes):
    loss = loss_of(route, x, t, w, kind=kind, **attributes)
    assert_close(
        loss, expected_loss(x, t, w, normalize=kind == SCE, **attributes)[0], rtol=RTOL[x.dtype.name], atol=2e-7
    )
    return loss


def sample(rows, classes, trailing=(), dtype="f4"):
    random = np.random.default_rng(0)
    scores = random.normal(0, 2, (rows, classes, *trailing)).astype(dtype)
    return scores, random.integers(0, classes, (rows, *trailing))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("ignore_index", "classes"), [(-100, 128), (-1, 128), (0, 21), (255, 21)])
def test_ignored_rows_count_for_nothing(route, ignore_index, classes, weighted):
    x, t = sample(9, classes)
    t[::2] = ignore_index
    w = np.linspace(0.5, 3, classes, dtype="f4") if weighted else None
    with_ignored_rows = check(route, x, t, w, ignore_index=ignore_index)
    assert_close(with_ignored_rows, loss_of(route, x[1::2], t[1::2], w, ignore_index=ignore_index), rtol=1e-6)


def test_the_divisor_is_the_sum_of_the_picked_weights(route):
    weights = np.array([1, 3, 1, 1, 1], "f4")
    loss = loss_of(route, np.zeros((4, 5), "f4"), np.array([0, 1, 1, 2]), weights, ignore_index=-100)
    assert_close(loss, math.log(5), rtol=3e-7)


@TRAILING
@pytest.mark.parametrize("change", [lambda x: np.sign(x) * 150, lambda x: x + 3e5], ids=["300 apart", "near 3e5"])
def test_extreme_logits(route, change, trailing):
    x, t = sample(16, 70, trailing)
    assert np.isfinite(check(route, change(x).astype("f4"), t, reduction="none", ignore_index=-100)).all()


@TRAILING
@pytest.mark.parametrize("kind", [SCE, NLL])
def test_minus_infinity_on_other_classes(route, kind, trailing):
    x, t = sample(6, 70, trailing)
    x[:, 1::2] = -np.inf
    assert np.isfinite(check(route, x, t // 2 * 2, kind=kind, reduction="none", ignore_index=-100)).all()


@TRAILING
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_an_ignored_row_may_hold_anything(route, poison, reduction, trailing):
    x, t = sample(5, 7, trailing)
    x[1], x[3, 0], t[[1, 3]] = poison, poison, -100
    assert np.isfinite(check(route, x, t, reduction=reduction, ignore_index=-100)).all()


@TRAILING
def test_a_counted_row_does_not_hide_nan_or_infinity(route, trailing):
    x, t = sample(5, 7, trailing)
    t[:] = 2
    x[0, 5], x[1, 2], x[2, 2] = np.nan, np.nan, -np.inf
    loss = check(route, x, t, reduction="none", ignore_index=-100)
    assert np.isnan(loss[:2]).all() and (loss[2] == np.inf).all()


@TRAILING
@pytest.mark.parametrize(("reduction", "expected"), [("mean", np.nan), ("sum", 0), ("none", 0)])
def test_every_label_ignored(route, reduction, expected, trailing):
    x, t = sample(4, 5, trailing)
    loss = loss_of(route, x, np.full_like(t, -100), reduction=reduction, ignore_index=-100)
    np.testing.assert_array_equal(loss, np.full(t.shape if reduction == "none" else (), expected, "f4"), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(100_000, 4), (3, 70_000)], ids=["rows", "classes"])
def test_half_precision_accumulates_in_float32(route, shape, dtype):
    x, t = sample(*shape)
    if route.startswith("onnx-mlir") and dtype == BFLOAT16:
        with pytest.raises(onnx_prism.Error, match=r"the_loss.*not supported for bfloat16"):
            loss_of(route, x.astype(dtype), t)
    else:
        assert np.isfinite(check(route, (x / 100).astype(dtype), t).astype("f4"))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", [(0, 5), (0, 5, 3), (2, 5, 0)], ids=str)
def test_an_empty_batch_sums_to_zero(route, shape, weighted):
    x, t = sample(shape[0], shape[1], shape[2:])
    assert loss_of(route, x, t, np.ones(5, "f4") if weighted else None, reduction="sum", ignore_index=-100) == 0


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_batch_that_is_declared_empty(route, reduction):
    x, t = sample(0, 5)
    loss, log_prob = run_route(route, loss_model([0, 5], reduction=reduction, log_prob=True), {"x": x, "t": t})
    assert_close(loss, expected_loss(x, t, reduction=reduction)[0], rtol=0)
    assert log_prob.shape == (0, 5)


def test_int32_labels_cannot_equal_an_ignore_index_beyond_int32(route):
    x, t = sample(6, 3)
    check(route, x, (t % 2).astype("i4"), ignore_index=2**32 + 1)


@TRAILING
@pytest.mark.parametrize("kind", [SCE, NLL])
@pytest.mark.parametrize("label", [7, -1, -7, -99, 2**32, 2**62, -(2**63)])
def test_a_label_outside_the_classes_is_never_a_number(route, label, kind, trailing):
    x, t = sample(5, 7, trailing)
    stray, w = t.copy(), np.ones(7, "f4")
    stray[2] = label
    options = {"kind": kind, "reduction": "none", "ignore_index": -100}
    if route == "compiled":
        with pytest.raises(onnx_prism.Error, match=r"the_loss.*a label is outside the classes"):
            loss_of(route, x, stray, w, **options)
    else:
        np.testing.assert_array_equal(np.isnan(loss_of(route, x, stray, w, **options)), stray == label)
    check(route, x, t, w, **options)


@pytest.mark.parametrize("trailing", [(), (3,), (2, 3)])
def test_unknown_rank_is_rewritten_or_refused_by_name(route, trailing):
    x, t = sample(4, 5, trailing)
    w, model = np.arange(1, 6, dtype="f4"), loss_model(None, weighted=True, ignore_index=1)
    if route == "compiled":
        with pytest.raises(onnx_prism.Error, match=r"the_loss.*known rank"):
            compiled(model)
    elif route.startswith("onnx-mlir"):
        with pytest.raises(onnx_prism.Error, match=r"the_loss.*rank"):
            run_route(route, model, {})
    else:
        (loss,) = run_route(route, model, {"x": x, "t": t, "w": w})
        assert_close(loss, expected_loss(x, t, w, ignore_index=1)[0], rtol=RTOL["float32"])
