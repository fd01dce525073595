"""Small models that reach the kernels of whole models, with references in float64, at sizes that fill no tile."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper

from support.comparing import assert_close
from support.graphs import declare, parse
from support.running import run_reference


@dataclass(frozen=True)
class Case:
    """A name like w5_3 is a weight of that shape, n0_5 the number 0.5, and i1_m2 the integers 1 and -2.

    The outputs are the values that start with y. The input b holds bools, and u and s bytes.
    """

    kernels: dict[str, int]
    inputs: dict[str, list]
    sizes: list[dict[str, int]]
    body: str
    constants: dict = field(default_factory=dict)
    reference: Callable | None = None
    """Of the inputs and constants by name. By default it is ONNX's evaluator."""
    opset: int = 20

    def stored(self, dtype):
        random, found = np.random.default_rng(0), dict(self.constants)
        for kind, digits in re.findall(r"\b([wni])(m?\d[\dm_]*)[a-z]?\b", self.body):
            parts = digits.replace("m", "-").split("_")
            if kind == "w":
                shape = [*map(int, parts)]
                array = random.standard_normal(shape) / np.sqrt(np.prod(shape) / shape[0] if shape[1:] else 1)
            else:
                array = np.array(float(".".join(parts))) if kind == "n" else np.array([*map(int, parts)])
            found.setdefault(kind + digits, array)
        return {name: x.astype("f4").astype(dtype) if x.dtype.kind == "f" else x for name, x in found.items()}

    def model(self, dtype="f4"):
        model = parse(f"g () => () {{ {self.body} }}", self.opset)
        graph = model.graph
        graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in self.stored(dtype).items())
        graph.input.extend(declare(name, _dtype(name, dtype), shape) for name, shape in self.inputs.items())
        names = [name for node in graph.node for name in node.output if name.startswith("y")]
        graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        return model

    def feeds(self, sizes):
        random, feeds = np.random.default_rng(1), {}
        for name, shape in self.inputs.items():
            shape, dtype = [sizes.get(size, size) for size in shape], _dtype(name, "f4")
            if dtype.kind in "iu":
                feeds[name] = random.integers(sizes.get("below", 256), size=shape).astype(dtype)
            else:
                feeds[name] = random.random(shape) < 0.6 if name == "b" else random.standard_normal(shape, dtype)
        return feeds

    def expected(self, feeds):
        wide = {name: x.astype("f8") if x.dtype.kind == "f" else x for name, x in feeds.items()}
        if self.reference:
            return self.reference(**wide, **self.stored("f8"))
        return run_reference(self.model("f8"), wide)

    def check(self, run):
        for sizes in self.sizes:
            feeds = self.feeds(sizes)
            for index, (actual, wanted) in enumerate(zip(run(feeds), self.expected(feeds), strict=True)):
                print(sizes, "output", index)  # shown on failure
                largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                assert_close(actual, wanted, rtol=0, atol=0 if wanted.dtype.kind == "i" else 4e-6 * largest)


def _dtype(name, floats):
    return np.dtype({"b": bool, "u": "u1", "s": "i1", "lengths": "i4"}.get(name, floats))


