"""Each lowering with dynamic sizes, against onnxruntime. A family shares one model, because compiling takes seconds."""

import numpy as np
import pytest

import onnx_prism
import prism_passes.backend.linalg  # noqa: F401
from prism_passes.backend.emit.function import lowers
from prism_passes.backend.iree import compiler
from prism_passes.backend.selection import KERNEL_RULES
from support import (
    BFLOAT16,
    assert_close,
    assert_same_outputs,
    compiled,
    operators_in,
    parse,
    run_onnxruntime,
    slow_unless,
)
from support.families import CONSTANTS, FAMILIES, check_family, family_model


@pytest.mark.parametrize("family", slow_unless(FAMILIES.keys() - {"windows and orders"}, FAMILIES))
def test_family(family):
    model = family_model(FAMILIES[family])
    check_family(family, model, compiled(model))


def test_every_lowering_is_in_a_family():
    covered = set().union(*(operators_in(family_model(body)) for body in FAMILIES.values()))
    tested_apart = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "If", "Loop", "Scan", "BitCast"}
    tested_apart |= {"LogSoftmax", "RMSNormalization"}  # in test_row_kernels.py
    tested_apart |= {"ConvTranspose", "MatMulInteger"}  # in test_image_kernels.py and test_matmul_kernel.py
    tested_apart |= {
        "DynamicQuantizeLinear",
        "Gelu",
        "GRU",
        "HardSigmoid",
        "LeakyRelu",
        "LSTM",
        "RNN",
    }  # kernel_cases.py
    tested_apart |= {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}  # in test_random.py
    assert {kind for kind in (*lowers.bindings, *KERNEL_RULES) if "." not in kind} - covered == tested_apart


def test_updates_in_place_do_not_share_their_memory():
    """Each pair starts from equal tensors, which IREE merges."""
    body = """a = Slice(x, at0, at2, last)  b = Slice(x, at2, far, last)  n = Neg(a)
        p = Constant<value_ints=[0, 0, 0, 2, 0, 0, 0, 0]>()  q = Constant<value_ints=[0, 0, 0, 0, 0, 0, 0, 2]>()
        c = Pad(n, p)  d = Pad(b, q)  pads = Add(c, d)
        e = Concat<axis=3>(n, a)  f = Concat<axis=3>(n, b)  joins = Add(e, f)
        g, h = TopK(n, at1)  j, k = TopK(b, at1)  tops = Add(g, j)  places = Sub(h, k)
        l = CumSum(n, one)  m = CumSum<exclusive=1>(b, one)  o = CumSum<exclusive=1>(a, one)  sums = Sum(l, m, o)"""
    model = parse(f"g (float[A,2,B,4] x) => (pads, joins, tops, places, sums) <{CONSTANTS}> {{ {body} }}")
    feeds = {"x": np.random.default_rng(0).random((3, 2, 5, 4), "f4")}
    assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-5, atol=1e-6)


def test_a_running_sum_of_a_fill():
    model = parse("""g (float[N] x) => (y) <int64 axis = {0}> {
        n = Shape(x)  ones = ConstantOfShape<value=int64[1] {1}>(n)  y = CumSum(ones, axis)
    }""")
    assert compiled(model).run({"x": np.zeros(3, "f4")})[0].tolist() == [1, 2, 3]


def test_a_slice_whose_bounds_have_a_dynamic_length():
    module = compiled(family_model("y = Slice(x, start, end)", "float[N] x, int64[K] start, int64[K] end"))
    x = np.arange(3, dtype="f4")
    assert module.run({"x": x, "start": [1], "end": [9]})[0].tolist() == [1, 2]
    with pytest.raises(onnx_prism.Error, match="must have the length 1"):
        module.run({"x": x, "start": [1, 1], "end": [9, 9]})


def test_a_look_up_in_a_column():
    body = "c = Gather<axis=1>(x, one)  a = Gather(c, i)  d = Slice(x, at0, at1, last)  b = Gather(d, i)"
    model = parse(f"g (float[4,4] x, int64[4] i) => (a, b) <{CONSTANTS}> {{ {body} }}")
    x, i = np.arange(16, dtype="f4").reshape(4, 4), np.array([3, 0, -1, 1])
    assert_same_outputs(compiled(model).run({"x": x, "i": i}), [x[i, 1], x[i, :1]], rtol=0)


