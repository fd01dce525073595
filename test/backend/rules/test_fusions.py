"""Formulas in other people's spelling become one operator, and what is nearly such a formula does not."""

import math
from collections import Counter

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.io.model_files import Source
from prism_passes.transforms.recompose import Recompose
from samples import Sample
from samples.softmax_gradient import gradient_formula
from support import MODELS, assert_close, assert_same_outputs, operators_in, parse, run_onnxruntime
from support.exports import check_against_pytorch

FUSED = {"LayerNormalization", "RMSNormalization", "Gelu", "SoftmaxGrad", "LogSoftmaxGrad"}
FUSED |= {"SoftmaxGrad_13", "LogSoftmaxGrad_13"}


def recomposed(model, **options):
    source = Source.open(model)
    program = source.program()
    Recompose(**options).run(program)
    return source.export(program).proto, [warning.message for warning in program.warnings]


def operators_of(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def calls_of(model):
    return [(node.op_type, node.input, node.output, node.attribute) for node in model.graph.node]


def random_feeds(model):
    random = np.random.default_rng(0)
    tensors = {info.name: info.type.tensor_type for info in model.graph.input}
    return {
        name: random.normal(size=[dim.dim_value or 2 for dim in tensor.shape.dim]).astype(
            onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        )
        for name, tensor in tensors.items()
    }


def check_fused(model, expected, tolerance=1e-5):
    fused, remarks = recomposed(model, explain=True)
    assert (operators_of(fused), remarks) == (expected, [])
    onnx.checker.check_model(fused, full_check=True)
    # onnxruntime has no kernel for a softmax gradient, so test_every_rule.py's checked rules stand in for one.
    feeds, runnable = random_feeds(model), onnx_prism.decompose(fused)
    assert_same_outputs(run_onnxruntime(runnable, feeds), run_onnxruntime(model, feeds), rtol=tolerance, atol=tolerance)
    return fused


def edited(text, *edits):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


SOFTMAX_GRADIENT = """g (float[N,3,4] dy, float[N,3,4] y, float[N,3,4] z) => (float[N,3,4] out) <int64[1] axes = {-1}> {
    product = Mul(y, dy)
    total = ReduceSum(product, axes)
    share = Mul(y, total)
    out = Sub(product, share)
}"""
LOG_SOFTMAX_GRADIENT = edited(
    SOFTMAX_GRADIENT,
    *("Mul(y, dy)", "Exp(y)", "Sum(product", "Sum(dy", "Mul(y, total)", "Mul(product, total)", "Sub(product", "Sub(dy"),
)
LAYER_NORM = """g (float[N,4,4] x, float[4] w, float[4] b, float[N,4,4] z) => (float[N,4,4] out)
<int64[1] axes = {-1}, int64[1] others = {1}, float two = {2}, float epsilon = {0.001}> {
    mean = ReduceMean(x, axes)
    centered = Sub(x, mean)
    squares = Pow(centered, two)
    variance = ReduceMean(squares, axes)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    unit = Div(centered, deviation)
    scaled = Mul(unit, w)
    out = Add(scaled, b)
}"""
RMS_NORM = edited(
    LAYER_NORM,
    *("mean = ReduceMean(x, axes)", "", "centered = Sub(x, mean)", "", "centered", "x"),
    *("out = Add(scaled, b)", "", "scaled", "out"),
)
GELU = """g (float[N,4] x, float[N,4] z) => (float[N,4] out)
<float root = {1.4142135}, float one = {1}, float half = {0.5}> {
    inner = Div(x, root)
    odd = Erf(inner)
    gate = Add(odd, one)
    twice = Mul(x, gate)
    out = Mul(twice, half)
}"""
TANH_GELU = edited(
    GELU,
    *("root = {1.4142135}", "slope = {0.7978846}, float k = {0.044715}, float three = {3}", "Erf", "Tanh"),
    *("inner = Div(x, root)", "cube = Pow(x, three) term = Mul(k, cube) both = Add(x, term) inner = Mul(both, slope)"),
)
AXES_AS_ATTRIBUTE = "(product, axes)", "<axes=[-1]>(product)"
FACTORED = "share = Mul(y, total)", "less = Sub(dy, total)", "Sub(product, share)", "Mul(less, y)"
SPELLINGS = {
    "softmax": (SOFTMAX_GRADIENT, "SoftmaxGrad"),
    "softmax commuted": (SOFTMAX_GRADIENT, "SoftmaxGrad", "(y, dy)", "(dy, y)", "(y, total)", "(total, y)"),
    "softmax factored": (SOFTMAX_GRADIENT, "SoftmaxGrad", *FACTORED),
    "softmax last axis from the front": (SOFTMAX_GRADIENT, "SoftmaxGrad", "{-1}", "{2}"),
    "softmax middle axis": (SOFTMAX_GRADIENT, "SoftmaxGrad_13", "{-1}", "{-2}"),
    "softmax first axis": (SOFTMAX_GRADIENT, "SoftmaxGrad_13", "{-1}", "{0}", *FACTORED),
    "softmax Constant node": (
        *(SOFTMAX_GRADIENT, "SoftmaxGrad", "<int64[1] axes = {-1}> {", "{ axes = Constant<value_ints=[2]>()"),
    ),
    "softmax of a product": (
        SOFTMAX_GRADIENT, "Mul SoftmaxGrad", "product = Mul(y, dy)", "a = Mul(z, dy) product = Mul(y, a)",
    ),
    "log-softmax": (LOG_SOFTMAX_GRADIENT, "LogSoftmaxGrad"),
    "log-softmax middle axis": (
        LOG_SOFTMAX_GRADIENT, "LogSoftmaxGrad_13", "{-1}", "{1}", "(product, total)", "(total, product)",
    ),
    "layer": (LAYER_NORM, "LayerNormalization"),
    "layer commuted": (LAYER_NORM, "LayerNormalization", "(unit, w)", "(w, unit)", "(scaled, b)", "(b, scaled)"),
    "layer with both signs of an axis": (
        LAYER_NORM, "LayerNormalization", "{1}", "{2}", "(squares, axes)", "(squares, others)",
    ),
    "layer over two axes": (
        LAYER_NORM, "LayerNormalization", "[1] axes = {-1}", "[2] axes = {2, 1}", "float[4]", "float[4,4]",
    ),
    "layer scaled first": (
        LAYER_NORM, "LayerNormalization", "Div(centered, deviation)", "Mul(w, centered)", "Mul(unit, w)",
        "Div(unit, deviation)",
    ),
    "layer without a scale": (
        LAYER_NORM, "LayerNormalization Add", "scaled = Mul(unit, w)", "", "(scaled, b)", "(unit, b)",
    ),
    "layer and a residual": (LAYER_NORM, "LayerNormalization Add", "(scaled, b)", "(scaled, z)"),
    "layer under two scales": (
        LAYER_NORM, "LayerNormalization Mul Mul Add", "out = Add(scaled, b)",
        "second = Mul(unit, b) out = Add(scaled, second)",
    ),
    "layer in float64": (LAYER_NORM, "LayerNormalization", "float", "double"),
    "layer without epsilon": (
        LAYER_NORM, "LayerNormalization", "padded = Add(variance, epsilon)", "", "(padded)", "(variance)",
    ),
    "rms": (RMS_NORM, "RMSNormalization"),
    "rms by a power": (
        RMS_NORM, "RMSNormalization", "float two", "float p = {-0.5}, float two", "Sqrt(padded)", "Pow(padded, p)",
        "Div", "Mul",
    ),
    "rms of a product": (RMS_NORM, "Mul RMSNormalization", "(x, ", "(a, ", "squares =", "a = Mul(x, z) squares ="),
    "gelu": (GELU, "Gelu"),
    "gelu to six digits": (GELU, "Gelu", "1.4142135", "0.707107", "Div(x, root)", "Mul(root, x)"),
    "gelu with an unfolded root": (
        GELU, "Gelu", "root = {1.4142135}", "two = {2}", "inner =", "root = Sqrt(two) inner =",
    ),
    "gelu of a multiple": (GELU, "Mul Gelu", "(x, ", "(a, ", "inner =", "a = Mul(x, half) inner ="),
    "gelu as a gate": (GELU, "Gelu Mul", "out = Mul(twice, half)", "g = Mul(twice, half) out = Mul(g, z)"),
    "tanh gelu": (TANH_GELU, "Gelu"),
}  # fmt: skip


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    text, expected, *edits = SPELLINGS[name]
    check_fused(parse(edited(text, *edits)), expected.split())


def test_axes_as_an_attribute_and_the_new_import():
    model = parse(edited(SOFTMAX_GRADIENT, *AXES_AS_ATTRIBUTE), opset=11)
    del model.opset_import[1:]
    fused = check_fused(model, ["SoftmaxGrad"])
    assert [(entry.domain, entry.version) for entry in fused.opset_import] == [("", 11), ("com.microsoft", 1)]


def test_half_precision_keeps_a_wider_input_wide():
    """As in T5, whose float32 activations would overflow in float16."""
    narrowed = "out = Mul(unit, w)", "narrow = Cast<to=10>(unit) out = Mul(w, narrow)"
    text = edited(RMS_NORM, *narrowed, "float[4] w", "float16[4] w", "float[N,4,4] out", "float16[N,4,4] out")
    check_fused(parse(text), ["Cast", "RMSNormalization", "Cast"], 2e-3)


NEAR_MISSES = {
    "reversed Sub": (SOFTMAX_GRADIENT, "Sub are reversed", "(product, share)", "(share, product)"),
    "reversed inner Sub": (SOFTMAX_GRADIENT, "Sub are reversed", *FACTORED, "Sub(dy, total)", "Sub(total, dy)"),
    "different Y": (SOFTMAX_GRADIENT, "different values stand for Y", "(y, total)", "(z, total)"),
    "keepdims": (SOFTMAX_GRADIENT, "keepdims=0", "ReduceSum", "ReduceSum<keepdims=0>", "N,3,4", "4,4"),
    "two axes": (SOFTMAX_GRADIENT, "over 2 axes", "[1] axes = {-1}", "[2] axes = {1, 2}"),
    "all axes": (SOFTMAX_GRADIENT, "over 3 axes", "(product, axes)", "(product)"),
    "no axes": (SOFTMAX_GRADIENT, "over 0 axes", "(product, axes)", "<noop_with_empty_axes=1>(product)"),
    "run-time axes": (
        SOFTMAX_GRADIENT, "axes of its ReduceSum are not known", " z)", " z, int64[1] axes)", "<int64[1] axes = {-1}>",
        "",
    ),
    "mean": (SOFTMAX_GRADIENT, "ReduceMean in place of ReduceSum", "ReduceSum", "ReduceMean"),
    "another user": (
        SOFTMAX_GRADIENT, "ReduceSum is also used by", " out)", " out, float[N,3,1] more)", "out =",
        "more = Neg(total) out =",
    ),
    "inner output": (SOFTMAX_GRADIENT, "Mul is an output", " out)", " out, float[N,3,4] product)"),
    "broadcast size": (SOFTMAX_GRADIENT, "would broadcast", "[N,3,4] dy", "[1,3,4] dy"),
    "broadcast rank": (SOFTMAX_GRADIENT, "would broadcast", "[N,3,4] y", "[3,4] y"),
    "log-softmax reversed": (LOG_SOFTMAX_GRADIENT, "Sub are reversed", "(dy, share)", "(share, dy)"),
    "log-softmax different dY": (LOG_SOFTMAX_GRADIENT, "different values stand for dY", "(dy, share)", "(z, share)"),
    "log-softmax broadcast": (LOG_SOFTMAX_GRADIENT, "would broadcast", "[N,3,4] dy", "[N,3,1] dy"),
    "middle axis": (LAYER_NORM, "not known to be the last", "axes = {-1}", "axes = {1}"),
    "two different axes": (LAYER_NORM, "different axes", "(x, axes)", "(x, others)"),
    "mean of something else": (LAYER_NORM, "different values stand for x", "(x, axes)", "(z, axes)"),
    "scale along another axis": (LAYER_NORM, "the shape [4, 1]", "float[4] w", "float[4,1] w"),
    "scale for each sample": (RMS_NORM, "the shape [?, 4, 4]", "(unit, w)", "(unit, z)"),
    "scale that adds an axis": (
        RMS_NORM, "the shape [1, 1, 1, 4]", "[4] w", "[1,1,1,4] w", "[N,4,4] out", "[1,N,4,4] out",
    ),
    "negative epsilon": (RMS_NORM, "epsilon is -0.001", "0.001", "-0.001"),
    "epsilon for each feature": (RMS_NORM, "epsilon is not a constant", "(variance, epsilon)", "(variance, b)"),
    "sum of squares": (RMS_NORM, "ReduceSum in place of ReduceMean", "ReduceMean", "ReduceSum"),
    "mean is an output": (LAYER_NORM, "ReduceMean is an output", " out)", " out, float[N,4,1] mean)"),
    "deliberate rounding": (
        GELU, "less precision", "odd = Erf(inner)", "a = Cast<to=10>(inner) b = Erf(a) odd = Cast<to=1>(b)",
    ),
    "wrong root": (GELU, "is 0.7072136, not 0.7071068", "1.4142135", "1.414"),
    "wrong half": (GELU, "is 0.501, not 0.5", "0.5", "0.501"),
    "wrong one": (GELU, "a term is 2, not 1", "{1}", "{2}"),
    "another gate": (GELU, "different values stand for x", "(x, gate)", "(z, gate)"),
    "constant that adds an axis": (GELU, "rank 3", "float half", "float[1,1,1] half", "[N,4] out", "[1,N,4] out"),
    "wrong cubic": (TANH_GELU, "is 0.0447, not 0.044715", "0.044715", "0.0447"),
    "fourth power": (TANH_GELU, None, "{3}", "{4}"),
    "cubed deviations": (LAYER_NORM, None, "{2}", "{3}"),
    "integers": (SOFTMAX_GRADIENT, None, "float", "int32"),
}  # fmt: skip


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    text, reason, *edits = NEAR_MISSES[name]
    model = parse(edited(text, *edits))
    result, remarks = recomposed(model, explain=True)
    assert result == model
    assert [reason in remark for remark in remarks] == [True] * bool(reason), remarks


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(
    ("kind", "axis"), [("SoftmaxGrad", 2), ("SoftmaxGrad_13", 1), ("LogSoftmaxGrad", 2), ("LogSoftmaxGrad_13", 0)]
)
def test_gradients_round_trip(kind, axis, dtype):
    dy, y = np.random.default_rng(0).normal(size=(2, 2, 3, 4)).astype(dtype)
    sample = Sample(kind, [dy, y], {"axis": axis}, domain="com.microsoft", is_dynamic=True)
    decomposed = onnx_prism.decompose(sample.model())
    expected = gradient_formula(dy.astype("f8"), y.astype("f8"), kind=kind, axis=axis)
    assert_close(run_onnxruntime(decomposed, sample.feeds())[0], expected, rtol=1e-3, atol=1e-6)
    assert recomposed(decomposed)[0].graph.node == sample.model().graph.node


@pytest.mark.parametrize("options", [{"target": "core"}, {"opset": 13}, {"opset": 11}], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float"])
@pytest.mark.parametrize(
    "call",
    [
        "LayerNormalization<axis=-1, epsilon=0.25>(x, w, b)",
        "LayerNormalization<axis=-2, epsilon=0.25>(x, m)",
        "RMSNormalization<axis=-1, epsilon=0.25>(x, w)",
        "Gelu(x)",
        'Gelu<approximate="tanh">(x)',
    ],
)
def test_our_own_rules_round_trip(call, dtype, options):
    text = f"g (T[N,3,4] x, T[4] w, T[4] b, T[3,4] m) => (T[N,3,4] out) {{ out = {call} }}"
    model = parse(text.replace("T[", f"{dtype}["), opset=23)
    decomposed = onnx_prism.decompose(model, **options)
    assert not FUSED & operators_in(decomposed)
    assert calls_of(recomposed(decomposed)[0]) == calls_of(model)


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bert", {"LayerNormalization": 4, "Gelu": 2}),
        ("gpt2", {"LayerNormalization": 3, "Gelu": 1}),
        ("llama", {"RMSNormalization": 3}),
    ],
)
def test_exports(name, expected, exporter):
    spelled_out = onnx_prism.decompose(MODELS / f"{name}_{exporter}.onnx", ops=[*expected, "RotaryEmbedding"])
    fused, remarks = recomposed(spelled_out, explain=True)
    assert (Counter(kind for kind in operators_of(fused) if kind in FUSED), remarks) == (expected, [])
    onnx.checker.check_model(fused, full_check=True)
    check_against_pytorch(f"{name}_{exporter}", lambda feeds: run_onnxruntime(fused, feeds))


