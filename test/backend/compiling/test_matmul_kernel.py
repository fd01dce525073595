"""The matrix kernel at the edges of its tiles, panels, slabs and blocks."""

import numpy as np
import pytest
from onnx import helper

from support import BFLOAT16, assert_close, compiled, declare, lowered_text, model_of, parse, slow_unless

SIZES = [(1, 1, 1), (5, 0, 3), (7, 113, 65), (13, 240, 16), (521, 17, 130), (6, 500, 64), (1050, 3, 2)]


def four_layouts(dtype):
    """The same product from each way of storing its factors."""
    swap = {"perm": [0, 2, 1]}
    nodes = [helper.make_node("Transpose", [f"{name}_stored"], [f"{name}_swapped"], **swap) for name in "ab"]
    pairs = [(left, right) for left in ("a", "a_swapped") for right in ("b", "b_swapped")]
    nodes += [helper.make_node("MatMul", pair, ["*".join(pair)]) for pair in pairs]
    shapes = {"a": "mk", "b": "kn", "a_stored": "km", "b_stored": "nk"}
    inputs = [declare(name, dtype, ["batch", *sizes]) for name, sizes in shapes.items()]
    return model_of(nodes, inputs, [declare("*".join(pair), dtype, ["batch", "m", "n"]) for pair in pairs])


def check_products(run, dtype):
    random = np.random.default_rng(0)
    for m, k, n in SIZES:
        a, b = (random.integers(-1, 2, shape).astype(dtype) for shape in ((2, m, k), (2, k, n)))
        for product in run({"a": a, "b": b, "a_stored": a.swapaxes(1, 2), "b_stored": b.swapaxes(1, 2)}):
            assert_close(product, a.astype("f8") @ b.astype("f8"), rtol=0)


@pytest.mark.parametrize("dtype", slow_unless(["f4"], ["f4", "f8", "f2", BFLOAT16]))
def test_every_layout(dtype):
    check_products(compiled(four_layouts(dtype)).run, dtype)


def test_products_of_bytes_are_exact():
    model = parse("""g (uint8[B,M,K] a, int8[K,N] b, uint8[B,N,K] c, uint8[M] rows, int8[N] columns) => (p, q)
        <uint8 top = {255}> {
        p = MatMulInteger(a, b, rows, columns)  t = Transpose<perm=[0,2,1]>(c)  q = MatMulInteger(a, t, top)
    }""")
    random = np.random.default_rng(0)
    for m, k, n in [*SIZES, (2, 3001, 17), (0, 2, 2)]:
        a, c = (random.choice([0, 1, 255], shape, p=[0.1, 0.1, 0.8]).astype("u1") for shape in ((2, m, k), (2, n, k)))
        b, rows, columns = (random.integers(256, size=size).astype("u1") for size in ((k, n), m, n))
        a[1], b, columns = ~a[1], b.view("i1"), columns.view("i1")
        p, q = compiled(model).run({"a": a, "b": b, "c": c, "rows": rows, "columns": columns})
        np.testing.assert_array_equal(p, (a.astype("i4") - rows[:, None]) @ (b.astype("i4") - columns), strict=True)
        np.testing.assert_array_equal(q, (a.astype("i4") - 255) @ c.swapaxes(1, 2), strict=True)


@pytest.mark.parametrize("dtype", slow_unless(["f4"], ["f4", "f8", "f2", BFLOAT16]))
def test_weights_in_panels(dtype):
    """Each weight is stored once: in panels if one product alone reads it, and else as it is."""
    random, inner = np.random.default_rng(0), 500
    widths = {"plain": 37, "narrow": 3, "swapped": 130, "by_gemm": 64, "shared": 40}
    weights = {name: random.integers(-1, 2, (inner, width)).astype(dtype) for name, width in widths.items()}
    stored = {name: w.T.copy() if name in ("swapped", "by_gemm") else w for name, w in weights.items()}
    nodes = [
        *(helper.make_node("MatMul", ["x", name], [f"{name}_y"]) for name in ("plain", "narrow", "shared")),
        helper.make_node("Transpose", ["swapped"], ["back"]),
        helper.make_node("MatMul", ["x", "back"], ["swapped_y"]),
        helper.make_node("Gemm", ["x", "by_gemm"], ["by_gemm_y"], transB=1),
        helper.make_node("Neg", ["shared"], ["negated"]),
    ]
    outputs = [declare(name, dtype, [None, None]) for name in (*(f"{name}_y" for name in weights), "negated")]
    model = model_of(nodes, [declare("x", dtype, ["m", inner])], outputs, 22, stored)
    assert lowered_text(model).count("#flow.parameter.named") == len(weights)
    for m in 0, 1, 13, 530:
        x = random.integers(-1, 2, (m, inner)).astype(dtype)
        for product, weight in zip(compiled(model).run({"x": x}), weights.values(), strict=False):
            assert_close(product, x.astype("f8") @ weight.astype("f8"), rtol=0)
