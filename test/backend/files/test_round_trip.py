"""Import and export, as ONNX and as text."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_prism
from onnx_prism.io.model_files import Source
from prism_passes.analysis.propagation import analyze
from prism_passes.dialect.types import spell
from support import (
    MODELS,
    NLL,
    ONNX_MLIR_TEXT,
    SCE,
    assert_same_outputs,
    declare,
    model_of,
    onnx_cases,
    operators_in,
    run_onnxruntime,
    run_reference,
)
from support.exports import (
    recorded_feeds,
)
from support.text import through_text


def test_a_model_without_a_loss_comes_back_equal():
    untouched = {name: case.model for name, case in onnx_cases().items() if not {SCE, NLL} & operators_in(case.model)}
    assert len(untouched) > 1000
    assert [name for name, model in untouched.items() if onnx_prism.decompose(model) != model] == []


@pytest.mark.slow
def test_every_operator_survives_inference_and_text():
    def meaning(nodes):
        return [
            (node.op_type, node.domain, len([*filter(None, node.input)]), sorted(a.name for a in node.attribute))
            for node in nodes
            if node.op_type != "Constant"
        ]

    for name, case in onnx_cases().items():
        analyze(Source.open(case.model).program())
        restored = through_text(case.model)
        assert meaning(restored.graph.node) == meaning(case.model.graph.node), name
        assert [spell(x.type) for x in restored.graph.input] == [spell(x.type) for x in case.model.graph.input], name
        for before, after in zip(
            case.model.graph.node, restored.graph.node[-len(case.model.graph.node) :], strict=True
        ):
            plain = [a for a in before.attribute if a.type not in (a.GRAPH, a.TENSOR)]
            assert all(attribute in after.attribute for attribute in plain), name


@pytest.mark.parametrize("count", [0, 1, 5, 130, 2000])
@pytest.mark.parametrize(
    "code", [code for code in TensorProto.DataType.values() if code], ids=TensorProto.DataType.Name
)
def test_constants_of_every_type_survive_text(code, count):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    numbers = np.arange(count) % 7 - 2.5
    with np.errstate(all="ignore"):
        array = np.array([f'é"\\{n}\n' for n in numbers], object) if dtype.kind == "O" else numbers.astype(dtype)
    if dtype.name in ("float16", "bfloat16", "float32", "float64", "complex64") and count > 4:
        array[:3] = np.nan, -np.inf, -0.0
    takes_any_type = helper.make_node("Anything", ["c"], ["y"], domain="custom")
    model = model_of([takes_any_type], [], [declare("y", dtype, [count])], 28, {"c": array})
    restored = numpy_helper.to_array(through_text(model).graph.node[0].attribute[0].t)
    assert (restored.dtype, restored.shape) == (array.dtype, array.shape)
    assert restored.tolist() == array.tolist() if dtype.kind == "O" else restored.tobytes() == array.tobytes()


@pytest.mark.parametrize("path", sorted(ONNX_MLIR_TEXT.glob("*.mlir")), ids=lambda path: path.stem)
def test_onnx_mlirs_text_computes_what_its_model_does(path):
    original, read = onnx.load(path.with_suffix(".onnx")), Source.open(path).model().proto
    random, feeds = np.random.default_rng(0), {}
    for info in read.graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        shape = [dim.dim_value or 3 for dim in info.type.tensor_type.shape.dim]
        values = np.asarray(random.normal(size=shape) if dtype.kind == "f" else np.ones(shape, int))
        feeds[info.name] = values.astype(str).astype(object) if dtype.kind == "O" else values.astype(dtype)
    # onnx-mlir turns this model's Gelu into the standard's, which equal results show to be right.
    if path.stem == "com_microsoft":
        assert "FusedMatMul" in operators_in(read)
    run = run_reference if path.stem == "cast" else run_onnxruntime
    for actual, expected in zip(run(read, feeds), run(original, feeds), strict=True):
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", ["gpt2_dynamo", "bert_legacy", "seg_dynamo"])
def test_a_whole_model_through_text_keeps_its_opset_and_results(name):
    original = onnx.load(MODELS / f"{name}.onnx")
    restored = through_text(original)
    feeds = recorded_feeds(name)
    assert [entry.version for entry in restored.opset_import] == [entry.version for entry in original.opset_import]
    assert [info.type for info in restored.graph.input] == [info.type for info in original.graph.input]
    assert_same_outputs(run_onnxruntime(restored, feeds), run_onnxruntime(original, feeds), rtol=0)