def test_the_opset_rises_only_for_the_chosen_kinds():
    model = parse(GELU)
    assert recomposed(model, ops=["RMSNormalization"])[0] == model
    assert recomposed(model, ops=["Gelu"])[0].opset_import[0].version == 20


def test_a_model_that_cannot_move_to_the_opset_is_left_with_a_warning():
    stuck = "more = local.Unknown(z) soft = Softmax<axis=0>(more) out ="
    model = parse(edited(GELU, "out =", stuck, " out)", " out, float[] soft)"), opset=11)
    result, (warning,) = recomposed(model)
    assert result == model
    assert "Gelu is not rebuilt, since the model cannot move to opset 20" in warning


def test_a_formula_inside_a_branch():
    body = GELU[GELU.rindex("> {") + 2 :].replace("out", "a")
    branches = f"then_branch = t () => (float[N,4] a) {body}, else_branch = e () => (float[N,4] b) {{ b = Neg(x) }}"
    head = edited(GELU[: GELU.rindex("> {")], "float[N,4] z", "bool flag")
    fused, _ = recomposed(parse(f"{head}> {{ out = If<{branches}>(flag) }}"))
    assert operators_in(fused) == {"If", "Gelu", "Neg"}
    x = np.array([[-1, 0, 1, 2]], "f4")
    (result,) = run_onnxruntime(fused, {"x": x, "flag": np.array(True)})
    assert_close(result, [[v * (1 + math.erf(v / math.sqrt(2))) / 2 for v in x[0]]], rtol=1e-6)


