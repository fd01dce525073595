"""Shapes as values, and sizes that only the run shows."""

import numpy as np
import pytest

import onnx_prism
from support import assert_same_outputs, compiled, parse, run_onnxruntime

MOST, LEAST = 2**63 - 1, -(2**63)


def test_shapes_of_a_higher_rank():
    model = parse("""g (float[A,B] x) => (column, square, cube, flags, scaled) <int64[1] one = {1}> {
        s = Shape(x)  column = Unsqueeze(s, one)  square = Add(column, s)  cube = Unsqueeze(square, one)
        flags = Less(column, s)  real = Cast<to=1>(square)  total = ReduceSum(x)  scaled = Mul(real, total) }""")
    for shape in (3, 4), (5, 0):
        feeds = {"x": np.ones(shape, "f4")}
        assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=0)


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("y = Expand(x, s)", [2, 1], [[2**62 + 1, 1], [2**45, 1]]),
        ("y = Tile(x, s)", [2, 1], [[1, 2**62 + 1], [2**32, 2**32]]),
        ("y = Reshape(x, s)", [2, 2], [[2**62 + 1, 4]]),
        ("y = ConstantOfShape(s)", [2, 0], [[2**32, 2**32], [MOST, 0]]),
        ("y = Pad(x, s)", [0, 1, 0, 1], [[0, MOST, 0, MOST], [LEAST, 0, LEAST, 0]]),
        ("y, u, v = Split<axis=1>(x, s)", [1, 1, 2], [[MOST, MOST, 6]]),
        ('y = Resize(x, "", "", s)', [1, 8], [[2**32, 2**32], [1, -1]]),
        ('f = Cast<to=1>(s)  y = Resize(x, "", f)', [1, 2], [[1, 2**62], [1, -1]]),
    ],
)
def test_an_impossible_size_is_an_error_and_the_module_stays_usable(body, good, bad):
    model, x = parse(f"g (float[1,4] x, int64[{len(good)}] s) => (y) {{ {body} }}"), np.array([[1, 2, 3, 4]], "f4")
    for sizes in bad:
        with pytest.raises(onnx_prism.Error, match=r"too large|no memory|negative|scale is not"):
            compiled(model).run({"x": x, "s": np.array(sizes)})
    feeds = {"x": x, "s": np.array(good)}
    assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=0)


def test_a_fixed_size_that_is_impossible_is_refused():
    model = parse("g (float[4] x) => (y) <int64[2] s = {4611686018427387905, 1}> { y = Expand(x, s) }")
    with pytest.raises(onnx_prism.Error, match=r"Expand.*too large"):
        onnx_prism.compile(model)


def test_a_range_over_all_of_int64():
    module = compiled(parse("g (int64 a, int64 b, int64 c) => (y) { y = Range(a, b, c) }"))
    for bounds in (LEAST, MOST, 2**62), (MOST, LEAST, LEAST), (0, MOST - 1, 2**62), (MOST, LEAST, 1), (7, 0, -3):
        assert module.run(dict(zip("abc", map(np.array, bounds), strict=True)))[0].tolist() == [*range(*bounds)]
    with pytest.raises(onnx_prism.Error, match="too large"):
        module.run({"a": np.array(LEAST), "b": np.array(MOST), "c": np.array(1)})


def test_arithmetic_on_sizes_wraps_around_as_int64_does():
    model = parse(f"""g (float[A,B] x) => (hashed, is_negative, back, magnitude)
        <int64 zero = {{0}}, int64 seven = {{7}}, int64 most = {{{MOST}}}, int64 factor = {{6364136223846793005}}> {{
        s = Shape(x)  mixed = Mul(s, factor)  hashed = Mod(mixed, seven)  magnitude = Abs(mixed)
        past = Add(s, most)  is_negative = Less(past, zero)  back = Div(mixed, factor) }}""")
    for shape in (3, 4), (0, 300):
        feeds = {"x": np.ones(shape, "f4")}
        assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=0)
