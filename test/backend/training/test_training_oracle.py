"""The decompositions of onnxruntime's training operators, against its own kernels. Run by `tools/dev.py oracle`."""

import os
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnx_prism
import prism_passes.rules  # noqa: F401
from prism_passes.rewrite.rule import all_rules
from samples import samples_of
from samples.onnxruntime_training import NOT_AS_IN_THE_ORACLE
from support import FORMS, ROOT, assert_same_outputs, declare, run_onnxruntime
from support.opinions import as_exported

pytestmark = pytest.mark.oracle

WITHOUT_A_CPU_KERNEL = {"ATen", "ConvTransposeGrad", "NegativeLogLikelihoodLossInternal", "ResizeGrad", "nll_loss"}
KINDS = {rule.kind for rule in all_rules() if ".training." in rule.binding.function.__module__}
IGNORED_BY_THE_ORACLE = {
    "AveragePoolGrad": ("auto_pad", "dilations"),
    "ConvGrad": ("auto_pad",),
    "MaxPoolGrad": ("storage_order",),
}
NEWEST_IN_THE_ORACLE = 18


def is_ordinary(sample):
    is_read = not any(map(sample.attributes.get, IGNORED_BY_THE_ORACLE.get(sample.kind, ())))
    return is_read and sample.label != NOT_AS_IN_THE_ORACLE and all(x.dtype != "f8" for x in sample.feeds().values())


def typed_model(sample):
    """Some of the oracle's operators infer no shapes, and read them from the graph."""
    model = replace(sample, opset=min(sample.opset, NEWEST_IN_THE_ORACLE)).model()
    model.opset_import[0].version = min(model.opset_import[0].version, NEWEST_IN_THE_ORACLE)
    for info, result in zip(
        model.graph.output, run_onnxruntime(onnx_prism.decompose(model), sample.feeds()), strict=False
    ):
        info.CopyFrom(declare(info.name, result.dtype, result.shape))
    return model


@pytest.mark.parametrize("kind", sorted(KINDS - WITHOUT_A_CPU_KERNEL))
def test_agrees_with_the_training_kernel(kind, tmp_path):
    samples = list(map(as_exported, filter(is_ordinary, samples_of(kind))))
    assert samples
    for index, sample in enumerate(samples):
        onnx.save(typed_model(sample), tmp_path / f"{index}.onnx")
        np.savez(tmp_path / f"{index}.npz", **sample.feeds())
    subprocess.run([os.environ["ORACLE_PYTHON"], ROOT / "test/backend/support/oracle_runner.py", tmp_path], check=True)
    assert not [f"{samples[int(path.stem)]}: {path.read_text()}" for path in tmp_path.glob("*.error")]
    for index, sample in enumerate(samples):
        expected = list(np.load(tmp_path / f"{index}.out.npz").values())
        for form in FORMS:
            actual = run_onnxruntime(onnx_prism.decompose(typed_model(sample), loss_form=form), sample.feeds())
            assert_same_outputs(actual[: len(expected)], expected, rtol=1e-4, atol=1e-5)