def target_with(tmp_path, *operators, opsets="13..23"):
    path = tmp_path / "chip.toml"
    path.write_text(f'format = 1\nopsets = "{opsets}"\noperators = {["Add", "Constant", "Div", "Mul", *operators]}\n')
    return path


@pytest.mark.parametrize("approximate", [False, True])
def test_a_target_that_lacks_a_part_gets_the_whole(tmp_path, approximate):
    """The second formula has no part that the target lacks, so it stays as it is."""
    second = TANH_GELU[TANH_GELU.rindex("> {") + 3 :].replace("(x,", "(g,")
    first = "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) g = Mul(d, half)"
    model = parse(
        edited(TANH_GELU[: TANH_GELU.rindex("> {")], "float one", "float root = {1.4142135}, float one")
        + f"> {{ {first} {second}"
    )
    target = target_with(tmp_path, "Gelu", "Pow", "Tanh", "Abs", "Exp", "Less", "Max", "Min", "Sub", "Where")
    result = onnx_prism.decompose(model, target=target, approximate=approximate)
    assert operators_of(result) == ["Gelu", *operators_of(model)[5:]]
    onnx.checker.check_model(result, full_check=True)
    feeds = random_feeds(model)
    assert_same_outputs(run_onnxruntime(result, feeds), run_onnxruntime(model, feeds), rtol=1e-5, atol=1e-6)


