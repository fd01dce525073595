"""Runners as processes, and `verify --on`."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.toolchains.runner import SHIPPED
from prism_passes.targets.files import shipped_names
from support import operators_in, parse, run_named

CHAIN = parse("""g (float[2, 3, 4] x) => (float[2, 3, 4] y) <float two = {2}> {
    [first] a = Softmax<axis = -1>(x)  [scale] b = Mul(a, x)  [flip] c = Neg(b)  [clip] d = Relu(c)
    [middle] e = Softmax<axis = 1>(d)  [wave] f = Sin(e)  [last] y = Mul(f, two)
}""")


@pytest.fixture(autouse=True)
def _model(prism):
    onnx.save(CHAIN, "m.onnx")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("axis", "node 'middle' (Softmax) is computed wrongly"),
        ("no-Sin", "node 'wave' (Sin) is refused"),
        ("axis,no-Sin", "node 'middle' (Softmax) is computed wrongly"),
        ("pair", "node 'clip' (Relu) is computed wrongly, after node 'flip' (Neg)"),
        ("old", "even a lone Relu of opset 18 fails"),
    ],
)
def test_the_first_node_at_fault_is_named(prism, chip, fault, said):
    finished = prism("verify", "m.onnx", "m.onnx", "--on", chip(fault))
    assert finished.status == 1 and said in finished.said


def test_a_fallback_agrees_and_is_named(prism, chip):
    finished = prism("verify", "m.onnx", "m.onnx", "--on", chip("cpu-Sin"), "--json")
    report = json.loads(finished.printed)["verification"]
    assert finished.status == 0 and report["verdict"] == "agree"
    assert report["fallback"] == "node 'wave' (Sin) is left on the CPU" and report["first_difference"]["node"] == "wave"


def test_rounding_is_no_fault_at_the_stated_precision(chip):
    assert onnx_prism.verify(CHAIN, CHAIN, on=chip("half"))
    assert not onnx_prism.verify(CHAIN, CHAIN, on=chip("half", "axis"))
    assert not onnx_prism.verify(CHAIN, CHAIN, on=chip("silent-half"), rtol=1e-5)


def test_an_input_may_be_rounded_across_a_step(chip):
    model = parse("g (float[2] x) => (float[2] y) { y = Floor(x) }")
    assert onnx_prism.verify(model, model, on=chip("half"), inputs={"x": np.array([0.9999, 2.5], "f4")})


def test_a_wrong_rewrite_is_not_blamed_on_the_toolchain(chip):
    other = onnx.ModelProto.FromString(CHAIN.SerializeToString())
    other.graph.node[5].op_type = "Cos"
    report = onnx_prism.verify(CHAIN, other, on=chip("none"))
    assert not report and report.first_difference.notes()[0].startswith("the values first part at node 'wave'")


def test_the_reproducer_is_small_and_fails_alone(prism, chip):
    assert prism("verify", "m.onnx", "m.onnx", "--on", chip("pair"), "--reproducer", "bug.onnx").status == 1
    onnx.checker.check_model(bug := onnx.load("bug.onnx"), full_check=True)
    assert operators_in(bug) == {"Neg", "Relu"}
    arrays = np.load("bug.inputs.npz")
    np.testing.assert_array_equal(run_named(bug, b=arrays["b"])["d"], arrays["d"])
    assert prism("verify", "bug.onnx", "bug.onnx", "--on", chip("pair"), "--inputs", "bug.inputs.npz").status == 1
    assert prism("verify", "m.onnx", "m.onnx", "--on", chip("pair"), "--reproducer", "m.onnx").status == 2


@pytest.mark.parametrize(("fault", "said"), [("crash-Sin", "it crashed (Aborted)"), ("hang-Sin", "did not end within")])
def test_a_crash_or_a_hang_is_a_refusal(command, fault, said):
    model = parse("g (float[2] x) => (float[2] y) { [wave] y = Sin(x) }")
    report = onnx_prism.verify(model, model, on=command(fault), time_limit=5, inputs={"x": np.ones(2, "f4")})
    assert not report and said in report.failure and report.first_difference.node == "wave"


def test_a_shipped_runner_runs_models_and_survives_a_refusal():
    assert onnx_prism.verify(CHAIN, CHAIN, on="onnxruntime", python=sys.executable)
    double = parse("g (double[2] x) => (double[2] y) { a = Neg(x)  [lacking] y = Erf(a) }")
    assert onnx_prism.verify(double, double, on="onnxruntime").first_difference.node == "lacking"


def test_a_command_is_given_to_no_shell(prism, command):
    assert prism("verify", "m.onnx", "m.onnx", "--on", f"{command('none')};touch${{IFS}}made").status == 0
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--on", "rknn"], "rknn-env/bin/pip install --no-deps rknn-toolkit2"),
        (["--on", "qnm"], "did you mean 'qnn'?"),
        (["--on", "'open"], "no closing quotation"),
        (["--on", "m.onnx"], "put its interpreter in front"),
        (["--on", "tvm", "--python", "nowhere"], "there is no interpreter 'nowhere'"),
        (["--python", sys.executable], "need --on"),
        (["--reproducer", "bug.onnx"], "needs --on"),
    ],
)
def test_a_runner_that_cannot_start_gets_a_remedy(prism, options, said):
    finished = prism("verify", "m.onnx", "m.onnx", *options)
    assert finished.status == 2 and said in finished.said


def test_a_runner_that_writes_nothing_has_refused(prism):
    assert "wrote no arrays" in prism("verify", "m.onnx", "m.onnx", "--on", "true").said


def test_each_shipped_runner_has_a_script_and_a_target():
    folder = Path(onnx_prism.toolchains.__file__).with_name("runners")
    assert {path.stem[3:].replace("_", "-") for path in folder.glob("on_*.py")} == SHIPPED.keys() <= {*shipped_names()}


def test_a_runner_that_crashes_leaves_no_copy_of_the_model(tmp_path, monkeypatch):
    (shared := tmp_path / "shared").mkdir()
    monkeypatch.setenv("TMPDIR", str(shared))
    script = "import os, shutil, sys, tempfile; shutil.copy(sys.argv[1], tempfile.mkdtemp()); os.abort()"
    model = parse("g (float[2] x) => (float[2] y) { y = Sin(x) }")
    assert "crashed" in onnx_prism.verify(model, model, on=[sys.executable, "-c", script]).failure
    assert not list(shared.iterdir())
