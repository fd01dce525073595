"""The kernels: their accuracy, every way their vectors can fall, and other processors."""

import itertools
import platform

import numpy as np
import pytest
from onnx import numpy_helper

import onnx_prism
from prism_passes.backend.iree import compiler
from support import BFLOAT16, assert_close, compiled, loss_model, parse
from support.loss_formula import expected_loss


@pytest.mark.parametrize(("dtype", "reach"), [("f4", 85), ("f8", 700)])
@pytest.mark.parametrize("rank", [2, 3])
def test_exp_and_log1p_are_within_4_units_in_the_last_place(rank, dtype, reach):
    gaps = np.concatenate([np.linspace(-reach, reach, 200_001), np.linspace(-2, 2, 100_001)]).astype(dtype)
    pairs = np.stack([np.zeros_like(gaps), gaps])
    x = np.ascontiguousarray(pairs.T) if rank == 2 else pairs[None]
    feeds = {"x": x, "t": np.zeros((len(x), *x.shape[2:]), "i8")}
    (losses,) = compiled(loss_model([None] * rank, dtype, reduction="none")).run(feeds)
    exact = np.logaddexp(0, gaps.astype(np.longdouble))
    assert abs(losses.ravel() / exact - 1).max() < 4 * np.finfo(dtype).eps


@pytest.mark.parametrize("log_prob", [False, True])
def test_every_label_in_every_row_length(log_prob):
    module, random = compiled(loss_model([None, None], reduction="none", log_prob=log_prob)), np.random.default_rng(0)
    for classes in range(1, 140):
        x, t = random.normal(size=(classes, classes)).astype("f4"), np.arange(classes)
        for actual, expected in zip(module.run({"x": x, "t": t}), expected_loss(x, t, reduction="none"), strict=False):
            assert_close(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [(3, 1_000_000), (1, 200_000, 3), (5, 21, 9000), (3000, 300)], ids=str)
def test_long_sums_and_many_workgroups(shape):
    random = np.random.default_rng(0)
    x = random.choice(np.array([0, -0.1], "f4"), shape)  # equal terms make the rounding errors add up
    t, w = random.integers(0, shape[1], (shape[0], *shape[2:])), random.random(shape[1], "f4")
    (loss,) = compiled(loss_model([None] * len(shape), weighted=True)).run({"x": x, "t": t, "w": w})
    assert_close(loss, expected_loss(x, t, w)[0], rtol=5e-7)


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("double", "f8"), ("float16", "f2"), ("int64", "i8")])
def test_matrix_products_around_every_tile_size(name, dtype):
    module = compiled(parse(f"g ({name}[B,M,K] a, {name}[B,K,N] b) => (y) {{ y = MatMul(a, b) }}"))
    random = np.random.default_rng(0)
    for m, k, n in itertools.product([0, 1, 5, 6, 7, 517], [0, 1, 120, 121, 500], [0, 1, 17, 64, 65]):
        a, b = (random.integers(-2, 3, shape).astype(dtype) for shape in ((2, m, k), (2, k, n)))  # so sums are exact
        assert_close(module.run({"a": a, "b": b})[0], a.astype("f8") @ b.astype("f8"), rtol=0)


def test_a_loss_of_constants():
    model, x, t = loss_model([2, 600]), np.linspace(0, 9, 1200, dtype="f4").reshape(2, 600), np.array([5, 599])
    model.graph.initializer.extend([numpy_helper.from_array(x, "x"), numpy_helper.from_array(t, "t")])
    assert_close(compiled(model).run({})[0], expected_loss(x, t)[0], rtol=1e-6)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code for older x86 processors")
@pytest.mark.parametrize("processor", ["x86-64-v2", "x86-64-v3"])
@pytest.mark.parametrize(
    ("shape", "dtype", "rtol"), [((9, 70), "f2", 1e-3), ((9, 70), "f8", 1e-14), ((2, 70, 9), BFLOAT16, 8e-3)]
)
def test_processors_without_avx512(monkeypatch, processor, shape, dtype, rtol):
    monkeypatch.setattr(compiler, "_FLAGS", [flag.replace("=host", f"={processor}") for flag in compiler._FLAGS])
    random = np.random.default_rng(0)
    x, t = random.normal(size=shape).astype(dtype), random.integers(0, 70, (shape[0], *shape[2:]))
    outputs = onnx_prism.compile(loss_model([None] * len(shape), dtype, log_prob=True)).run({"x": x, "t": t})
    for actual, expected in zip(outputs, expected_loss(x, t), strict=True):
        assert_close(actual, expected, rtol=rtol)