def test_a_scatter_leaves_its_input_alone():
    model = parse("g (float[N] x, int64[K] i, float[K] u) => (y) { y = ScatterElements(x, i, u) }")
    storage = np.zeros(32, "f4")
    x = storage[-storage.ctypes.data % 64 // 4 :][:3]  # aligned, so that it is not copied
    assert compiled(model).run({"x": x, "i": np.array([1]), "u": np.ones(1, "f4")})[0].tolist() == [0, 1, 0]
    assert not x.any()
    for stray in 3, -4, 2**40:
        with pytest.raises(onnx_prism.Error, match=r"ScatterElements.*outside"):
            compiled(model).run({"x": x, "i": np.array([stray]), "u": np.ones(1, "f4")})


def test_a_graph_that_irees_optimiser_fails_on_still_compiles(monkeypatch):
    monkeypatch.setattr(compiler, "_FAST", ["--a-flag-that-fails"])
    module = onnx_prism.compile(parse("g (float[2] x) => (y) { y = Neg(x) }"))
    assert module.run({"x": np.ones(2, "f4")})[0].tolist() == [-1, -1]
    monkeypatch.setattr(compiler, "_PLAIN", ["--a-flag-that-fails"])
    with pytest.raises(onnx_prism.Error, match="IREE could not compile"):
        onnx_prism.compile(parse("g (float[2] x) => (y) { y = Neg(x) }"))


def test_transposed_operands_of_a_product_with_partial_tiles():
    """IREE's data tiling gets this wrong, silently."""
    model = parse("""g (float[8,B,4,S] q, float[8,B,4,S] k) => (y) <float scale = {0.5}> {
        a = Transpose<perm=[1,2,3,0]>(q)  b = Transpose<perm=[1,2,0,3]>(k)  c = Mul(a, scale)  y = MatMul(c, b)
    }""")
    feeds = dict(zip("qk", np.random.default_rng(0).random((2, 8, 2, 4, 11), "f4"), strict=True))
    assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-5)


def test_a_product_of_one_row_and_a_partial_tile():
    """IREE's other data tiling takes the tile's padding for results."""
    model = parse("g (float[8] x, float[8,N] w) => (y) { scores = MatMul(x, w)  y = LogSoftmax(scores) }")
    feeds = {"x": np.ones(8, "f4"), "w": np.random.default_rng(0).random((8, 3), "f4")}
    assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-5)


def test_empty_tensors():
    body = """a = Add(x, z)  b = ReduceSum(x, at0)  t = Transpose(z)  c = MatMul(x, t)  d = MatMul(t, z)
        e = Gather(z, i)
        f = Concat<axis=1>(x, x)  g = Flatten<axis=2>(x)  p = Constant<value_ints=[1, 0, 0, 0, 2, 1]>()
        h = Pad(x, p, half)  j = Slice(x, at1, far, at1)  k = Softmax(x)  l = Slice(x, last, back, at1, last)"""
    model = family_model(body, "float[A,B,4] x, float[B,4] z, int64[A,B] i")
    for a, b in (0, 3), (2, 0), (0, 0):
        feeds = {"x": np.ones((a, b, 4), "f4"), "z": np.ones((b, 4), "f4"), "i": np.zeros((a, b), "i8")}
        assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-6)


def test_sizes_and_bounds_that_are_data():
    body = """a = Slice(x, start, end, at0, step)  b = Reshape(x, shape)  c = Pad(x, pads)  d = Squeeze(end)
        e = Range(zero, d, delta)"""
    signature = "float[N] x, int64[1] start, int64[1] end, int64[1] step, int64[2] shape, int64[2] pads, int64 delta"
    model, x = family_model(body, signature), np.arange(12, dtype="f4")
    for values in [
        ([1], [-2], [2], [3, -1], [2, -3], 5),
        ([-1], [-(2**63)], [-5], [0, 1], [-1, -1], 2**62),
        ([2**32 + 1], [3], [1], [-1, 12], [0, 0], -1),
        ([-50], [2**32 + 1], [1], [2, 6], [-13, 3], 2**31),
    ]:
        feeds = {"x": x} | dict(
            zip(["start", "end", "step", "shape", "pads", "delta"], map(np.array, values), strict=True)
        )
        actual = compiled(model).run(feeds)
        (start,), (end,), (step,), shape, (before, after), delta = values
        np.testing.assert_array_equal(actual[0], x[start:end:step])
        np.testing.assert_array_equal(actual[1], x.reshape([size or 12 for size in shape]))
        np.testing.assert_array_equal(actual[2], np.pad(x, 12)[12 - before : 24 + after])
        np.testing.assert_array_equal(actual[4], list(range(0, end, delta)))
    for change, message in [
        ({"step": [0]}, "step is 0"),
        ({"shape": [10**6, 10**6]}, "number of elements"),
        ({"shape": [-3, -4]}, "negative"),
        ({"pads": [-10, -10]}, "negative"),
        ({"delta": 0}, "delta is 0"),
    ]:
        with pytest.raises(onnx_prism.Error, match=message):
            compiled(model).run(feeds | change)


def test_axes_that_are_data():
    body = """a = ReduceSum(x, axes)  b = ReduceMean<keepdims=0>(x, axes)  c = Squeeze(a, axes)  d = Unsqueeze(x, axes)
        axis = Gather(axes, zero)  e = CumSum<reverse=1>(x, axis)  p = Constant<value_ints=[1, -1, 0, 2]>()
        f = Pad(x, p, half, axes)  starts = Constant<value_ints=[1, -1]>()  ends = Constant<value_ints=[9, 0]>()
        g = Slice(x, starts, ends, axes, starts)"""
    model, x = family_model(body, "float[A,3,B] x, int64[2] axes"), np.random.default_rng(0).random((2, 3, 4), "f4")
    for axes in [0, 1], [-1, 0], [2, -2]:
        feeds = {"x": x, "axes": np.array(axes)}
        assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-5)
    for axes, message in ([0, 3], "outside"), ([-4, 0], "outside"), ([2, -1], "repeat"):
        with pytest.raises(onnx_prism.Error, match=message):
            compiled(model).run({"x": x, "axes": np.array(axes)})


