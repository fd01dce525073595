"""Whole PyTorch exports, against PyTorch's loss at two sizes."""

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.cli.main import main
from support import FORMS, MODELS, SCE, assert_close, lowered_text, operators_in, run_onnxruntime, run_reference
from support.exports import NAMES, check_against_pytorch

COMPILED = [name for name in NAMES if name.startswith(("bert", "gpt2", "llama", "mlp"))]
ONE_OF_EACH = ("bert_legacy", "gpt2_dynamo", "llama_dynamo", "mlp_legacy", "resnet_dynamo", "seg_legacy")


def test_all_models_are_here():
    assert len(NAMES) == 12


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", NAMES)
def test_decomposed(name, form, tmp_path):
    output = tmp_path / "out.onnx"
    assert main(["decompose", str(MODELS / f"{name}.onnx"), "-o", str(output), "--loss-form", form, "--verify"]) == 0
    original, decomposed = onnx.load(MODELS / f"{name}.onnx"), onnx.load(output)
    onnx.checker.check_model(decomposed, full_check=True)
    assert SCE not in operators_in(decomposed)
    assert all(node in decomposed.graph.node for node in original.graph.node if node.op_type != SCE)
    assert (decomposed.graph.input, decomposed.graph.output) == (original.graph.input, original.graph.output)
    # onnxruntime's RotaryEmbedding does not broadcast the cache over the batch, which this export relies on.
    run = run_reference if name == "llama_dynamo" else run_onnxruntime
    check_against_pytorch(name, lambda feeds: run(decomposed, feeds))


@pytest.mark.parametrize("name", [n if n in ONE_OF_EACH else pytest.param(n, marks=pytest.mark.slow) for n in NAMES])
def test_compiled(name):
    compiled = onnx_prism.compile(MODELS / f"{name}.onnx")
    check_against_pytorch(name, compiled.run)
    with np.load(MODELS / f"{name}.npz") as recorded:
        one_sample = {key: recorded[key][1:2] for key in compiled.input_names}
    assert_close(compiled.run(one_sample), run_onnxruntime(onnx.load(MODELS / f"{name}.onnx"), one_sample), rtol=2e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", COMPILED)
def test_either_form_reaches_the_kernel(name, form):
    original = lowered_text(MODELS / f"{name}.onnx")
    assert "flow.dispatch @cross_entropy" in original
    assert lowered_text(onnx_prism.decompose(MODELS / f"{name}.onnx", loss_form=form)) == original
