"""`probe`, against a runner with planted faults."""

import tomllib
from pathlib import Path

import pytest

import onnx_prism
from onnx_prism.toolchains.probing import MOST_RUNS
from onnx_prism.toolchains.runner import Runner
from support import parse

FAULTS = "axis,edge,alpha,no-Sin,cpu-Tanh,rank,int64,static"
OPS = "Add,LeakyRelu,Pad,Relu,Sin,Softmax,Tanh"
FIT = {
    "(float[5, 2] x) => (y) { y = Softmax<axis = 1>(x) }": True,
    "(float[5, 2, 9] x) => (y) { y = Softmax<axis = -2>(x) }": False,
    "(float[7] x) => (y) { y = LeakyRelu(x) }": True,
    "(float[7] x) => (y) { y = LeakyRelu<alpha = 0.11>(x) }": False,
    '(float[7] x) => (y) <int64[2] p = {1, 1}> { y = Pad<mode = "reflect">(x, p) }': True,
    '(float[7] x) => (y) <int64[2] p = {1, 1}> { y = Pad<mode = "edge">(x, p) }': False,
    "(float[7] x) => (y) { y = Sin(x) }": False,
    "(int32[7] x) => (y) { y = Add(x, x) }": True,
    "(int64[7] x) => (y) { y = Add(x, x) }": False,
    "(float[1, 2, 1, 2, 1] x) => (y) { y = Relu(x) }": True,
    "(float[1, 2, 1, 2, 1, 2] x) => (y) { y = Relu(x) }": False,
    "(float[n] x) => (y) { y = Relu(x) }": False,
}


def assert_learned(path):
    assert {text: onnx_prism.check(parse(f"g {text}"), target=path).supported for text in FIT} == FIT
    assert tomllib.loads(Path(path).read_text())["fallback"][0]["operators"] == ["Tanh"]


def test_what_is_learned_holds_for_other_calls(prism, chip):
    assert prism("probe", "--on", chip(FAULTS), "-o", "chip.toml", "--ops", OPS).status == 0
    assert_learned("chip.toml")
    assert len(Path("chip.toml").read_text().splitlines()) < 90


def test_an_interrupted_probe_goes_on(prism, chip, monkeypatch):
    whole = onnx_prism.probe(chip(FAULTS), ops=OPS)
    runs, execute, chip.runs = chip.runs, Runner._execute, 0

    def interrupted(*arguments):
        if chip.runs == runs * 2 // 3:
            raise KeyboardInterrupt
        return execute(*arguments)

    options = "probe", "--on", chip(FAULTS), "-o", "chip.toml", "--ops", OPS
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_execute", interrupted)
        assert prism(*options).status == 130 and not Path("chip.toml").exists()
    chip.runs = 0
    assert prism(*options).status == 0 and chip.runs < runs * 2 // 3
    assert Path("chip.toml").read_text() == whole and [path.name for path in Path().iterdir()] == ["chip.toml"]


def test_the_opsets_and_the_precision_are_found(chip):
    fields = tomllib.loads(onnx_prism.probe(chip("old,half"), ops=["Relu"]))
    assert (fields["opsets"], fields["precision"]) == ("7..14", "float16") and "wrong" not in fields


def test_what_the_runs_did_not_settle_counts_against_the_toolchain(tmp_path, chip):
    onnx_prism.probe(chip(FAULTS), ops=OPS, output=(path := tmp_path / "chip.toml"), runs=30)
    assert chip.runs < 60
    assert not any(onnx_prism.check(parse(f"g {text}"), target=path).supported for text in FIT if not FIT[text])


@pytest.mark.parametrize(
    ("ops", "status", "said"), [("Add", 1, "even a lone Relu is refused"), ("Sofmax", 2, "did you mean 'Softmax'?")]
)
def test_mistakes(prism, ops, status, said):
    finished = prism("probe", "--on", "false", "-o", "chip.toml", "--ops", ops)
    assert finished.status == status and said in finished.said and not list(Path().iterdir())


@pytest.mark.slow
def test_every_operator_within_the_runs(tmp_path, chip):
    lacking = [f"no-{kind}" for kind in ("Erf", "Einsum", "GRU", "LSTM", "NonZero", "ScatterND", "TopK", "Trilu")]
    onnx_prism.probe(chip(FAULTS, *lacking), output=(path := tmp_path / "chip.toml"))
    assert chip.runs < MOST_RUNS + 80
    assert_learned(path)
