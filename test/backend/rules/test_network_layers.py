"""What the shared test of rules cannot see of the layers: loops, subgraphs, and changes between opsets."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnx_prism
from samples import Sample, normal
from support import (
    assert_same_outputs,
    compiled,
    data_of,
    onnx_cases,
    operators_in,
    parse,
    run_onnxruntime,
    run_reference,
)

STACKED_LSTM = """
m (float[T,B,2] x, float[2,12,2] w, float[2,12,3] r, float[1,9,6] w2, float[1,9,3] r2) => (float[T,1,B,3] y) {
    both = LSTM <hidden_size = 3, direction = "bidirectional"> (x, w, r)
    sides = Transpose <perm = [0, 2, 1, 3]> (both)
    shape = Constant <value_ints = [0, 0, 6]> ()
    joined = Reshape (sides, shape)
    y = GRU <hidden_size = 3> (joined, w2, r2)
}"""


def feeds_for(model, **sizes):
    random = np.random.default_rng(0)
    dims = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    return {
        name: random.normal(size=[d.dim_value or sizes[d.dim_param] for d in each]).astype("f4")
        for name, each in dims.items()
    }


@pytest.mark.parametrize("options", [{"target": "core"}, {"ops": ["LSTM", "GRU"], "opset": 10}], ids=str)
def test_dynamic_recurrence_becomes_a_loop(options):
    model = parse(STACKED_LSTM)
    decomposed = onnx_prism.decompose(model, **options)
    onnx.checker.check_model(decomposed, full_check=True)
    assert operators_in(decomposed) & {"Loop", "LSTM", "GRU"} == {"Loop"}
    for steps, batch in (1, 1), (7, 3):
        feeds = feeds_for(model, T=steps, B=batch)
        for run in run_onnxruntime, run_reference:
            assert_same_outputs(run(decomposed, feeds), run_onnxruntime(model, feeds), rtol=1e-4, atol=1e-6)
    assert run_onnxruntime(decomposed, feeds_for(model, T=0, B=3))[0].shape == (0, 1, 3, 3)


def test_dynamic_recurrence_without_loops_names_the_remedy():
    model, ops = parse(STACKED_LSTM), ["LSTM", "GRU", "Loop"]
    with pytest.raises(onnx_prism.Error, match="for lack of a Loop; fix it with --input-shape"):
        onnx_prism.decompose(model, ops=ops)
    unrolled, feeds = onnx_prism.decompose(model, ops=ops, input_shapes={"x": [3, 2, 2]}), feeds_for(model, T=3, B=2)
    assert not operators_in(unrolled) & set(ops)
    assert_same_outputs(run_onnxruntime(unrolled, feeds), run_onnxruntime(model, feeds), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("modifier", ["score_mod", "prob_mod", "causal_mask", "soft_cap", "relative_positional"])
def test_flex_attention_with_subgraphs(modifier):
    case = onnx_cases()[f"test_flexattention_{modifier}"]
    (feeds, expected), decomposed = data_of(case), onnx_prism.decompose(case.model, opset=18, target="core")
    assert_same_outputs(run_onnxruntime(decomposed, feeds), expected, rtol=case.rtol, atol=case.atol)


def test_flex_attention_reads_the_outer_graph():
    model = parse("""
    m (float[1,2,T,4] q, float[1,1,T,4] k, float[T,T] bias) => (float[1,2,T,4] y) {
        y = ai.onnx.preview.FlexAttention <
            score_mod = g (float[1,2,T,T] s) => (float[1,2,T,T] t) { t = Add (s, bias) }
        > (q, k, k)
    }""")
    model.opset_import.add(domain="ai.onnx.preview", version=1)
    q, k, bias = (feeds := feeds_for(model, T=3)).values()
    weights = np.exp(q @ k.swapaxes(2, 3) / 2 + bias)
    actual = run_onnxruntime(onnx_prism.decompose(model, ops=["FlexAttention"]), feeds)
    assert_same_outputs(actual, [weights / weights.sum(3, keepdims=True) @ k], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("first", "second", "alpha"), [(17, 29, 25 / 46), (29, 17, 0.54)])
def test_hamming_window_keeps_its_coefficients(first, second, alpha):
    model = parse("m (int64 n) => (float[N] y) { y = HammingWindow (n) }", first)
    (window,) = run_reference(onnx_prism.decompose(model, opset=second), {"n": np.array(8)})
    assert window[0] == pytest.approx(2 * alpha - 1, rel=1e-5)


@pytest.mark.parametrize("rows", [3, 2000], ids=["in the program", "left in the file"])
@pytest.mark.parametrize(("opset", "stored"), [(13, "INT8"), (23, "INT4")])
def test_four_bit_weights_are_widened_only_for_older_opsets(rows, opset, stored):
    random = np.random.default_rng(0)
    codes, zeros = (random.integers(-8, 8, (rows, width)).astype(ml_dtypes.int4) for width in (32, 2))
    sample = Sample(
        "DequantizeLinear", [codes, normal(random, rows, 2), zeros], {"block_size": 16}, 21, constants=(0, 2)
    )
    model = sample.model()
    decomposed = onnx_prism.decompose(model, opset=opset)
    assert {onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in decomposed.graph.initializer} == {stored}
    assert_same_outputs(run_onnxruntime(decomposed, sample.feeds()), run_onnxruntime(model, sample.feeds()), rtol=0)


def test_compiled_attention_tells_the_forms_of_its_mask_apart_at_run_time():
    """Whether the mask also has starts follows from a comparison of dynamic sizes."""
    random, attributes = np.random.default_rng(0), {"num_heads": 2}
    for mask in [3, 2], [3, 2, 1, 0]:
        inputs = [normal(random, 2, 3, 5), normal(random, 5, 24), normal(random, 24), np.array(mask, "i4")]
        sample = Sample("Attention", inputs, attributes, domain="com.microsoft", constants=(1, 2), is_dynamic=True)
        model, feeds = sample.model(), sample.feeds()
        assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-4, atol=1e-5)


def test_compiled_bias_is_large_enough_to_stay_out_of_the_program():
    random = np.random.default_rng(0)
    sample = Sample("BiasGelu", [normal(random, 2, 2000), normal(random, 2000)], domain="com.microsoft", constants=(1,))
    model, feeds = sample.model(), sample.feeds()
    assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-4, atol=1e-6)


def test_compiled_directions_keep_their_outputs_apart():
    model = parse(STACKED_LSTM)
    for steps, batch in (1, 1), (7, 3):
        feeds = feeds_for(model, T=steps, B=batch)
        assert_same_outputs(compiled(model).run(feeds), run_onnxruntime(model, feeds), rtol=1e-4, atol=1e-6)
