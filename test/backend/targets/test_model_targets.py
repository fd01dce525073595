"""Whole exports, taken to each target and to old opsets, against PyTorch's loss."""

import json
import warnings

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.cli.main import main
from support import MODELS, assert_close, operators_in, run_onnxruntime, run_reference
from support.exports import NAMES, check_against_pytorch

GOALS = {
    **{name: {"target": name} for name in ("core", "onnx-mlir", "tensorrt")},
    **{f"opset {number}": {"opset": number} for number in (13, 11, 10)},
}
ADVISED_GOALS = {name: {"target": name} for name in ("coreml", "onnxruntime", "openvino")}


def runner(model):
    """onnxruntime's RotaryEmbedding does not broadcast the cache over the batch, which one export relies on."""
    run = run_reference if "RotaryEmbedding" in operators_in(model) else run_onnxruntime
    return lambda feeds: run(model, feeds)


def assert_fits(model, goal, tmp_path, capsys):
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, tmp_path / "out.onnx")
    flags = [str(part) for name, value in goal.items() for part in (f"--{name}", value)]
    assert main(["check", str(tmp_path / "out.onnx"), "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["supported"], report["unsupported"]


@pytest.mark.parametrize("goal", [*GOALS, *(pytest.param(name, marks=pytest.mark.slow) for name in ADVISED_GOALS)])
@pytest.mark.parametrize("name", NAMES)
def test_with_dynamic_sizes(name, goal, tmp_path, capsys):
    original, options = onnx.load(MODELS / f"{name}.onnx"), (GOALS | ADVISED_GOALS)[goal]
    with warnings.catch_warnings(action="ignore"):
        model = onnx_prism.decompose(original, **options)
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    assert_fits(model, options, tmp_path, capsys)
    check_against_pytorch(name, runner(model))


@pytest.mark.parametrize("target", ["qnn", "rknn"])
@pytest.mark.parametrize("name", NAMES)
def test_with_fixed_sizes(name, target, tmp_path, capsys):
    original = onnx.load(MODELS / f"{name}.onnx")
    with np.load(MODELS / f"{name}.npz") as recorded:
        feeds, loss = {info.name: recorded[info.name] for info in original.graph.input}, recorded["loss"]
    with pytest.raises(onnx_prism.Error, match="needs static shapes; give --input-shape"):
        onnx_prism.decompose(original, target=target)
    with warnings.catch_warnings(action="ignore"):
        model = onnx_prism.decompose(original, target=target, input_shapes={k: x.shape for k, x in feeds.items()})
    assert not {"Shape", "Range", "ConstantOfShape"} & operators_in(model)
    assert_fits(model, {"target": target}, tmp_path, capsys)
    assert_close(runner(model)(feeds)[0], loss, rtol=2e-6)