def _sizes(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


_SEQUENCES = _sizes("B Q K", (1, 1, 1), (2, 13, 97), (1, 67, 5), (1, 1, 203))

SPELLED_ATTENTION = Case(
    {"attention": 3},
    {"q": ["B", "Q", 3, 20], "k": ["B", "K", 3, 20], "v": ["B", "K", 3, 13], "mask": ["B", 1, 1, "K"], "b": ["Q", "K"]},
    _SEQUENCES,
    """qh = Transpose<perm=[0,2,1,3]>(q)  kh = Transpose<perm=[0,2,3,1]>(k)  vh = Transpose<perm=[0,2,1,3]>(v)
    a = MatMul(qh, kh)  c = Div(a, n4_5)  d = Add(c, mask)  e = Softmax(d)  f = MatMul(e, vh)
    y0 = Transpose<perm=[0,2,1,3]>(f)
    qs = Mul(qh, n0_25)  g = MatMul(qs, kh)  h = Where(b, g, lowest)  j = Softmax(h)  y1 = MatMul(j, vh)
    ks = Mul(kh, n0_5)  m = MatMul(qh, ks)  o = Tanh(m)  p = Where(b, minus_infinity, o)  r = Softmax(p)
    nan = IsNaN(r)  t = Where(nan, n0, r)  y2 = MatMul(t, vh)""",
    {"lowest": np.array(np.finfo("f4").min), "minus_infinity": np.array(-np.inf)},
)

GROUPED_ATTENTION = Case(
    {"attention": 2, "concat": 2},
    {"q": ["B", 6, "Q", 16], "k": ["B", 2, "Q", 16], "v": ["B", 2, "Q", 16], "past": ["B", 2, "K", 16]},
    _SEQUENCES,
    """keys = Concat<axis=2>(past, k)  values = Concat<axis=2>(past, v)
    ku = Unsqueeze(keys, i2)  ke = Expand(ku, i1_1_3_1_1)  kr = Reshape(ke, i0_6_m1_16)
    vu = Unsqueeze(values, i2)  ve = Expand(vu, i1_1_3_1_1)  vr = Reshape(ve, i0_6_m1_16)
    kt = Transpose<perm=[0,1,3,2]>(kr)  a = MatMul(q, kt)  c = Mul(a, n0_25)  d = Softmax(c)  y0 = MatMul(d, vr)
    y1 = Attention<is_causal=1>(q, k, v)""",
    opset=23,
)

ROTARY = Case(
    {"rotary": 2},
    {"x": ["B", "Q", 3, 22], "cos": ["Q", 22], "sin": ["Q", 22], "c": ["B", 1, "Q", 11], "z": ["B", 1, "Q", 11]},
    _SEQUENCES[:3],
    """h = Transpose<perm=[0,2,1,3]>(x)  p = Slice(h, i0, i11, im1)  r = Slice(h, i11, i99, im1)
    m = Neg(r)  t = Concat<axis=-1>(m, p)  d = Mul(h, cos)  e = Mul(t, sin)  y0 = Add(d, e)
    pc = Mul(p, c)  rz = Mul(r, z)  pz = Mul(p, z)  rc = Mul(r, c)  f = Sub(pc, rz)  g = Add(pz, rc)
    y1 = Concat<axis=3>(f, g)""",
)

SHARED_BY_A_GRADIENT = Case(
    {"times_swish": 2, "matmul": 2},
    {"x": ["B", 6, "Q", 5], "g": ["B", 6, "Q", 5], "k": ["B", 2, "K", 5]},
    _SEQUENCES[:3],
    """gate = Sigmoid(x)  h = Mul(x, gate)  y0 = Mul(h, g)
    a = Mul(g, gate)  c = Mul(g, x)  d = Sub(n1, gate)  e = Mul(gate, d)  f = Mul(c, e)  y1 = Add(a, f)
    ku = Unsqueeze(k, i2)  ke = Expand(ku, i1_1_3_1_1)  kr = Reshape(ke, i0_6_m1_5)
    kt = Transpose<perm=[0,1,3,2]>(kr)  y2 = MatMul(x, kt)  p = MatMul(y2, kr)  y3 = Add(p, g)
    front = Pad(x, i0_0_0_0_0_0_0_5)  back = Pad(g, i0_0_0_5_0_0_0_0)  y4 = Add(back, front)""",
)

EPILOGUES = Case(
    {"matmul": 3, "activation": 0},
    {"x": ["B", "Q", 41], "other": ["B", "Q", 37]},
    _SEQUENCES[:3],
    """a = MatMul(x, w41_37)  c = Add(a, w37)  d = Gelu(c)  e = Mul(d, other)  y0 = Add(other, e)
    f = MatMul(x, w41_19)  g = Sigmoid(f)  h = Mul(f, g)  j = Mul(h, w19)  k = Sub(j, n0_5)  y1 = LeakyRelu(k)
    m = MatMul(x, w41_70)  o = Gelu<approximate="tanh">(m)  p = HardSwish(o)  r = Div(p, n0_75)  y2 = Tanh(r)""",
)

IMAGES = Case(
    {"winograd": 2, "depthwise": 2, "activation": 0},
    {"x": ["B", 35, "H", "W"]},
    _sizes("B H W", (1, 3, 3), (2, 7, 18), (1, 24, 15)),
    """a = Conv<pads=[1,1,1,1]>(x, w35_35_3_3, w35)  c = Add(a, x)  y0 = Relu(c)
    y1 = Conv<pads=[0,2,0,1]>(y0, w19_35_3_3)
    d = Conv<group=35, pads=[1,1,1,1], strides=[2,2]>(x, w35_1_3_3, w35)  y2 = Clip(d, n0, n1_5)
    e = Pad(y0, i0_0_2_11_0_0_2_1)  y3 = Conv<group=35, dilations=[2,1]>(e, w35_1_2_11)
    f = LeakyRelu(y0)  y4 = Conv<pads=[1,0,2,1]>(f, w9_35_2_2)""",
)


def _bytes(u, s, x, signed, unsigned, zeros, seven, **_):
    """The scale is rounded to float32 as the standard says, or ties would fall otherwise."""
    quantizer = parse("g (float[B,K] x) => (q, scale, zero) { q, scale, zero = DynamicQuantizeLinear(x) }")
    q, scale, zero = run_reference(quantizer, {"x": x.astype("f4")})
    return [
        (u.astype("i4") - seven) @ signed.astype("i4"),
        s.astype("i4") @ (unsigned.astype("i4") - zeros),
        (q.astype("i4") - zero) @ (unsigned.astype("i4") - zeros) * np.float64(scale),
    ]


_random = np.random.default_rng(2)
_EXTREMES = _random.choice([0, 127, 128, 255], (301, 37)).astype("u1")  # x86's fastest product saturates on these
BYTES = Case(
    {"byte_matmul": 3, "quantize": 0},
    {"u": ["B", 301], "s": ["B", 301], "x": ["B", 301]},
    _sizes("B", [1], [5], [283]),
    """y0 = MatMulInteger(u, signed, seven)  y1 = MatMulInteger(s, unsigned, , zeros)
    q, scale, zero = DynamicQuantizeLinear(x)  a = MatMulInteger(q, unsigned, zero, zeros)  c = Cast<to=1>(a)
    y2 = Mul(c, scale)""",
    {"signed": _EXTREMES.view("i1"), "unsigned": _EXTREMES, "zeros": _EXTREMES[0], "seven": np.array(7, "u1")},
    _bytes,
)


def _low_bits(bits, block, depth=640, width=37):
    def unpacked(packed):
        return (packed[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(*packed.shape[:-1], -1)

    def reference(x, codes, scales, zeros, w37):
        points = 2 ** (bits - 1), unpacked(zeros)[:, : depth // block, None]
        plain, shifted = (((unpacked(codes) - zero) * scales[..., None]).reshape(width, -1).T for zero in points)
        return [x @ plain, x @ shifted + w37]

    call = f"com.microsoft.MatMulNBits<K={depth}, N={width}, bits={bits}, block_size={block}>"
    constants = {
        "codes": _random.integers(256, size=(width, depth // block, block * bits // 8), dtype="u1"),
        "scales": _random.standard_normal((width, depth // block)),
        "zeros": _random.integers(256, size=(width, -(-depth // block * bits // 8)), dtype="u1"),
    }
    body = f"y0 = {call}(x, codes, scales)  y1 = {call}(x, codes, scales, zeros, , w37)"
    sizes = _sizes("B", [1], [2], [3], [29])
    return Case({"low_bit_matmul": 2}, {"x": [1, "B", depth]}, sizes, body, constants, reference)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _next_state(cell, given, weights, bias, h, c):
    """By the formulas in the standard."""
    given, own = (np.split(x, len(weights) // h.shape[1], -1) for x in (given, h @ weights.T + bias))
    if cell == "RNN":
        return np.tanh(given[0] + own[0]), c
    first, second, third = (_sigmoid(given[n] + own[n]) for n in range(3))
    if cell == "LSTM":
        c = third * c + first * np.tanh(given[3] + own[3])
        return second * np.tanh(c), c
    seen = second * own[2] if cell == "linear GRU" else (second * h) @ np.split(weights, 3)[2].T + np.split(bias, 3)[2]
    return (1 - first) * np.tanh(given[2] + seen) + first * h, c


def _recurrence(cell, gates, size=19):
    def reference(x, lengths, h, c, **stored):
        y, last = np.zeros((len(x), *h.shape)), np.stack([h, c])
        for direction, (w, r, b) in enumerate(zip(*(stored[name] for name in names), strict=True)):
            for time in range(len(x))[:: -1 if direction else 1]:
                (early, late), runs = np.split(b, 2), (time < lengths)[:, None]
                new = _next_state(cell, x[time] @ w.T + early, r, late, *last[:, direction])
                y[time, direction], last[:, direction] = new[0] * runs, np.where(runs, new, last[:, direction])
        return [y, *(last * (lengths > 0)[:, None])[: 1 + (cell == "LSTM")]]

    names = f"w2_{gates * size}_5", f"w2_{gates * size}_{size}", f"w2_{2 * gates * size}"
    attributes = f'direction="bidirectional", hidden_size={size}' + ", linear_before_reset=1" * (" " in cell)
    results, states = ("y0, y1, y2", "h, c") if cell == "LSTM" else ("y0, y1", "h")
    body = f"{results} = {cell.split()[-1]}<{attributes}>(x, {', '.join(names)}, lengths, {states})"
    inputs = {"x": ["T", "B", 5], "lengths": ["B"], "h": [2, "B", size], "c": [2, "B", size]}
    sizes = _sizes("T B below", (1, 1, 2), (9, 4, 10), (4, 13, 5))
    return Case({"recurrence": 1}, inputs, sizes, body, reference=reference)


CASES = {
    "spelled_attention": SPELLED_ATTENTION,
    "grouped_attention": GROUPED_ATTENTION,
    "rotary": ROTARY,
    "shared_by_a_gradient": SHARED_BY_A_GRADIENT,
    "epilogues": EPILOGUES,
    "images": IMAGES,
    "bytes": BYTES,
    **{f"{bits}_bits": _low_bits(bits, block) for bits, block in ((4, 32), (2, 128), (8, 16))},
    **{cell: _recurrence(cell, gates) for cell, gates in (("LSTM", 4), ("GRU", 3), ("linear GRU", 3), ("RNN", 1))},
}
