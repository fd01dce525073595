"""Routes on data at the edge of what an operator takes: the result is right, or the run fails."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import onnx_prism
from samples import Sample, floats, ints, microsoft, normal, samples_of
from support import assert_close, assert_same_outputs, operators_in, parse, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("error", "ignore:the result leaves .* to the CPU")

NAN, INF, MOST = np.nan, np.inf, 2**63 - 1


def results(sample, **options):
    return run_onnxruntime(onnx_prism.decompose(sample.model(), **options or {"ops": [sample.kind]}), sample.feeds())


def assert_as_onnxruntime(sample, **options):
    expected = run_onnxruntime(sample.model(), sample.feeds())
    assert_same_outputs(results(sample, **options), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("constants", [(), (1,)])
@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (floats(-1, -1, -2, -0.0, 0.5), ints(2**24 + 1, MOST - 1, MOST, -3, -2), [-1, 1, -INF, -INF, 4]),
        (np.array([-1.0]), ints(2**53 + 1), [-1]),
        (floats(-1), np.array([2.0**24 + 1]), [-1]),
        (ints(3, -1, -1, 0, 0, 2, -2), ints(39, MOST, -3, 64, 0, -1, 63), [3**39, -1, -1, 0, 1, 0, -(2**63)]),
        (np.array([-1, 3], "i4"), ints(2**53 + 1, 19), [-1, 3**19]),
    ],
)
def test_powers_in_opset_11(base, exponent, expected, constants):
    (y,) = results(Sample("Pow", [base, exponent], opset=15, constants=constants), opset=11)
    assert (y.dtype, y.tolist()) == (base.dtype, expected)


@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5, -2.5])
def test_half_powers_of_signed_zeros_and_infinities(exponent):
    x = floats(-INF, -0.0, 0, INF, -1, 4)
    (y,) = results(Sample("Pow", [x, np.array(exponent, "f4")], constants=(1,)))
    with np.errstate(all="ignore"):
        assert_close(y, np.power(x, np.full(x.shape, exponent, "f4")), rtol=1e-6)


def test_ranges_near_the_limits_of_int64():
    model = parse("g (int64 a, int64 b, int64 c) => (int64[n] y) { y = Range(a, b, c) }")
    model = onnx_prism.decompose(model, ops=["Range"])
    ends, steps = [-MOST - 1, -MOST, -5, 0, 7, MOST - 1, MOST], [2**62, -(2**62), MOST, -MOST - 1, 3, -1]
    for bounds in itertools.product(ends, ends, steps):
        if len(expected := list(range(*bounds)[:20])) < 20:
            (y,) = run_onnxruntime(model, dict(zip("abc", map(np.array, bounds), strict=True)))
            assert y.tolist() == expected, bounds


@pytest.mark.parametrize("bounds", [(0, MOST - 1, 2**62), (-MOST, MOST, 2**62), (0, 2**62 + 1, 2**62)])
def test_constant_ranges_near_the_limits_of_int64(bounds):
    (y,) = results(Sample("Range", list(map(np.array, bounds)), constants=(0, 1, 2)))
    assert y.tolist() == list(range(*bounds))


def test_the_indices_of_a_max_pool_go_with_its_values_beside_nan():
    x = floats([[[NAN, 1, 1, NAN, NAN, NAN, -INF, NAN], [3, 2, 2, 3, NAN, NAN, -INF, -INF]]])
    assert_as_onnxruntime(Sample("MaxPool", [x], {"kernel_shape": [2, 2], "strides": [2, 2]}, outputs=2))


@pytest.mark.parametrize("opset", [10, 13])
def test_sizes_of_zero_without_allowzero(opset):
    model = parse("g (float[a, b] x, int64[3] s) => (float[?, ?, ?] y) { y = Reshape<allowzero = 1>(x, s) }")
    model = onnx_prism.decompose(model, opset=opset)
    for old, new in ((0, 3), (3, 0, 2)), ((2, 0), (0, 0, 0)), ((0, 0), (5, 1, 0)), ((2, 3), (3, -1, 1)):
        x = np.ones(old, "f4")
        assert run_onnxruntime(model, {"x": x, "s": ints(*new)})[0].shape == x.reshape(new).shape


def test_a_rule_that_loses_a_size_of_zero_fails():
    model = parse("g (float[a, b, c] x) => (float[?, ?] y) { y = Flatten<axis = 2>(x) }", 13)
    model = onnx_prism.decompose(model, ops=["Flatten"])
    assert run_onnxruntime(model, {"x": np.ones((0, 2, 3), "f4")})[0].shape == (0, 3)
    with pytest.raises(Exception, match="Reshape"):
        run_onnxruntime(model, {"x": np.ones((0, 2, 0), "f4")})


def test_a_product_in_place_of_a_gather_keeps_infinities_to_their_rows(tmp_path):
    (target := tmp_path / "chip.toml").write_text('extends = "core"\nwithout = ["Gather", "GatherElements"]')
    table = floats([1, INF], [-INF, NAN], [2, 3])
    assert_as_onnxruntime(Sample("Gather", [table, ints(2, 0, 1)]), target=target)


@pytest.mark.parametrize("options", [{"ops": ["ScatterND", "ScatterElements"]}, {"opset": 13}], ids=str)
def test_a_product_in_place_of_a_scatter_keeps_infinities_to_their_rows(options):
    updates = np.ones((600, 4), "f4")
    updates[:3] = [INF, INF, NAN, 1], [1, -INF, 1, 1], [-INF, 1, 1, 1]
    sample = Sample("ScatterND", [np.ones((600, 4), "f4"), ints(5, 5, *range(598))[:, None], updates])
    assert_as_onnxruntime(replace(sample, attributes={"reduction": "add"}), **options)


def test_unique_takes_all_nans_for_one_value():
    x = floats(NAN, INF, 1, NAN, -INF, INF, 0)
    expected = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    assert_same_outputs(results(Sample("Unique", [x], outputs=4)), expected, rtol=0)


@pytest.mark.parametrize("target", ["qnn", "coreml"])
@pytest.mark.parametrize("mode", ["avg", "max", None])
def test_regions_larger_than_the_image_on_a_static_target(mode, target):
    x = normal(np.random.default_rng(0), 2, 3, 5, 6)
    boxes = floats([-20, -9, 30, 41], [1, 1, 3.5, 4], [0, 0, 90.5, 7], [-300.3, 2, 4, 11.2], [20, 20, 40, 40])
    if mode is None:
        sample = Sample("MaxRoiPool", [x, np.c_[floats(0, 1, 1, 0, 1), boxes]], {"pooled_shape": [2, 3]}, opset=16)
    else:
        attributes = {"mode": mode, "output_height": 2, "output_width": 3}
        sample = Sample("RoiAlign", [x, boxes, ints(0, 1, 1, 0, 1)], attributes, opset=16)
    assert_as_onnxruntime(sample, target=target)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_automatic_padding_fails_on_a_dynamic_kernel_on_which_runtimes_disagree(kind):
    row = normal(np.random.default_rng(0), 1, 1, 8)
    sample = Sample(kind, [row, row[..., :5]], {"strides": [4], "auto_pad": "SAME_UPPER"}, is_dynamic=True)
    assert_as_onnxruntime(sample)
    with pytest.raises(Exception, match="Reshape"):
        results(replace(sample, inputs=[row, row[..., :1]]))


def test_an_integer_product_fails_on_more_terms_than_floats_hold(tmp_path):
    target = tmp_path / "chip.toml"
    target.write_text('extends = "core"\n[[refuse]]\noperators = ["MatMul"]\ntypes = ["int32", "int64"]\nwhy = "no"')

    def product(terms):
        return Sample(
            "MatMulInteger", [np.full((1, terms), 127, "u1"), np.full((terms, 1), 255, "u1")], is_dynamic=True
        )

    assert results(product(2**16), target=target)[0].item() == 2**16 * 127 * 255
    with pytest.raises(Exception, match="Reshape"):
        results(product(2**16 + 1), target=target)


def test_an_unknown_category_is_still_an_error():
    sample = Sample("OneHotEncoder", [ints(4, 1)], {"cats_int64s": [1, 4], "zeros": 0}, opset=1, domain="ai.onnx.ml")
    assert_as_onnxruntime(sample)
    with pytest.raises(Exception, match="out of data bounds"):
        results(replace(sample, inputs=[ints(4, 2)]))


def test_a_skip_of_another_batch_size():
    random = np.random.default_rng(0)
    inputs = [normal(random, 1, 3, 4), normal(random, 2, 3, 4), normal(random, 4)]
    assert_as_onnxruntime(sample := microsoft("SkipLayerNormalization", inputs))
    with pytest.raises(Exception, match="Reshape"):
        results(replace(sample, is_dynamic=True))


def grouped_attention(total, *counts):
    """Two samples of 6 and 4 tokens, in a cache for 8."""
    random = np.random.default_rng(0)
    new, past = [normal(random, 2, 2, 16) for _ in range(3)], [normal(random, 2, 1, 8, 16) for _ in range(2)]
    inputs = [*new, *past, np.array([5, 3], "i4"), np.array(total, "i4"), *[None] * 9, np.array(counts, "i4")]
    return microsoft("GroupQueryAttention", inputs, {"num_heads": 1, "kv_num_heads": 1}, outputs=3)


@pytest.mark.parametrize("counts", [(1, 2), (0, 1)])
def test_the_padding_of_queries_stays_out_of_the_cache(counts):
    """onnxruntime leaves the results of the padding unwritten."""
    sample, is_real = grouped_attention(6, *counts), np.arange(2) < np.array(counts)[:, None]
    (y, *cache), (expected, *expected_cache) = results(sample), run_onnxruntime(sample.model(), sample.feeds())
    assert_same_outputs([y[is_real], *cache], [expected[is_real], *expected_cache], rtol=1e-4, atol=1e-5)


def test_a_sample_that_is_longer_than_the_total_length_fails():
    with pytest.raises(Exception, match="out of data bounds"):
        results(grouped_attention(5, 2, 2))


def test_codes_and_scales_with_room_to_spare():
    sample = samples_of("MatMulBnb4")[0]
    a, codes, absmax = sample.inputs
    assert_as_onnxruntime(replace(sample, inputs=[a, np.tile(codes, 2), np.tile(absmax, 2)]))


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_integers_are_divided_exactly_without_their_div(dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    drawn = random.integers(limits.min, limits.max, 300, dtype) >> random.integers(0, limits.bits, 300, dtype)
    values = np.r_[drawn, drawn + 1, 2 * drawn, np.array([-7, 2, limits.max, limits.min, limits.max - 1, 1], dtype)]
    a, b = values[:, None], values[(values != 0) & (values != -1)]
    model = onnx_prism.decompose((sample := Sample("Div", [a, b])).model(), target="coreml")
    assert "Cast" in operators_in(model)
    np.testing.assert_array_equal(run_onnxruntime(model, sample.feeds())[0], (a - np.fmod(a, b)) // b)