def test_a_call_that_its_lowering_refuses_takes_another_route():
    """ScatterND leads to ScatterElements, whose lowering does not take the mean."""
    model = parse('g (float[N] x, int64[K,1] i, float[K] u) => (y) { y = ScatterND<reduction="mean">(x, i, u) }', 29)
    feeds = {"x": np.ones(2, "f4"), "i": np.array([[1], [1]]), "u": np.array([3, 8], "f4")}
    assert compiled(model).run(feeds)[0].tolist() == [1, 4]


@pytest.mark.slow
def test_rules_that_loop_over_a_dynamic_length():
    body = 'a, b = GRU<hidden_size=2, direction="reverse">(x, w, r)  c, d, e, f = Unique(i)'
    model, random = (
        family_model(body, "float[S,B,3] x, float[1,6,3] w, float[1,6,2] r, float[S] i"),
        np.random.default_rng(0),
    )
    module = onnx_prism.compile(model)
    for length, batch in (1, 1), (77, 3):
        shapes = {"x": (length, batch, 3), "w": (1, 6, 3), "r": (1, 6, 2)}
        feeds = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
        feeds["i"] = random.integers(-9, 9, length).astype("f4")
        assert_same_outputs(module.run(feeds), run_onnxruntime(model, feeds), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "dtype", "rtol"), [("float16", np.float16, 1e-3), ("bfloat16", BFLOAT16, 8e-3)])
def test_half_precision_accumulates_in_float32(name, dtype, rtol):
    model = parse(
        f"g ({name}[N] x) => ({name} mean, {name} dot) {{ mean = ReduceMean<keepdims=0>(x) dot = MatMul(x, x) }}"
    )
    x = np.random.default_rng(0).uniform(0.5, 1, 100_000).astype(dtype)
    assert_close(compiled(model).run({"x": x}), [x.astype("f8").mean(), (x.astype("f8") ** 2).sum()], rtol=rtol)


def test_a_long_float32_sum_keeps_its_digits():
    model = parse("g (float[N] x) => (float total) { total = ReduceSum<keepdims=0>(x) }")
    assert_close(compiled(model).run({"x": np.full(10_000_000, 0.1, "f4")})[0], 1e6, rtol=2e-7)


CHECKED = """g (float[N,M] table, float[P,Q] other, int64[K] ids, int64[K] divisors) => (a, b, c, d, e)
    <int64[2] pairs = {-1, 2}> {
    [look] a = Gather(table, ids)  [add] b = Add(table, other)  [pair] c = Reshape(ids, pairs)
    [divide] d = Div(ids, divisors)  flipped = Transpose(other)  [dot] e = MatMul(table, flipped)
}"""
GOOD = {
    "table": np.ones((3, 2), "f4"),
    "other": np.ones((3, 2), "f4"),
    "ids": np.array([2, -3]),
    "divisors": np.array([1, -1]),
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.array([0, 3])}, "'look'.*outside"),
        ({"ids": np.array([-4, 0])}, "'look'.*outside"),
        ({"ids": np.array([2**40, -(2**63)])}, "'look'.*outside"),
        ({"table": np.ones((0, 2), "f4"), "other": np.ones((0, 2), "f4")}, "'look'.*outside"),
        ({"other": np.ones((2, 2), "f4")}, "'add'.*do not broadcast"),
        ({"other": np.ones((3, 1), "f4")}, "'dot'.*inner sizes"),
        ({"ids": np.zeros(3, "i8"), "divisors": np.ones(3, "i8")}, "'pair'.*number of elements"),
        ({"divisors": np.array([1, 0])}, "'divide'.*by zero"),
        ({"divisors": np.array([1])}, "input 'divisors'.*'K'"),
    ],
)
def test_bad_inputs_raise_and_the_module_works_afterwards(change, message):
    module = compiled(parse(CHECKED))
    with pytest.raises(onnx_prism.Error, match=message):
        module.run(GOOD | change)
    assert module.run(GOOD)[3].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[n] y = com.microsoft.Unheard(x)", "'n'.*no lowering and no rule"),
        ("[n] y = ReduceSum(x, axes)", "'n'.*length of its axes"),
        ("[n] y = Transpose<perm=[0,0]>(x)", "'n'.*repeat"),
        ("[n] y = Concat<axis=2>(x, x)", "'n'.*axis is 2"),
        ("[n] y = MatMul(x, x)", "'n'.*inner sizes"),
        ("i = Constant<value_ints=[2]>()  [n] y = Gather(x, i)", "'n'.*outside"),
        ("[n] y = Cast<to=8>(x)", "'n'.*not compiled"),
    ],
)
def test_refusals_name_the_node(body, message):
    with pytest.raises(onnx_prism.Error, match=message):
        onnx_prism.compile(parse(f"g (float[2,3] x, int64[N] axes) => (y) {{ {body} }}"))
