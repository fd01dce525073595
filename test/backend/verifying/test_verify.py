"""`onnx-prism verify`: what it passes, what it catches, and when it admits that it cannot tell."""

import copy

import numpy as np
import onnx
import pytest

import onnx_prism
from support import BFLOAT16, FORMS, MODELS, SCE, loss_model, parse
from support.exports import (
    recorded_feeds,
)


def differs(finished):
    """The status alone would not tell a difference from an inconclusive run."""
    return finished.status == 1 and "results differ" in finished.said


def without_ignore_index(model):
    """What onnx-mlir makes of a loss: ignored labels count as if they were classes."""
    broken = copy.deepcopy(model)
    position, loss = next((n, node) for n, node in enumerate(broken.graph.node) if node.op_type == SCE)
    loss.attribute.remove(next(attribute for attribute in loss.attribute if attribute.name == "ignore_index"))
    broken.graph.initializer.append(onnx.numpy_helper.from_array(np.array(5), "modulus"))
    broken.graph.node.insert(position, onnx.helper.make_node("Mod", [loss.input[1], "modulus"], ["wrapped"]))
    broken.graph.node[position + 1].input[1] = "wrapped"
    return broken


@pytest.mark.parametrize(
    "name", ["gpt2_dynamo", "gpt2_legacy", "bert_dynamo", "seg_dynamo", "mlp_legacy", "llama_dynamo"]
)
@pytest.mark.slow
def test_a_lost_ignore_index_is_seen_in_a_whole_model(verify, name):
    model = onnx.load(MODELS / f"{name}.onnx")
    status, _, said = verify(model, without_ignore_index(model))
    assert status == 1 and "results differ in output 'loss'" in said


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", BFLOAT16], ids=str)
@pytest.mark.parametrize("shape", [[4096, 5], [1, 5], ["N", 5, "D"]], ids=str)
def test_a_lost_ignore_index_is_seen_in_every_type(verify, shape, dtype):
    model = loss_model(shape, dtype, ignore_index=0)
    assert differs(verify(model, without_ignore_index(model)))
    assert verify(model, onnx_prism.decompose(model)).status == 0


def test_lost_weights_are_seen(verify):
    model, unweighted = loss_model(["N", 5], weighted=True), loss_model(["N", 5], weighted=True)
    del unweighted.graph.node[0].input[2]
    assert differs(verify(model, unweighted))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [[None, None], [None, None, None], ["N", "C", 3], [4, None], None], ids=str)
def test_inputs_are_made_for_any_declaration(verify, shape, form):
    model = loss_model(shape, weighted=True, log_prob=True, reduction="none", ignore_index=-100)
    status, printed, _ = verify(model, onnx_prism.decompose(model, loss_form=form))
    assert status == 0 and "'loss': largest error" in printed and "'log_prob': largest error" in printed


def test_dynamic_labels_follow_static_scores(verify):
    model = parse("g (float[7,5] x, int64[N] t) => (float loss) { loss = SoftmaxCrossEntropyLoss(x, t) }")
    assert verify(model, onnx_prism.decompose(model)).status == 0


def test_dynamic_sizes_take_two_values(verify):
    before = parse("g (float[N] x) => (float y) { y = ReduceMean<keepdims=0>(x) }")
    after = parse("g (float[N] x) => (float y) <float n = {3}> { s = ReduceSum<keepdims=0>(x) y = Div(s, n) }")
    assert verify(before, after, x=np.ones(3, "f4")).status == 0
    assert differs(verify(before, after))


def test_tolerances_and_the_reported_error(verify):
    before = parse("g (float[N] x) => (float[N] y) { y = Identity(x) }")
    after = parse("g (float[N] x) => (float[N] y) <float off = {0.125}> { y = Add(x, off) }")
    status, printed, _ = verify(before, after, x=np.array([1, 2], "f4"))
    assert status == 1 and "largest error 0.125" in printed
    assert verify(before, after, "--atol", "0.2").status == 0
    assert verify(before, after, "--rtol", "0.2", "--atol", "0", x=np.array([1, 2], "f4")).status == 0


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("y", "y = Cast<to=11>(x)"),
        ("y", "y = Concat<axis=0>(x, x)"),
        ("z", "z = Identity(x)"),
        ("y", "zero = Sub(x, x) y = Div(zero, zero)"),
    ],
)
def test_another_type_shape_or_name_and_nan_all_differ(verify, output, body):
    after = parse(f"g (float[N] x) => ({output}) {{ {body} }}")
    status, _, said = verify(parse("g (float[N] x) => (float[N] y) { y = Identity(x) }"), after)
    assert status == 1 and "differ" in said


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("inputs", "scores"),
    [
        ("float[B,T,7] x, int64[N] t", "Reshape(x, rows)"),
        ("float[B,7,T] x, int64[B,U] t", "Slice(x, one, far, two)"),
        ("float[B,F] x, int64[B] t", "MatMul(x, ones)"),
    ],
)
def test_sizes_that_depend_on_each_other(verify, inputs, scores, form):
    def model(reduction):
        constants = "int64[2] rows = {-1, 7}, int64[1] one = {1}, int64[1] two = {2}, int64[1] far = {99}"
        loss = f'loss = SoftmaxCrossEntropyLoss<reduction="{reduction}">(s, t)'
        parsed = parse(f"g ({inputs}) => (float loss) <{constants}> {{ s = {scores} {loss} }}")
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(20, 7, dtype="f4"), "ones"))
        return parsed

    assert verify(model("mean"), onnx_prism.decompose(model("mean"), loss_form=form)).status == 0
    assert differs(verify(model("mean"), model("sum")))


