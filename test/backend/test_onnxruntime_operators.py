"""onnxruntime's private inference operators: their schemas, and the graphs that its optimisers write."""

import inspect
from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import onnx_prism
from prism_passes.dialect.attributes import python_value
from prism_passes.rewrite.rule import all_rules
from support import MODELS, assert_same_outputs, operators_in, run_onnxruntime

RULES = [rule for rule in all_rules() if ".onnxruntime_" in rule.binding.function.__module__]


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
    feeds = {info.name: np.load(MODELS / f"{name}.npz")[info.name] for info in session.get_inputs()}
    assert_same_outputs(run_onnxruntime(decomposed, feeds), session.run(None, feeds), rtol=1e-4, atol=1e-5)
