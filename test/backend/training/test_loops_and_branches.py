"""Gradients through If, Loop and Scan, against central differences of the original on onnxruntime, and compiled."""

import numpy as np
import onnx
import pytest

import onnx_prism
from support import assert_close, compiled, parse, run_onnxruntime, slow_unless

SIGNATURE = "g (double[t, b, 3] x, double[3, 3] w, double[b, 3] h, int64 turns, bool c) => (double y)"
CONSTANTS = "<double half = {0.5}, double bound = {40}, bool yes = {1}>"
RECURRENCE = "row = Gather(x, i)  p = MatMul(s, w)  q = Add(p, row)  next = Tanh(q)"
BODIES = {
    "if": """z = If(c) <then_branch = a () => (double[t, b, 3] r) { e = Mul(x, h)  r = Softsign(e) },
        else_branch = b () => (double[t, b, 3] u) { u = MatMul(x, w) }>""",
    "loop": f"""last, all, again = Loop(turns, yes, h) <body = l (int64 i, bool on, double[b, 3] s)
        => (bool more, double[b, 3] next, double[b, 3] p, double[b, 3] same) {{
        more = Identity(on)  {RECURRENCE}  same = Identity(s) }}>
        total = ReduceSumSquare(all)  other = ReduceSumSquare(again)  z = Sum(last, total, other)""",
    "while": """z, count = Loop("", yes, h, turns) <body = l (int64 i, bool on, double[b, 3] s, int64 n)
        => (bool more, double[b, 3] next, int64 m) {
        f = Cast<to=11>(n)  k = Cos(f)  e = Mul(k, half)  g = Add(e, bound)  d = Div(g, bound)  o = Add(s, s)
        next = Mul(o, d)  m = Add(n, i)  size = ReduceSumSquare<keepdims=0>(next)  more = Less(size, bound) }>""",
    "growing": """z = Loop(turns, yes, h) <body = l (int64 i, bool on, double[k, 3] s)
        => (bool more, double[m, 3] next) {
        more = Identity(on)  row = Gather(x, i)  p = MatMul(s, w)  q = Tanh(p)  next = Concat<axis=0>(q, row) }>""",
    "scan": """last, all = Scan(h, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        scan_output_directions=[1], body = l (double[b, 3] s, double[b, 3] row) => (double[b, 3] next, double[b, 3] p) {
        p = MatMul(s, w)  q = Add(p, row)  next = Tanh(q) }>
        t = Transpose<perm=[1, 0, 2]>(all)  e = Mul(t, x)  z = Add(e, last)""",
    "nested": f"""z = Loop(turns, yes, h) <body = l (int64 j, bool on, double[b, 3] outer)
        => (bool more, double[b, 3] o) {{
        more = Identity(on)
        inner = Loop(j, yes, outer) <body = m (int64 i, bool go, double[b, 3] s) => (bool still, double[b, 3] picked) {{
            still = Identity(go)
            picked = If(c) <then_branch = a () => (double[b, 3] next) {{ {RECURRENCE} }},
                else_branch = b () => (double[b, 3] u) {{ u = Mul(s, h) }}>
        }}>
        o = Tanh(inner) }}>""",
}


def model_of(name):
    return parse(f"{SIGNATURE} {CONSTANTS} {{ {BODIES[name]}  wave = Sin(z)  y = ReduceSum<keepdims=0>(wave) }}")


def batches():
    random = np.random.default_rng(0)
    for length, batch, turns, flag in (4, 2, 3, True), (2, 1, 2, False), (1, 3, 0, True):
        floats = {"x": (length, batch, 3), "w": (3, 3), "h": (batch, 3)}
        yield {name: random.normal(size=shape) for name, shape in floats.items()} | {
            "turns": np.array(turns),
            "c": np.array(flag),
        }


