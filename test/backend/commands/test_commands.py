"""`onnx-prism` as a user runs it: files, formats, messages and exit statuses."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from support import BFLOAT16, MODELS, assert_close, loss_model, parse
from support.exports import (
    recorded,
)

MLP = MODELS / "mlp_dynamo.onnx"
RECORDED = recorded("mlp_dynamo")


def test_decompose_compile_run(prism):
    assert prism("decompose", MLP, "-o", "plain.onnx", "--verify")[0] == 0
    assert prism("compile", "plain.onnx", "-o", "plain.vmfb", "--verify")[0] == 0
    assert prism("verify", MLP, "plain.vmfb")[0] == 0
    assert prism("run", "plain.vmfb", "--inputs", MLP.with_suffix(".npz"), "-o", "out.npz")[0] == 0
    assert_close(np.load("out.npz")["loss"], RECORDED["loss"], rtol=1e-6)
    status, printed, _ = prism("run", "plain.vmfb", "--inputs", MLP.with_suffix(".npz"))
    assert status == 0
    assert_close(float(printed.split()[-1]), RECORDED["loss"], rtol=1e-6)

    np.savez("stray.npz", x=RECORDED["x"], labels=RECORDED["labels"] + 5)
    status, _, message = prism("run", "plain.vmfb", "--inputs", "stray.npz")
    assert status == 1 and message.startswith("plain.vmfb: error: node") and "outside the classes" in message


def test_an_input_that_became_a_constant_is_not_silently_ignored(prism):
    onnx.save(parse("g (float[1] x, float[1] w = {1}) => (float[1] y) { y = Mul(x, w) }"), "m.onnx")
    np.savez("in.npz", x=np.ones(1, "f4"), w=np.full(1, 5, "f4"))
    status, _, message = prism("run", "m.onnx", "--inputs", "in.npz")
    assert status == 1 and "'w' was compiled as its default" in message


def test_bfloat16_in_npz_files(prism):
    onnx.save(loss_model([1, 4], BFLOAT16), "half.onnx")
    np.savez("in.npz", x=np.zeros((1, 4), BFLOAT16), t=np.array([0]))
    assert prism("run", "half.onnx", "--inputs", "in.npz", "-o", "out.npz")[0] == 0
    assert np.load("out.npz")["loss"].view(BFLOAT16) == np.array(np.log(4), BFLOAT16)


@pytest.mark.parametrize(
    "command", [["decompose", "-o", "out.onnx"], ["compile", "-o", "out.vmfb"]], ids=lambda c: c[0]
)
def test_a_failed_verification_writes_nothing(prism, tmp_path, command):
    onnx.save(loss_model([1, 3]), "m.onnx")
    # onnxruntime counts a negative label from the end; we do not.
    np.savez("in.npz", x=np.ones((1, 3), "f4"), t=np.array([-1]))
    (tmp_path / command[-1]).write_text("earlier")
    status, _, message = prism(*command, "m.onnx", "--verify", "--inputs", "in.npz")
    assert status == 1 and "results differ" in message
    assert (tmp_path / command[-1]).read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["decompose", MLP], "required"),
        (["decompose", "absent.onnx", "-o", "out.onnx"], "cannot read absent.onnx"),
        (["decompose", MLP, "-o", "absent/out.onnx"], "folder does not exist"),
        (["decompose", MLP, "-o", "."], "cannot write"),
        (["decompose", MLP, "-o", "-"], "the name of a file"),
        (["decompose", MLP, "-o", "out.onnx", "--ops", "gemm"], "did you mean 'Gemm'"),
        (["decompose", MLP, "-o", "out.onnx", "--loss-form", "dense"], "invalid choice"),
        (["decompose", MLP, "-o", "out.onnx", "--rtol", "1"], "need --verify"),
        (["verify", MLP, MLP, "--rtol", "nan"], "not a number"),
        (["compile", MLP, "-o", "out.onnx"], ".vmfb"),
    ],
)
def test_a_bad_command_line_exits_with_2(prism, arguments, cause):
    status, _, message = prism(*arguments)
    assert status == 2 and cause in message


def test_help_imports_nothing_heavy():
    program = "import sys, onnx_prism.cli.main; print({'numpy', 'onnx', 'iree'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
