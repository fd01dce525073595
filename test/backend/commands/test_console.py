"""The commands in a shell: help, mistakes, JSON, colour, progress, pipes and completion."""

import json
import os
import pty
import select
import shlex
import shutil
import subprocess
import sys
import termios
import time

import numpy as np
import onnx
import pytest

from onnx_prism import progress
from onnx_prism.cli import commands, main
from support import BFLOAT16, MODELS, declare, model_of, parse

MLP = MODELS / "mlp_dynamo.onnx"
PRISM = [sys.executable, "-m", "onnx_prism"]


@pytest.mark.parametrize("command", main._EXAMPLES)
def test_the_examples_in_the_help_parse(prism, command):
    status, printed, _ = prism(command, "--help")
    examples = [line.partition(" > ")[0] for line in printed.partition("examples:\n")[2].splitlines()]
    assert status == 0 and examples
    for example in examples:
        assert main.make_parser().parse_args(shlex.split(example)[1:]).command == command


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("decompse m.onnx", "decompose"),
        ("--verison", "--version"),
        ("decompose m.onnx --ouput o.onnx", "--output"),
        ("decompose m.onnx -o o.onnx --taget=qnn", "--target"),
        ("decompose m.onnx -o o.onnx -opset 13", "--opset"),
        ("decompose m.onnx -o o.onnx --target tensorRT10", "tensorrt"),
        ("decompose m.onnx -o o.onnx --ops Relu,Sofmax", "Softmax"),
        ("compile m.onnx -o m.vmfb --device vulcan", "vulkan"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(prism, line, meant):
    status, printed, said = prism(*line.split())
    assert (status, printed, said.count("\n")) == (2, "", 1) and f"did you mean '{meant}'?" in said


def test_an_option_before_its_command(prism):
    assert "--target goes after the command" in prism("--target", "qnn", "check", "m.onnx")[2]


def strict_json(result):
    status, printed, _ = result
    document = json.loads(printed, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
    assert document["format"] == 1 and bool(document["errors"]) == bool(status)
    return document


def test_json(prism):
    def run(*arguments):
        return strict_json(prism(*arguments, "--json"))

    decomposed = run("decompose", MLP, "-o", "plain.onnx", "--verify")
    assert decomposed["decomposed"] == {"SoftmaxCrossEntropyLoss": 1} and decomposed["output"] == "plain.onnx"
    assert decomposed["verification"] == run("verify", MLP, "plain.onnx")["verification"]
    assert decomposed["verification"]["verdict"] == "agree"
    assert run("grad", MLP, "-o", "step.onnx")["parameters"] == prism("grad", MLP, "-o", "step.onnx")[1].split()
    assert run("verify", "step.onnx", MLP)["verification"]["verdict"] == "differ"
    assert "cannot read absent.onnx" in run("check", "absent.onnx", "--target", "qnn")["errors"][0]
    assert "required" in run("decompose")["errors"][0]
    assert "Conv" in next(target for target in run("targets")["targets"] if target["name"] == "tensorrt")["operators"]


def test_json_of_a_module_and_its_results(prism):
    arrays = {"a": np.array([2, np.nan, -np.inf], BFLOAT16), "b": np.array(2**60 + 1), "c": np.array(np.inf, "f4")}
    ports = [[declare(name + suffix, x.dtype, x.shape) for name, x in arrays.items()] for suffix in ("", "_")]
    onnx.save(model_of([onnx.helper.make_node("Neg", [name], [f"{name}_"]) for name in arrays], *ports), "m.onnx")
    np.savez("in.npz", **arrays)
    assert strict_json(prism("compile", "m.onnx", "-o", "m.vmfb", "--json"))["device"] == "cpu"
    outputs = strict_json(prism("run", "m.vmfb", "--inputs", "in.npz", "--json"))["outputs"]
    assert [output["values"] for output in outputs.values()] == [[-2, "NaN", "Infinity"], -(2**60) - 1, "-Infinity"]


def test_a_bug_is_reported_without_a_traceback(prism, monkeypatch):
    monkeypatch.delenv("ONNX_PRISM_TRACEBACK")
    monkeypatch.setattr(commands, "targets", lambda *_: 1 / 0)
    status, _, said = prism("targets")
    assert status == 70 and "ZeroDivisionError" in said and "a bug" in said and said.count("\n") == 2


@pytest.mark.parametrize(
    ("settings", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_colour_on_a_terminal(settings, is_coloured):
    screen, terminal = pty.openpty()
    subprocess.run([*PRISM, "nonsense"], stderr=terminal, env=os.environ | {"NO_COLOR": "", "TERM": "xterm"} | settings)
    shown = os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    assert b"error" in shown and (b"\x1b[" in shown) == is_coloured


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_UPDATES", 0.001)
    with progress.progress("writing m.onnx.data", 4_000_000) as advance:
        advance(1_000_000)
        time.sleep(0.05)
    assert capsys.readouterr().err == ""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with progress.progress("writing m.onnx.data", 4_000_000) as advance:
            advance(1_000_000)
            shown = b""
            while b"writing m.onnx.data:  25%" not in shown:
                is_showing, _, _ = select.select([reader], [], [], 60)
                assert is_showing and len(shown) < 10_000, shown
                shown += reader.read(1000)


def test_a_closed_pipe_changes_neither_the_files_nor_the_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)

    def run(*arguments):
        done = subprocess.run([*PRISM, *arguments], stdout=writer, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
        assert "pipe" not in done.stderr.lower()
        return done.returncode

    assert run("--help") == 0
    assert run("decompose", MLP, "-o", "plain.onnx", "--verify") == 0 and (tmp_path / "plain.onnx").exists()
    assert run("check", MODELS / "gpt2_dynamo.onnx", "--target", "qnn") == 1
    os.close(writer)


@pytest.mark.parametrize(
    ("line", "offered"),
    [("dec", "decompose"), ("check --ta", "--target"), ("check --target tens", "tensorrt"), ("check mo", "model.onnx")],
)
@pytest.mark.parametrize("shell", ["bash", "fish"])
def test_completion(prism, tmp_path, shell, line, offered):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "model.onnx").touch()
    (tmp_path / "script").write_text(prism("completion", shell)[1])
    press_tab = {
        "bash": f"COMP_WORDS=(onnx-prism {line}); COMP_CWORD={len(line.split())}; _shtab_onnx_prism; echo $COMPREPLY",
        "fish": f"complete -C 'onnx-prism {line}'",
    }
    offers = subprocess.check_output([shell, "-c", f"source ./script; {press_tab[shell]}"], text=True)
    assert offers.split()[0] == offered


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("decompose m.onnx -o m.vmfb", 2, "is the name of a module"),
        ("verify module.vmfb m.onnx", 1, "this is a compiled module"),
        ("decompose m.onnx -o o", 0, "wrote o"),
        ("compile m.onnx -o m.vmfb --device gpu", 2, "choose from cpu, cuda"),
        ("decompose m.onnx -o o.onnx --input-shape x=1x3", 2, "is float32 [n, 2], which"),
        ("decompose m.onnx -o o.onnx --input-shape x=5x2", 1, "check the sizes in --input-shape"),
        ("decompose m.onnx -o o.onnx --input-shape x=3x2", 0, "fixed the sizes of x"),
        ("grad m.onnx -o o.onnx", 0, "--loss would attach a loss"),
        ("verify m.onnx m.pb", 0, ""),
    ],
)
def test_a_new_users_slips(prism, line, status, words):
    model = parse("g (float[n, 2] x) => (float[3, 2] y) <float[3, 1] w = {1, 2, 3}> { y = Add(x, w) }")
    for name in "m.onnx", "m.pb", "module.vmfb":
        onnx.save(model, name)
    finished = prism(*line.split())
    assert finished.status == status and words in finished.said