def test_labels_that_count_from_one(verify):
    model = parse("""g (float[N,5] x, int64[N] t) => (float loss) <int64 one = {1}> {
        labels = Sub(t, one)
        loss = SoftmaxCrossEntropyLoss<ignore_index=-1>(x, labels)
    }""")
    assert verify(model, onnx_prism.decompose(model)).status == 0
    assert differs(verify(model, without_ignore_index(model)))


@pytest.mark.parametrize(
    "bodies",
    [
        [f"m = Less(x, one)  z = {kind}(x)  y = Where(m, huge, z)" for kind in ("Identity", "Neg")],
        [
            f"m = Less(x, one)  z = Max(x, one)  w = {kind}(z)  mask = Where(m, large, w)  y = Add(x, mask)"
            for kind in ("Tanh", "Erf")
        ],
        ["y = Mul(x, tiny)", "y = Sub(x, x)"],
    ],
    ids=["masked", "mask added", "all small"],
)
def test_the_default_tolerance_follows_neither_masks_nor_its_floor(verify, bodies):
    constants = "float one = {1}, float huge = {-1e9}, float large = {-1e4}, float tiny = {1e-7}"
    before, after = (parse(f"g (float[500] x) => (float[500] y) <{constants}> {{ {body} }}") for body in bodies)
    assert differs(verify(before, after))


def test_given_inputs_of_the_wrong_type_are_not_a_difference(verify):
    status, _, said = verify(loss_model([1, 3]), loss_model([1, 3]), x=np.ones((1, 3)), t=np.array([0]))
    assert status == 1 and "inputs.npz: error: input 'x' is float64; convert it to float32" in said


def test_nothing_but_nan_is_inconclusive(verify):
    model = loss_model([2, 3], ignore_index=-100)
    status, _, said = verify(model, onnx_prism.decompose(model), x=np.ones((2, 3), "f4"), t=np.full(2, -100))
    assert status == 1 and "inconclusive" in said and "NaN" in said


def test_a_log_of_negative_inputs_is_tried_again_with_positive_ones(verify):
    model = parse("g (float[50] x) => (float y) { logs = Log(x) y = ReduceSum<keepdims=0>(logs) }")
    assert verify(model, model).status == 0


def test_an_original_that_nothing_runs_needs_its_results(verify):
    before = parse("g (float[2] x) => (float[2] y) { y = local.Mystery(x) }")
    after, x = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), np.array([1, 2], "f4")
    for status, _, said in verify(before, after), verify(before, after, x=x), verify(before, before, x=x, y=x):
        assert status == 1 and "inconclusive" in said
    assert verify(before, after, x=x, y=-x).status == 0
    status, _, said = verify(before, after, x=x, y=x)
    assert status == 1 and "results differ" in said


def test_the_reference_evaluator_steps_in_where_onnxruntime_fails(verify):
    model, feeds = onnx.load(MODELS / "llama_dynamo.onnx"), recorded_feeds("llama_dynamo")
    status, printed, _ = verify(model, onnx_prism.decompose(model), **feeds)
    assert status == 0 and "reference evaluator" in printed


def test_long_half_precision_sums_pass(verify):
    model = loss_model([100_000, 4], "f2")
    assert verify(model, onnx_prism.decompose(model)).status == 0


def noisy(last="Add(x, noise)", noise="RandomNormalLike(x)"):
    return parse(f"g (float[n, 4] x) => (float[n, 4] y) {{ noise = {noise}  y = {last} }}")


def test_models_that_draw_alike_are_compared(verify):
    assert verify(noisy(), noisy("Sum(noise, x)")).status == 0
    assert differs(verify(noisy(), noisy("Sub(x, noise)")))


def test_models_that_draw_differently_are_inconclusive(verify):
    status, _, said = verify(noisy(), noisy(noise="RandomUniformLike(x)"))
    assert status == 1 and "inconclusive" in said and "random numbers" in said


def test_fixed_sizes_are_taken_from_the_rewritten_model(verify):
    model = loss_model(["N", 5])
    status, printed, said = verify(model, onnx_prism.decompose(model, input_shapes={"x": [7, 5]}))
    assert status == 0 and "x [7, 5], t [7]" in printed and "warning: it takes only x [7, 5], t [7]" in said


def test_products_that_saturate_on_onnxruntime_are_no_fault_of_the_rewrite(verify):
    """On processors without VNNI. onnx's evaluator lacks this operator, so it cannot be the second opinion."""
    weights = ", ".join(["127"] * 32)
    model = parse(f"""g (uint8[1, 16] x) => (float[1, 2] y) <int8[16, 2] w = {{{weights}}}, float one = {{1}}> {{
        y = com.microsoft.MatMulIntegerToFloat(x, w, one, one)
    }}""")
    model.opset_import.add(domain="com.microsoft", version=1)
    assert verify(model, onnx_prism.decompose(model, target="core"), x=np.full((1, 16), 255, "u1")).status == 0
