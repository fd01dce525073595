"""Each command is a public function, with a keyword for each option."""

import inspect
import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import onnx
import pytest

import onnx_prism
from onnx_prism.cli.main import make_parser
from onnx_prism.rules import decomposition, op
from support import ROOT, parse, run_onnxruntime

CLASSIFIER = ROOT / "examples" / "classifier.onnxtext"
FEEDS = {"features": np.ones((2, 2), np.float32), "labels": np.array([0, 2])}


def unary(call):
    return parse(f"g (float[n] x) => (float[n] y) {{ y = {call} }}")


@pytest.mark.parametrize("name", ["check", "compile", "decompose", "grad", "verify"])
def test_every_option_is_a_keyword(name):
    (command,) = [each for each in make_parser().commands() if each.prog.endswith(f" {name}")]
    options = {action.dest for action in command.arguments()} - {"help", "json"}
    assert options == set(inspect.signature(getattr(onnx_prism, name)).parameters)


def test_check_gives_the_fields_of_the_json(prism):
    printed = json.loads(prism("check", CLASSIFIER, "--target", "core", "--json").printed)
    fit = onnx_prism.check(CLASSIFIER, target="core")
    assert (fit.supported, fit.reachable, fit.unsupported[0].operator) == (False, True, "SoftmaxCrossEntropyLoss")
    assert asdict(fit) == {name: x for name, x in printed.items() if name not in ("format", "warnings", "errors")}


def test_verify_is_true_only_if_they_agree():
    assert onnx_prism.verify(CLASSIFIER, onnx_prism.decompose(CLASSIFIER)).verdict == "agree"
    assert onnx_prism.verify(CLASSIFIER, onnx_prism.compile(CLASSIFIER), inputs=FEEDS)
    report = onnx_prism.verify(unary("Relu(x)"), unary("Abs(x)"))
    assert (bool(report), report.verdict, report.first_difference.operator) == (False, "differ", "Relu")
    assert report.outputs["y"]["problem"]
    assert onnx_prism.verify(unary("Relu(x)"), unary("Abs(x)"), inputs={"x": np.ones(3, np.float32)})


def test_an_inconclusive_verification_is_false():
    report = onnx_prism.verify(unary("local.Unknown(x)"), unary("Abs(x)"))
    assert (bool(report), report.verdict) == (False, "inconclusive")


@pytest.mark.usefixtures("own_rules")
def test_an_output_is_written_only_if_it_verifies(tmp_path):
    result = onnx_prism.decompose(CLASSIFIER, output=tmp_path / "plain.onnx", verify=True)
    assert onnx.load(tmp_path / "plain.onnx").graph.node == result.graph.node
    decomposition("Softsign")(lambda x: op.Tanh(x))
    with pytest.raises(onnx_prism.Error, match="results differ"):
        onnx_prism.decompose(unary("Softsign(x)"), ops=["Softsign"], output=tmp_path / "wrong.onnx", verify=True)
    assert not (tmp_path / "wrong.onnx").exists()


def test_running_a_module_imports_no_compiler(tmp_path):
    onnx_prism.compile(CLASSIFIER, output=tmp_path / "m.vmfb")
    np.savez(tmp_path / "i.npz", **FEEDS)
    program = """import sys, onnx_prism.cli.main
onnx_prism.load("m.vmfb")
assert onnx_prism.cli.main.main(["run", "m.vmfb", "--inputs", "i.npz", "-o", "o.npz"]) == 0
assert not [name for name in sys.modules if name.startswith(("iree.compiler", "prism_passes.rewrite"))]"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    expected = run_onnxruntime(onnx.parser.parse_model(CLASSIFIER.read_text()), FEEDS)[0]
    np.testing.assert_allclose(np.load(tmp_path / "o.npz")["loss"], expected, rtol=1e-5)


@pytest.mark.usefixtures("own_rules")
def test_a_bug_in_a_rule_is_no_refusal():
    decomposition("Typo", domain="local")(lambda x: x.no_such_method())
    with pytest.raises(AttributeError, match="no_such_method"):
        onnx_prism.decompose(unary("local.Typo(x)"), target="core")


def test_an_attribute_of_the_wrong_type_is_refused():
    with pytest.raises(onnx_prism.Error, match="its attribute 'alpha' is of the wrong type"):
        onnx_prism.decompose(unary('com.microsoft.QuickGelu<alpha = "big">(x)'))
