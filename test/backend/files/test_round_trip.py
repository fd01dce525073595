"""Import and export, as ONNX and as text."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_prism
from onnx_prism.model_files import Source
from prism_passes.dialect.text import print_program
from prism_passes.dialect.types import spell
from prism_passes.transforms.shape_inference import infer_shapes
from support import (
    MODELS,
    NLL,
    ROOT,
    SCE,
    assert_same_outputs,
    declare,
    loss_model,
    model_of,
    onnx_cases,
    operators_in,
    parse,
    run_onnxruntime,
    run_reference,
)

ONNX_MLIR_TEXT = ROOT / "test" / "onnx-mlir-text"


def through_text(model):
    return Source("model.mlir", print_program(Source.open(model).program())).model().proto


def test_a_model_without_a_loss_comes_back_equal():
    untouched = {name: case.model for name, case in onnx_cases().items() if not {SCE, NLL} & operators_in(case.model)}
    assert len(untouched) > 1000
    assert [name for name, model in untouched.items() if onnx_prism.decompose(model) != model] == []


def test_every_operator_survives_inference_and_text():
    def meaning(nodes):
        return [
            (node.op_type, node.domain, len([*filter(None, node.input)]), sorted(a.name for a in node.attribute))
            for node in nodes
            if node.op_type != "Constant"
        ]

    for name, case in onnx_cases().items():
        infer_shapes(Source.open(case.model).program())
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
    model = model_of([helper.make_node("Identity", ["c"], ["y"])], [], [declare("y", dtype, [count])], 28, {"c": array})
    model.graph.node[0].op_type, model.graph.node[0].domain = "Anything", "custom"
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
    if (
        path.stem == "com_microsoft"
    ):  # onnx-mlir turns its Gelu into the standard's, which equal results show to be right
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
    with np.load(MODELS / f"{name}.npz") as recorded:
        feeds = {info.name: recorded[info.name] for info in original.graph.input}
    assert [entry.version for entry in restored.opset_import] == [entry.version for entry in original.opset_import]
    assert [info.type for info in restored.graph.input] == [info.type for info in original.graph.input]
    assert_same_outputs(run_onnxruntime(restored, feeds), run_onnxruntime(original, feeds), rtol=0)


def test_the_given_model_is_not_modified_and_new_nodes_say_where_they_came_from():
    model = loss_model(["N", 5], weighted=True)
    model.graph.node[0].metadata_props.add(key="source", value="train.py:7")
    before = model.SerializeToString()
    decomposed = onnx_prism.decompose(model)
    assert model.SerializeToString() == before
    computing = [node for node in decomposed.graph.node if node.op_type != "Constant"]
    assert all(node.name.startswith("the_loss/") and node.metadata_props[0].value == "train.py:7" for node in computing)
    assert len({node.name for node in computing}) == len(computing)


def test_new_names_avoid_the_models_own():
    model = parse("""g (float[2,3] x, int64[2] t) => (float loss, float[2,3] y) {
        [a] loss = SoftmaxCrossEntropyLoss(x, t)
        ["a/LogSoftmax"] "a/LogSoftmax_output" = Relu(x)
        [b] "a/LogSoftmax_1_output" = Neg("a/LogSoftmax_output")
        y = Abs("a/LogSoftmax_1_output")
    }""")
    feeds = {"x": np.arange(6, dtype="f4").reshape(2, 3), "t": np.array([0, 2])}
    assert_same_outputs(run_onnxruntime(onnx_prism.decompose(model), feeds), run_onnxruntime(model, feeds), rtol=1e-6)


def test_an_input_with_a_default_stays_overridable():
    model = loss_model([2, 3], weighted=True, reduction="sum")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(3, "f4"), "w"))
    feeds = {"x": np.zeros((2, 3), "f4"), "t": np.array([0, 2])}
    decomposed = onnx_prism.decompose(model)
    np.testing.assert_allclose(run_onnxruntime(decomposed, feeds), 2 * np.log(3), rtol=1e-6)
    np.testing.assert_allclose(
        run_onnxruntime(decomposed, feeds | {"w": np.full(3, 2, "f4")}), 4 * np.log(3), rtol=1e-6
    )
    np.testing.assert_allclose(onnx_prism.compile(model).run(feeds), 2 * np.log(3), rtol=1e-6)


def test_a_private_operator_stays_with_a_warning_and_the_loss_after_it_goes():
    model = parse("""g (float[2,2] x, int64[2] t) => (float loss) {
        [act] h = com.microsoft.Inverse(x)
        loss = SoftmaxCrossEntropyLoss(h, t)
    }""")
    with pytest.warns(UserWarning, match="'act'.*Inverse.*stays"):
        decomposed = onnx_prism.decompose(model)
    feeds = {"x": np.arange(4, dtype="f4").reshape(2, 2), "t": np.array([0, 1])}
    assert SCE not in operators_in(decomposed)
    assert_same_outputs(run_onnxruntime(decomposed, feeds), run_onnxruntime(model, feeds), rtol=1e-6)