def check_by_differences(model, run, feeds, names, step=1e-6, tolerance=1e-6):
    _, *gradients = run(feeds)
    for name, gradient in zip(names, gradients[-len(names) :], strict=True):
        direction = np.random.default_rng(1).normal(size=feeds[name].shape).astype(feeds[name].dtype)
        ahead, behind = (run_onnxruntime(model, feeds | {name: feeds[name] + x * direction})[0] for x in (step, -step))
        assert gradient.shape == direction.shape
        assert_close((gradient * direction).sum(), (ahead - behind) / (2 * step), rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("ignore:.*no gradient of")
@pytest.mark.parametrize("name", BODIES)
def test_on_onnxruntime(name):
    step = onnx_prism.grad(model := model_of(name), wrt=["x", "w", "h"])
    onnx.checker.check_model(step, full_check=True)
    for feeds in batches():
        check_by_differences(model, lambda feeds: run_onnxruntime(step, feeds), feeds, "xwh")


@pytest.mark.filterwarnings("ignore:.*no gradient of")
@pytest.mark.parametrize("name", slow_unless(["loop"], BODIES))
def test_compiled(name):
    module = compiled(onnx_prism.grad(model := model_of(name), wrt=["x", "w", "h"]))
    for feeds in batches():
        check_by_differences(model, module.run, feeds, "xwh")


@pytest.mark.parametrize("name", ["if", "growing", "scan", "nested"])
def test_the_checker_runs_them(name):
    assert onnx_prism.check_grad(model_of(name), next(batches())).keys() >= {"x", "h"}


def test_the_branch_that_is_not_taken_gives_no_nan():
    model = parse("""g (float[2] x, bool c) => (float y) {
        z = If(c) <then_branch = a () => (float[2] r) { l = Log(x)  r = Mul(l, l) },
            else_branch = b () => (float[2] u) { u = Mul(x, x) }>
        y = ReduceSum<keepdims=0>(z) }""")
    feeds = {"x": np.array([-1, 0], "f4"), "c": np.array(False)}
    assert run_onnxruntime(onnx_prism.grad(model, wrt="x"), feeds)[1].tolist() == [-2, 0]


def test_random_numbers_inside_are_refused():
    model = parse("""g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] r) { n = RandomNormalLike(x)  r = Mul(x, n) },
            else_branch = b () => (float[2] u) { u = Neg(x) }> }""")
    with pytest.raises(onnx_prism.Error, match=r"If.*draws random numbers.*outside"):
        onnx_prism.grad(model, wrt="x")


@pytest.mark.parametrize("is_compiled", slow_unless([False], [False, True]))
@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrences_of_dynamic_length(kind, gates, is_compiled):
    rows, random = 2 * gates, np.random.default_rng(0)
    model = parse(f"""g (float[t, n, 3] x, float[2, {rows}, 3] w, float[2, {rows}, 2] r, int32[n] lengths)
        => (float y) {{
        all, last = {kind}<direction="bidirectional", hidden_size=2>(x, w, r, "", lengths)
        z = Add(all, last)  wave = Sin(z)  y = ReduceSum<keepdims=0>(wave) }}""")
    step = onnx_prism.grad(model, wrt=["x", "w", "r"])
    run = compiled(step).run if is_compiled else lambda feeds: run_onnxruntime(step, feeds)
    for lengths in [4, 2, 3], [1]:
        shapes = {"x": (max(lengths), len(lengths), 3), "w": (2, rows, 3), "r": (2, rows, 2)}
        feeds = {name: random.standard_normal(shape, "f4") / 2 for name, shape in shapes.items()}
        check_by_differences(model, run, feeds | {"lengths": np.array(lengths, "i4")}, "xwr", 4e-3, 2e-3)


@pytest.mark.parametrize("name", ["if", "loop"])
def test_gradients_of_gradients(name):
    """Forces from an energy, and then how a loss of the forces changes."""
    first = onnx_prism.grad(model_of(name), wrt="x")
    second = onnx_prism.grad(first, of="x_grad", wrt=["x", "w"])
    assert [info.name for info in second.graph.output] == ["y", "x_grad", "x_grad2", "w_grad"]
    for feeds in batches():
        random = np.random.default_rng(2)
        seed = random.normal(size=feeds["x"].shape)
        for key, gradient in zip("xw", run_onnxruntime(second, feeds | {"x_grad_grad": seed})[2:], strict=True):
            direction = random.normal(size=gradient.shape)
            ahead, behind = (
                run_onnxruntime(first, feeds | {key: feeds[key] + x * direction})[1] for x in (1e-6, -1e-6)
            )
            assert_close((gradient * direction).sum(), ((ahead - behind) * seed).sum() / 2e-6, rtol=1e-6, atol=1e-6)
