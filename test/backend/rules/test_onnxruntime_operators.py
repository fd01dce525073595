"""onnxruntime's private inference operators: their schemas, and the graphs that its optimisers write."""

import inspect
from dataclasses import replace
from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import onnx_prism
from prism_passes.dialect.attributes import python_value
from prism_passes.rewrite.rule import all_rules
from samples import codes, normal, samples_of, scales
from support import MODELS, assert_same_outputs, operators_in, parse, run_onnxruntime
from support.exports import recorded_feeds

RULES = [rule for rule in all_rules() if rule.binding.function.__module__.split(".")[-2] == "onnxruntime"]


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_signature_is_the_schema(rule):
    schema, *_ = (each for each in get_all_operator_schema() if each.name == rule.kind and each.domain in rule.domains)
    parameters = inspect.signature(rule.binding.function).parameters.values()
    inputs = [each for each in parameters if each.kind != each.KEYWORD_ONLY]
    optional = [each.option.name == "Optional" for each in schema.inputs]
    if inputs[-1].kind != inputs[-1].VAR_POSITIONAL:
        assert [type(None) in get_args(each.annotation) for each in inputs] == optional
    defaults = {name: value for name, value in rule.binding.defaults.items() if name != "wanted"}
    assert defaults.keys() == schema.attributes.keys()
    for name, attribute in schema.attributes.items():
        assert (defaults[name] is inspect.Parameter.empty) == attribute.required, name
        if (default := onnx.AttributeProto.FromString(attribute._default_value)).type:
            ours = np.float32(defaults[name]) if default.type == default.FLOAT else defaults[name]
            assert ours == python_value(default), name


@pytest.mark.parametrize("name", ["bert_legacy", "gpt2_legacy", "llama_legacy", "resnet_dynamo"])
def test_optimised_model_becomes_standard(name, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = onnxruntime.InferenceSession(MODELS / f"{name}.onnx", options)
    optimised, private = onnx.load(options.optimized_model_filepath), {rule.kind for rule in RULES}
    assert operators_in(optimised) & private
    decomposed = onnx_prism.decompose(optimised)
    assert all(onnx.defs.has(node.op_type, node.domain) for node in decomposed.graph.node)
    feeds = recorded_feeds(name)
    assert_same_outputs(run_onnxruntime(decomposed, feeds), session.run(None, feeds), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "changed_inputs", "attributes", "reason"),
    [
        ("GroupQueryAttention", {}, {"local_window_size": 0}, "hides every key"),
        ("GroupQueryAttention", {14: np.ones(32, "f4")}, {}, "q_norm_weight and k_norm_weight go together"),
        ("GroupQueryAttention", {4: None}, {}, "past_key and past_value go together"),
        ("MultiHeadAttention", {6: np.ones((2, 2, 1, 4), "f4")}, {}, "past_key and past_value go together"),
    ],
)
def test_what_a_rule_would_have_to_ignore_is_refused(kind, changed_inputs, attributes, reason):
    sample = samples_of(kind)[0]
    by_position = dict(enumerate(sample.inputs)) | changed_inputs
    inputs = [by_position.get(index) for index in range(max(by_position) + 1)]
    model = replace(sample, inputs=inputs, attributes=sample.attributes | attributes).model()
    with pytest.raises(onnx_prism.Error, match=reason):
        onnx_prism.decompose(model, ops=[kind])


DECODER = """
m (int64[B,S] ids, int64[B,T] mask, float[B,1,P,16] past_key, float[B,1,P,16] past_value,
   uint8[9,16] table, float[9,2] table_scales, uint8[64,2,8] qkv, float[64,2] qkv_scales,
   float[32] gamma, float[20,8] cos, float[20,8] sin)
=> (float[B,S,32] y, float[B,1,T,16] key, float[B,1,T,16] value) {
    one = Constant <value = int64[1] {1}> ()
    counts = ReduceSum (mask, one)
    last = Sub (counts, one)
    seqlens = Cast <to = 6> (last)
    length = Shape <start = 1> (mask)
    total = Cast <to = 6> (length)
    x = com.microsoft.GatherBlockQuantized <block_size = 16> (table, ids, table_scales)
    normed = SimplifiedLayerNormalization (x, gamma)
    packed = com.microsoft.MatMulNBits <K = 32, N = 64, block_size = 16, bits = 4> (normed, qkv, qkv_scales)
    attended, key, value = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (
        packed, , , past_key, past_value, seqlens, total, cos, sin)
    y = com.microsoft.SkipSimplifiedLayerNormalization (attended, x, gamma)
}"""


@pytest.mark.parametrize("options", [{}, {"target": "core", "opset": 11}], ids=str)
def test_decoder_reads_a_prompt_and_generates(options):
    """Laid out as onnxruntime's builder of language models does, with no declared types between the operators."""
    model, random = parse(DECODER), np.random.default_rng(0)
    decomposed = onnx_prism.decompose(model, **options)
    assert all(onnx.defs.has(node.op_type, node.domain) for node in decomposed.graph.node)
    feeds = {"table": codes(random, 9, 16), "table_scales": scales(random, 9, 2), "gamma": normal(random, 32)}
    feeds |= {"qkv": codes(random, 64, 2, 8), "qkv_scales": scales(random, 64, 2)}
    feeds |= {"cos": normal(random, 20, 8), "sin": normal(random, 20, 8)}
    cache = [np.zeros((2, 1, 0, 16), "f4")] * 2
    for tokens in 4, 1, 1:
        mask = np.ones((2, cache[0].shape[2] + tokens), "i8")
        feeds |= {"ids": random.integers(0, 9, (2, tokens)), "mask": mask, "past_key": cache[0], "past_value": cache[1]}
        _, *cache = expected = run_onnxruntime(model, feeds)
        assert_same_outputs(run_onnxruntime(decomposed, feeds), expected, rtol=1e-4, atol=1e-5)
