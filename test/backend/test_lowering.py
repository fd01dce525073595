"""Each lowering with dynamic sizes, against onnxruntime. A family shares one model, because compiling takes seconds."""

import numpy as np
import pytest

import onnx_prism
import prism_passes.lowering.operators  # noqa: F401
from prism_passes.lowering import iree_compiler
from prism_passes.lowering.registry import lowered_kinds
from support import BFLOAT16, assert_close, assert_same_outputs, compiled, operators_in, parse, run_onnxruntime

CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64 minus2 = {-2}, int64[1] at0 = {0},
    int64[1] at1 = {1}, int64[1] at2 = {2}, int64[1] last = {-1}, int64[1] far = {9223372036854775807},
    int64[1] back = {-9223372036854775808}, int64[2] outer = {0, -1}, float half = {0.5}, float five = {5}"""
SIGNATURE = "float[A,B,4] x, float[P,Q] y, float[B,4] z, int64[A,B] i"

# Every line's outputs are outputs of the model.
FAMILIES = {
    "float arithmetic": """
        a = Abs(x)  b = Add(x, y)  c = Sub(y, x)  d = Mul(x, z)  e = Div(x, y)  f = Neg(x)  g = Ceil(x)  h = Floor(x)
        j = Round(x)  k = Sign(x)  l = Relu(x)  m = Max(x, y, z)  n = Min(x, y)  o = Clip(x, , half)  p = Exp(x)
        q = Log(x)  r = Sqrt(x)  s = Sin(x)  t = Cos(x)  u = Tanh(x)  v = Erf(x)  w = Sigmoid(x)
        aa = Pow(x, five)  bb = Pow(x, j)  cc = Pow(x, y)  dd = Pow(x, minus2)  ee = IsNaN(q)  ff = Div(x, l)
        gg = IsInf<detect_negative=0>(ff)  hh = Identity(x)  ii, jj = Dropout(x)  kk = Max(q, x)
        ll = Atan(ff)  mm = Mod<fmod=1>(x, y)""",
    "integers and logic": """
        a = Less(x, y)  b = Greater(x, z)  c = LessOrEqual(i, zero)  d = GreaterOrEqual(i, one)  e = Equal(i, one)
        f = And(a, b)  g = Or(a, b)  h = Xor(a, b)  j = Not(a)  k = Where(a, y, z)  l = Div(i, minus2)
        m = Mod(i, three)  n = Mod<fmod=1>(i, three)  o = Mod(i, minus2)  p = BitwiseAnd(i, three)
        q = BitwiseOr(i, one)
        r = BitwiseXor(i, three)  s = BitwiseNot(i)  t = Cast<to=6>(x)  u = Cast<to=9>(i)  v = Cast<to=10>(x)
        w = Cast<to=1>(a)  aa = Cast<to=2>(i)  bb = Cast<to=11>(aa)  cc = Pow(i, three)  dd = Tanh(bb)  ee = Abs(i)""",
    "shape arithmetic": """
        s = Shape(x)  a = Size(x)  b = Gather(s, one)  c = Mul(b, three)  d = Div(c, minus2)  e = Mod(d, three)
        f = Range(zero, c, three)  g = Range(b, minus2, minus2)  h = Cast<to=1>(b)  j = Range(half, h, half)
        k = Shape<start=-2>(x)  l = Concat<axis=0>(at2, k)  m = ConstantOfShape<value=int64[1] {7}>(l)
        n = Expand(y, s)  o = Equal(s, one)  p = Where(o, three, s)  q = ReduceProd(k)  r = Concat<axis=0>(at0, q)
        t = Reshape(x, r)  u = Slice(s, last, back, at0, last)  v = Tile(z, k)  w = Min(b, three)
        aa = Constant<value_floats=[1.0, 2.0]>()  bb = OneHot<axis=1>(i, b, aa)""",
    "layout": """
        a = Transpose(x)  b = Transpose<perm=[1,2,0]>(x)  c = Flatten<axis=2>(x)  d = Reshape(b, outer)
        e = Unsqueeze(x, outer)  f = Squeeze(e, last)  g = Concat<axis=1>(x, x, x)
        h, j = Split<axis=-1, num_outputs=2>(x)
        k = Slice(x, at1, far, at1)  l = Slice(x, at0, last, at1)  m = Add(k, l)  n = Slice(x, last, back, at1, last)
        o = Slice(x, at0, far, at0, at2)  p = Constant<value_ints=[1, 0, -1, 0, 2, 1]>()  q = Pad(x, p, half)
        r = Pad<mode="edge">(x, p)  s = Constant<value_ints=[2, 3]>()  t = Pad<mode="reflect">(x, s, , last)
        u = Pad<mode="wrap">(x, s, , last)  v = Trilu(x, one)  w = Trilu<upper=0>(x)""",
    "look-ups and reductions": """
        a = Gather(z, i)  b = Gather<axis=1>(x, i)  c = Unsqueeze(i, last)  d = GatherElements<axis=1>(x, c)
        e = GatherND(z, c)  f = GatherND<batch_dims=1>(x, c)  g = ReduceSum(x, outer)
        h = ReduceMean<keepdims=0>(x, at1)
        j = ReduceMax(x)  k = ReduceMin(i, last)  l = ReduceProd(x, last)  m = ArgMax<axis=1>(i)
        n = ArgMin<axis=-1, select_last_index=1, keepdims=0>(i)  o = CumSum(i, one)
        p = CumSum<exclusive=1, reverse=1>(x, one)  q = ReduceSum<noop_with_empty_axes=1>(x)""",
    "scatters": """
        s = Shape(x)  c = Unsqueeze(i, last)  rows = Expand(c, s)  u = Exp(x)  k = Slice(u, at0, at1, last)
        a = ScatterElements<axis=1>(x, c, k)  b = ScatterElements<axis=1, reduction="add">(x, rows, u)
        d = ScatterElements<axis=-2, reduction="mul">(x, c, k)  e = ScatterElements<axis=1, reduction="min">(i, i, i)
        j = Gather(c, at0)  planes = Expand(j, s)  f = ScatterElements<axis=1, reduction="max">(x, planes, u)
        g = Less(i, one)  h = Not(g)  l = ScatterElements<axis=1, reduction="add">(g, i, h)""",
    "windows and orders": """
        t = Transpose<perm=[0,2,1]>(x)  w = Unsqueeze(z, last)  v = Gather<axis=1>(z, zero)
        a = Conv<pads=[1,0]>(t, w, v)
        b = Conv<pads=[2,1], strides=[2]>(t, t)  u = Unsqueeze(t, last)  image = Mul(u, v)
        taps = Constant<value=float[4,1,2,2] {1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7}>()
        c = Conv<group=4, pads=[1,2,0,1], dilations=[1,2], strides=[2,1]>(image, taps)
        pairs = Concat<axis=1>(taps, taps)  d = Conv<group=2, auto_pad="SAME_LOWER", strides=[1,3]>(image, pairs)
        e, f = TopK(x, at2)  n = Shape<start=1>(i)  g, h = TopK<largest=0>(i, n)  j, k = TopK<axis=1>(x, n)
        l, m = TopK(i, at1)  o = NonZero(i)
        p, q = MaxPool<kernel_shape=[2,3], pads=[1,1,0,2], strides=[2,1]>(image)
        r = MaxPool<kernel_shape=[2], dilations=[2], ceil_mode=1, strides=[2]>(x)
        s = MaxPool<kernel_shape=[3], strides=[2]>(x)""",
    "products": """
        t = Transpose(z)  a = MatMul(x, t)  b = MatMul(t, x)  v = Gather(z, zero)  c = MatMul(x, v)  d = MatMul(v, t)
        u = Unsqueeze(x, at1)  e = MatMul(a, u)  f = Einsum<equation="abc,bc->ca">(x, z)
        g = Einsum<equation="...ii->...i">(a)  h = Einsum<equation="ij,kj">(z, z)
        j = Gemm<transB=1, alpha=2.0>(z, z, half)
        k = Softmax<axis=1>(x)  l = LayerNormalization(x, v, v)""",
}
CANCELLING = ("products", "windows and orders", "look-ups and reductions")  # sums of terms of size 100
# y broadcasts in a different way each time.
SIZES = [(2, 3, (3, 4)), (1, 1, (1, 1)), (5, 19, (19, 1)), (3, 2, (1, 4))]


def family_model(body, signature=SIGNATURE):
    model = parse(f"g ({signature}) => () <{CONSTANTS}> {{ {body} }}", 21)
    for name in [name for node in model.graph.node for name in node.output]:
        model.graph.output.add(name=name)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family):
    model = family_model(FAMILIES[family])
    check_family(family, model, compiled(model))


def check_family(family, model, module):
    random = np.random.default_rng(0)
    for a, b, y_shape in SIZES:
        shapes = {"x": (a, b, 4), "y": y_shape, "z": (b, 4)}
        feeds = {name: random.normal(0, 2, shape).astype("f4") for name, shape in shapes.items()}
        feeds["i"] = random.integers(-b, b, (a, b))
        pairs = zip(model.graph.output, module.run(feeds), run_onnxruntime(model, feeds), strict=True)
        for output, actual, expected in pairs:
            print(output.name, (a, b))  # shown on failure
            is_sum = family in CANCELLING
            assert_same_outputs([actual], [expected], rtol=1e-5, atol=5e-5 if is_sum else 1e-6)


def test_every_lowering_is_in_a_family():
    covered = set().union(*(operators_in(family_model(body)) for body in FAMILIES.values()))
    tested_apart = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "If", "Loop", "Scan", "BitCast"}
    tested_apart |= {"LogSoftmax", "RMSNormalization"}  # in test_row_kernels.py
    assert set(lowered_kinds()) - covered == tested_apart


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
    monkeypatch.setattr(iree_compiler, "_FAST", ["--a-flag-that-fails"])
    module = onnx_prism.compile(parse("g (float[2] x) => (y) { y = Neg(x) }"))
    assert module.run({"x": np.ones(2, "f4")})[0].tolist() == [-1, -1]
    monkeypatch.setattr(iree_compiler, "_PLAIN", ["--a-flag-that-fails"])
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


def test_rules_that_loop_over_a_dynamic_length():
    body = 'a, b = GRU<hidden_size=2, direction="reverse">(x, w, r)  c, d, e, f = Unique(i)'
    model, random = (
        family_model(body, "float[S,B,3] x, float[1,6,3] w, float[1,6,2] r, float[S] i"),
        np.random.default_rng(0),
    )
    with pytest.warns(UserWarning, match="Unique.*assumes that.*no NaN"):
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
        ("[n] y = RandomUniformLike(x)", "'n'.*no lowering and no rule"),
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
