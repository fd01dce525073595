"""Whole exports, taken to each target and to old opsets, against PyTorch's loss."""

import json
import warnings

import onnx
import pytest

import onnx_prism
from support import (
    MODELS,
    operators_in,
    slow_unless,
)
from support.exports import (
    NAMES,
    ONE_OF_EACH,
    assert_same_loss,
    check_against_pytorch,
    plain_runner,
    recorded,
    recorded_feeds,
)

GOALS = {
    **{name: {"target": name} for name in ("core", "onnx-mlir", "tensorrt")},
    **{f"opset {number}": {"opset": number} for number in (13, 11, 10)},
}
ADVISED_GOALS = {name: {"target": name} for name in ("coreml", "onnxruntime", "openvino")}
TRANSFORMERS = ("bert", "gpt2", "llama")


def assert_fits(prism, model, goal):
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, "out.onnx")
    flags = [part for name, value in goal.items() for part in (f"--{name}", value)]
    status, printed, _ = prism("check", "out.onnx", "--json", *flags)
    assert status == 0 and json.loads(printed)["supported"], printed


@pytest.mark.parametrize("goal", slow_unless(GOALS, GOALS | ADVISED_GOALS))
@pytest.mark.parametrize("name", slow_unless(ONE_OF_EACH[1::2], NAMES))
def test_with_dynamic_sizes(request, prism, name, goal):
    if goal == "coreml" and name.startswith(TRANSFORMERS):
        cause = "positions of a dynamic length need Range, which Core ML lacks"
        request.applymarker(pytest.mark.xfail(reason=cause, raises=onnx_prism.Error))
    original, options = onnx.load(MODELS / f"{name}.onnx"), (GOALS | ADVISED_GOALS)[goal]
    with warnings.catch_warnings(action="ignore"):
        model = onnx_prism.decompose(original, **options)
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    assert_fits(prism, model, options)
    check_against_pytorch(name, plain_runner(model))


@pytest.mark.parametrize("target", ["qnn", "rknn"])
@pytest.mark.parametrize("name", slow_unless(ONE_OF_EACH[1::2], NAMES))
def test_with_fixed_sizes(prism, name, target):
    original, feeds = onnx.load(MODELS / f"{name}.onnx"), recorded_feeds(name)
    with pytest.raises(onnx_prism.Error, match="needs static shapes; give --input-shape"):
        onnx_prism.decompose(original, target=target)
    with warnings.catch_warnings(action="ignore"):
        model = onnx_prism.decompose(original, target=target, input_shapes={k: x.shape for k, x in feeds.items()})
    assert not {"Shape", "Range", "ConstantOfShape"} & operators_in(model)
    assert_fits(prism, model, {"target": target})
    assert_same_loss(plain_runner(model)(feeds)[0], recorded(name)["loss"])
