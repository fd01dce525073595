"""If, Loop and Scan, compiled, against onnxruntime."""

import numpy as np
import pytest

import onnx_prism
from support import assert_same_outputs, compiled, parse, run_onnxruntime

MODEL = """g (float[N,3] x, bool c, int64 turns, int64[K] ids) => (a, b, s, rows, grown, powers, found, last, sums)
    <float one = {1}, int64 two = {2}, int64 forty = {40}, int64 first = {1}, bool yes = {1},
    float[3] start = {1, 2, 3}> {
    a, b = If(c) <
        then_branch = t () => (float[?,?] p, float[?,?] q) { [look] p = Gather(x, ids)  q = Add(x, one) },
        else_branch = e () => (float[?,?] p, float[?,?] q) { p = Concat<axis=1>(x, x)  q = Identity(x) }>
    s, rows = Loop(turns, yes, x) <body = l (int64 i, bool go, float[?,3] v) => (bool on, float[?,3] w, float[?,3] r) {
        on = Identity(go)  step = Cast<to=1>(i)  w = Add(v, step)  r = Mul(w, x) }>
    grown, top, powers, found = Loop(, c, x, first) <body = w (int64 i, bool go, float[?,3] v, int64 n)
        => (bool on, float[?,3] w, int64 m, int64 r, int64[1,?] z) {
        m = Mul(n, two)  on = Less(m, forty)  w = Concat<axis=0>(v, x)  r = Identity(n)
        d = Mul(ids, n)  z = NonZero(d) }>
    last, sums = Scan(start, x, x) <num_scan_inputs = 2, scan_input_directions = [0, 1], scan_output_axes = [-1],
        scan_output_directions = [1],
        body = s (float[3] v, float[3] p, float[3] q) => (float[3] w, float[3] r) { w = Add(v, p)  r = Mul(w, q) }>
}"""


def feeds_of(rows, c, turns, ids):
    x = np.random.default_rng(0).random((rows, 3), "f4")
    return {"x": x, "c": np.array(c), "turns": np.array(turns), "ids": np.array(ids)}


@pytest.mark.parametrize("given", [(4, True, 3, [0, 3, -1]), (1, True, 1, [0]), (70, True, 200, [5, 0])])
def test_against_onnxruntime(given):
    model, feeds = parse(MODEL), feeds_of(*given)
    assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-5)


def test_what_does_not_run_is_not_checked_and_yields_nothing():
    feeds = feeds_of(2, False, -1, [7])
    joined, same, state, rows, grown, powers, *_ = compiled(parse(MODEL)).run(feeds)
    np.testing.assert_array_equal(joined, np.tile(feeds["x"], 2))
    np.testing.assert_array_equal([same, state, grown], [feeds["x"]] * 3)
    assert (rows.shape, powers.shape) == ((0, 2, 3), (0,))


def test_a_check_inside_a_branch():
    with pytest.raises(onnx_prism.Error, match=r"'look'.*outside"):
        compiled(parse(MODEL)).run(feeds_of(2, True, 1, [7]))


def test_branches_of_different_ranks_need_a_known_condition():
    text = """g (float[{},2] x) => (y) <int64[1] one = {{1}}, int64[1] axes = {{0}}> {{
        n = Shape<end=1>(x)  c = Equal(n, one)
        [n] y = If(c) <then_branch = t () => (p) {{ p = Squeeze(x, axes) }}, else_branch = e () => (q) {{ q = Neg(x) }}>
    }}"""
    assert compiled(parse(text.format(1))).run({"x": np.ones((1, 2), "f4")})[0].tolist() == [1, 1]
    with pytest.raises(onnx_prism.Error, match=r"'n'.*rank"):
        onnx_prism.compile(parse(text.format("N")))


def test_what_only_a_loop_reads_is_computed():
    """The second product stands between two loops, where nothing else waits for it."""
    loop = """{0}_terms = MatMul(x, {0}_weights)
        {0}_last, {0} = Loop(turns, yes, start) <body = b (int64 i, bool go, float[?,2] v) => (bool on, w, r) {{
            on = Identity(go)  row = Gather({0}_terms, i)  u = MatMul(v, {0}_weights)  w = Add(u, row)
            r = Identity(w) }}>"""
    model = parse(f"""g (float[S,N,2] x, int64 turns) => (a, b)
        <bool yes = {{1}}, float[2,2] a_weights = {{1, 2, 3, 4}}, float[2,2] b_weights = {{5, 6, 7, 8}}> {{
        sizes = Shape<start=1>(x)  start = ConstantOfShape(sizes)  {loop.format("a")}  {loop.format("b")}
    }}""")
    feeds = {"x": np.random.default_rng(0).random((3, 4, 2), "f4"), "turns": np.array(3)}
    assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-5)
