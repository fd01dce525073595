"""Every lowering, in families that share one model, because compiling takes seconds."""

import numpy as np

from support import assert_same_outputs, parse, run_onnxruntime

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