def test_a_target_that_has_every_part_keeps_them(tmp_path):
    model = parse(GELU)
    assert onnx_prism.decompose(model, target=target_with(tmp_path, "Gelu", "Erf")) == model


@pytest.mark.parametrize(
    ("opsets", "options"), [("13..19", {}), ("13..23", {"opset": 18}), ("13..23", {"ops": ["Gelu"]})]
)
def test_nothing_is_fused_against_the_request(tmp_path, opsets, options):
    with pytest.raises(onnx_prism.Error, match="the Erf node"):
        onnx_prism.decompose(parse(GELU), target=target_with(tmp_path, "Gelu", opsets=opsets), **options)


def test_the_summary_says_what_was_fused(prism, tmp_path):
    onnx.save(parse(GELU, opset=11), "in.onnx")
    arguments = ["in.onnx", "--target", str(target_with(tmp_path, "Gelu", opsets="11..23"))]
    checked, decomposed = prism("check", *arguments), prism("decompose", *arguments, "-o", "out.onnx", "--verify")
    assert (checked.status, decomposed.status) == (0, 0)
    assert "1 Gelu fused from parts" in checked.printed
    assert "opset 11 becomes 20; 1 Gelu fused from parts" in decomposed.said


def test_a_stopped_gradient_is_neither_fused_away_nor_lost_in_another_opset():
    model = parse(edited(RMS_NORM, "padded = Add(variance,", "stopped = Identity(variance) padded = Add(stopped,"))
    assert operators_of(recomposed(model)[0]) == ["RMSNormalization"]
    (stop,) = (node for node in model.graph.node if node.op_type == "Identity")
    stop.metadata_props.add(key="onnx_prism.stop_gradient", value="1")
    assert recomposed(model)[0] == model
    older = onnx_prism.decompose(model, opset=11)
    assert [node.metadata_props for node in older.graph.node if node.op_type == "Identity"] == [stop.metadata_props]
