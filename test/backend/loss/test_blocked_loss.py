"""The last product, the loss and their gradients, a block of rows at a time."""

import copy
import warnings

import numpy as np
import onnx
import pytest

import onnx_prism
from support import (
    MODELS,
    assert_close,
    assert_same_outputs,
    compiled,
    lowered_text,
    parse,
    run_onnxruntime,
)
from support.exports import (
    assert_same_gradient,
    recorded,
    session_of,
)

HEADS = {
    "matmul": "z = MatMul(h, w)",
    "biased": "p = MatMul(h, w)  z = Add(b, p)",
    "tied": "u = Transpose(e)  z = MatMul(h, u)",
    "gemm": "rows = Flatten<axis = 2>(h)  z = Gemm<transB = 1>(rows, e, b)",
}


def language_model(head, classes=5, element="float", attributes="", outputs="", labels="t"):
    text = f"""g ({element}[n, s, 3] h, {element}[3, {classes}] w, {element}[{classes}, 3] e, {element}[{classes}] b,
                  {element}[{classes}] weights, int64[m] t) => ({element} loss{outputs})
    <int64[2] flat = {{-1, {classes}}}> {{
        {HEADS[head]}  scores = Reshape(z, flat)
        loss = SoftmaxCrossEntropyLoss<ignore_index = -100{attributes}>(scores, {labels})
    }}"""
    return parse(text)


def feeds_for(batch, length, classes=5, dtype="f4"):
    random = np.random.default_rng(0)
    shapes = {"h": (batch, length, 3), "w": (3, classes), "e": (classes, 3), "b": classes}
    feeds = {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    labels = np.where(np.arange(batch * length) % 4 == 2, -100, random.integers(0, classes, batch * length))
    return feeds | {"weights": random.uniform(0.5, 2, classes).astype(dtype), "t": labels}


def widest_outside_the_loop(model, feeds):
    """The most elements in any float value of the main graph."""
    probed = copy.deepcopy(model)
    del probed.graph.output[:]
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output)
    return max(array.size for array in run_onnxruntime(probed, feeds))


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize(
    ("head", "options", "rtol"),
    [
        *((head, {}, 1e-5) for head in HEADS),
        ("biased", {"attributes": ', reduction = "sum"', "labels": "t, weights"}, 1e-5),
        ("tied", {"element": "double", "labels": "t, weights"}, 1e-12),
        ("gemm", {"element": "float16"}, 1e-2),
    ],
)
def test_same_results(head, options, rtol, with_gradients):
    model = language_model(head, 40, **options)
    model = onnx_prism.grad(model, wrt="*") if with_gradients else onnx_prism.decompose(model)
    with warnings.catch_warnings(action="error"):
        blocked = onnx_prism.decompose(model, block_logits=4)
    onnx.checker.check_model(blocked, full_check=True)
    dtype = {"double": "f8", "float16": "f2"}.get(options.get("element"), "f4")
    for batch, length in (3, 7), (2, 4), (1, 1):
        feeds = feeds_for(batch, length, 40, dtype)
        assert_same_outputs(run_onnxruntime(blocked, feeds), run_onnxruntime(model, feeds), rtol=rtol, atol=rtol)
    assert widest_outside_the_loop(blocked, feeds_for(3, 7, 40, dtype)) < 3 * 7 * 40


@pytest.mark.parametrize("name", ["bert_legacy", "gpt2_dynamo", "llama_dynamo", "mlp_legacy"])
def test_exported_models(prism, name):
    assert prism("grad", MODELS / f"{name}.onnx", "-o", "whole.onnx").status == 0
    status, _, said = prism("decompose", "whole.onnx", "-o", "blocked.onnx", "--block-logits", "2")
    assert status == 0 and "not computed in blocks" not in said
    whole, blocked = (session_of(onnx.load(file))(recorded(name)) for file in ("whole.onnx", "blocked.onnx"))
    for output, expected in whole.items():
        assert_same_gradient(blocked[output], expected)


def test_logits_that_are_needed_whole_stay():
    with pytest.warns(UserWarning, match="not computed in blocks: its scores are an output"):
        model = onnx_prism.decompose(language_model("matmul", outputs=", float[n, s, 5] z"), block_logits=4)
    assert "Loop" not in {node.op_type for node in model.graph.node}


def test_compile_blocks_many_classes_by_itself():
    classes = 8200
    model = onnx_prism.grad(language_model("gemm", classes, attributes=', reduction = "sum"'), wrt="*")
    assert "scf.while" in lowered_text(model)
    assert "flow.dispatch @kernels::@cross_entropy_gradient" in lowered_text(model)
    for batch, length in (7, 151), (1, 3):
        feeds = feeds_for(batch, length, classes)
        for actual, expected in zip(compiled(model).run(feeds), run_onnxruntime(model, feeds), strict=True):
            assert_close(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())
    assert not any(result.any() for result in compiled(model).run(feeds_for(0, 3, classes)))
    with pytest.raises(onnx_prism.Error, match="outside"):
        compiled(model).run(feeds | {"t": np.array([0, classes, 1])})
    with pytest.raises(onnx_prism.Error, match=r"loss.*does not hold the same number of elements"):
        compiled(model).run(feeds | {"t": np.zeros(4, "i8")})
