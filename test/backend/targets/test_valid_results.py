"""What `decompose` writes passes ONNX's full check and loads, and fixed sizes are folded wherever they lead."""

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.rules import decomposition, op
from support import assert_same_outputs, operators_in, parse, run_onnxruntime


def assert_valid_and_same(model, feeds, **options):
    result = onnx_prism.decompose(model, **options)
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(run_onnxruntime(result, feeds), run_onnxruntime(model, feeds), rtol=1e-4, atol=1e-5)
    return result


def image(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


@pytest.mark.parametrize("opset", [10, 11, 17])
@pytest.mark.parametrize("call", ['ReduceSum(x, "")', 'ReduceMax(x, "")', 'Pad(x, pads, "", "")', 'Dropout(x, "", "")'])
def test_an_omitted_input_is_not_written_where_the_opset_lacks_it(call, opset):
    model = parse(f"g (float[2, 3] x) => (float[?, ?] y) <int64[4] pads = {{0, 1, 0, 1}}> {{ y = {call} }}")
    assert_valid_and_same(model, {"x": image(2, 3)}, opset=opset)


@pytest.mark.parametrize("opset", [10, 11])
@pytest.mark.parametrize(("name", "dtype"), [("int32", "i4"), ("int64", "i8"), ("uint8", "u1"), ("double", "f8")])
def test_an_older_opset_is_written_in_types_that_have_kernels(name, dtype, opset):
    model = parse(f"g ({name}[3] x) => ({name}[3] y) <{name} a = {{2}}, {name} b = {{7}}> {{ y = Clip(x, a, b) }}", 13)
    assert_valid_and_same(model, {"x": np.array([1, 5, 9], dtype)}, opset=opset)


@pytest.mark.parametrize("declared", ["nothing", "the output", "everything"])
@pytest.mark.parametrize("options", [{"target": "tensorrt"}, {"ops": ["AveragePool"]}, {"opset": 13}], ids=str)
def test_sizes_after_a_pool_that_onnx_miscounts(options, declared):
    text = """g (float[1, 1, 5, 5] x) => (float[?, ?, ?, ?] y) {
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
        y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2], pads = [1, 1, 1, 1]>(p)
    }"""
    model, feeds = parse(text, 19), {"x": image(1, 1, 5, 5)}
    expected = run_onnxruntime(model, feeds)
    if declared != "nothing":
        model = onnx.shape_inference.infer_shapes(model)
        del model.graph.value_info[: declared == "the output"]
    result = onnx_prism.decompose(model, **options)
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(run_onnxruntime(result, feeds), expected, rtol=1e-5, atol=1e-6)
    assert onnx_prism.decompose(model, target="onnxruntime") == model


@pytest.mark.parametrize("target", [None, "qnn", "rknn"])
def test_stft_of_a_signal_without_its_last_axis_takes_fixed_sizes(target):
    text = """g (float[n, t] x, float[8] window) => (float[?, ?, ?, ?] y) <int64 step = {4}> {
        shape = Shape(x)  signal = Reshape(x, shape)  y = STFT(signal, step, window)
    }"""
    feeds = {"x": image(2, 32), "window": image(8)}
    model = onnx_prism.decompose(parse(text, 17), target=target, input_shapes={"x": (2, 32)})
    onnx.checker.check_model(model, full_check=True)
    bins = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(feeds["x"], 8, 1)[:, ::4] * feeds["window"])
    expected = np.stack([bins.real, bins.imag], -1).astype("f4")
    assert_same_outputs(run_onnxruntime(model, feeds), [expected], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("target", ["qnn", "rknn"])
@pytest.mark.parametrize(
    ("opset", "end"),
    [
        (11, "length = Gather(shape, one)  end = Unsqueeze<axes = [0]>(length)"),
        (11, "batch, end = Split(shape)"),
        (13, "flags = Expand(one, shape)  places = NonZero(flags)  count = Shape(places)  end = Gather(count, ones)"),
        (15, "wide = CastLike(shape, x)  last = Gather(wide, ones)  end = CastLike(last, shape)"),
        (13, "last = Gather(shape, ones)  end, lengths = com.microsoft.ConcatTraining<axis = 0>(last)"),
    ],
)
def test_fixed_sizes_reach_the_end_of_a_slice(opset, end, target):
    text = f"""g (float[n, t] x, float[9] table) => (float[?] y)
        <int64 one = {{1}}, int64[1] ones = {{1}}, int64[1] start = {{0}}> {{
        shape = Shape(x)  {end}  y = Slice(table, start, end)
    }}"""
    model = onnx_prism.decompose(parse(text, opset), target=target, input_shapes={"x": (1, 4)})
    assert operators_in(model) - {"Constant"} == {"Slice"}
    (y,) = run_onnxruntime(model, {"x": image(1, 4), "table": np.arange(9, dtype="f4")})
    assert y.tolist() == [0, 1, 2, 3]


def test_a_node_is_folded_as_its_own_opset_defines_it():
    text = """g (float[n] x) => (float[n] y) <float[2] c = {-5, 5}> {
        bounded = Clip<min = -1.0, max = 1.0>(c)  y = Add(x, bounded)
    }"""
    assert_valid_and_same(parse(text, 10), {"x": image(2)}, input_shapes={"x": (2,)})


@pytest.mark.usefixtures("own_rules")
@pytest.mark.parametrize(
    ("call", "message"),
    [("Sigmoid", r"gives float32 \[6\], where ONNX infers"), ("local.Twice", r"'sum' \(Add\): Incompatible")],
)
def test_a_result_that_would_be_invalid_is_refused(call, message):
    @decomposition("Sigmoid")
    @decomposition("Twice", domain="local")
    def of_another_size(x):
        return op.Concat(x, x, axis=0)

    text = f"g (float[3] x) => (float[3] y) <float[3] b> {{ b = {call}(x)  [sum] y = Add(b, x) }}"
    with pytest.raises(onnx_prism.Error, match=message):
        onnx_prism.decompose(parse(text), ops=[call, "Exp"])
