"""Whole PyTorch exports, against PyTorch's loss at two sizes."""

import onnx
import pytest

import onnx_prism
from support import (
    FORMS,
    MODELS,
    SCE,
    lowered_text,
    operators_in,
    run_onnxruntime,
    slow_unless,
)
from support.exports import NAMES, ONE_OF_EACH, assert_same_loss, check_against_pytorch, plain_runner, recorded_feeds

WITHOUT_CONVOLUTIONS = [name for name in NAMES if name.startswith(("bert", "gpt2", "llama", "mlp"))]


def test_all_models_are_here():
    assert len(NAMES) == 12


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", slow_unless(ONE_OF_EACH[::2], NAMES))
def test_decomposed(prism, name, form):
    assert prism("decompose", MODELS / f"{name}.onnx", "-o", "out.onnx", "--loss-form", form, "--verify").status == 0
    original, decomposed = onnx.load(MODELS / f"{name}.onnx"), onnx.load("out.onnx")
    onnx.checker.check_model(decomposed, full_check=True)
    assert SCE not in operators_in(decomposed)
    assert all(node in decomposed.graph.node for node in original.graph.node if node.op_type != SCE)
    assert (decomposed.graph.input, decomposed.graph.output) == (original.graph.input, original.graph.output)
    check_against_pytorch(name, plain_runner(decomposed))


@pytest.mark.parametrize("name", slow_unless(ONE_OF_EACH[1::2], NAMES))
def test_compiled(name):
    compiled = onnx_prism.compile(MODELS / f"{name}.onnx")
    check_against_pytorch(name, compiled.run)
    one_sample = {key: array[1:2] for key, array in recorded_feeds(name).items()}
    assert_same_loss(compiled.run(one_sample), run_onnxruntime(onnx.load(MODELS / f"{name}.onnx"), one_sample))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", slow_unless(ONE_OF_EACH, WITHOUT_CONVOLUTIONS))
def test_either_form_reaches_the_kernel(name, form):
    original = lowered_text(MODELS / f"{name}.onnx")
    assert "flow.dispatch @kernels::@cross_entropy" in original
    assert lowered_text(onnx_prism.decompose(MODELS / f"{name}.onnx", loss_form=form)) == original
