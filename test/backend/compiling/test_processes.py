"""Forks and signals. Each runs in a process of its own, because a failure is a hang."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

import onnx_prism
from prism_passes.backend.iree import compiler
from support import MODELS, parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

COUNTING = parse("""g (int64 n, float[2] x) => (float[2] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] u) {
        on = Identity(go) one = Constant<value_float = 1.0>() u = Add(v, one) }> }""")
PRELUDE = """
import gc, multiprocessing, os, signal, sys, numpy as np, onnx_prism
module = onnx_prism.load(sys.argv[1])
def count(n):
    return module.run({"n": np.array(n), "x": np.zeros(2, "f4")})[0].tolist()
assert count(3) == [3, 3]
"""


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    onnx_prism.compile(COUNTING).save(path := tmp_path_factory.mktemp("modules") / "counting.vmfb")
    return path


def run_program(program, module):
    finished = subprocess.run([sys.executable, "-c", PRELUDE + program, module], capture_output=True, timeout=120)
    assert (finished.returncode, finished.stderr.decode()) == (0, "")


def test_a_module_that_has_run_works_in_forked_children(counting):
    program = """
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(count, range(6)) == [[n, n] for n in range(6)]
idle = onnx_prism.load(sys.argv[1])
for generation in range(2):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0 and count(4) == [4, 4]
        break
    assert count(5) == [5, 5]
    module = idle = onnx_prism.load(sys.argv[1])
    gc.collect()
    assert count(6) == [6, 6]
"""
    run_program(program, counting)


def test_a_signal_stops_a_long_loop_and_the_module_stays_usable(counting):
    program = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(2):
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        count(2**62)
    except KeyboardInterrupt:
        assert count(1000) == [1000, 1000]
    else:
        sys.exit("it ended")
"""
    run_program(program, counting)


def test_a_loop_needs_no_python(counting):
    command = [Path(sys.executable).with_name("iree-run-module"), f"--module={counting}"]
    assert "2xf32=7 7" in subprocess.check_output([*command, "--input=i64=7", "--input=2xf32=0"], text=True, timeout=60)


def compilers_in(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path.parent] if os.fsencode(folder / "onnx-prism-") in path.read_bytes() else []
        except OSError:
            continue
    return found


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_compiler_ends_with_the_command(tmp_path, number):
    command = [sys.executable, "-m", "onnx_prism", "compile", MODELS / "gpt2_dynamo.onnx", "-o", tmp_path / "m.vmfb"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        while not compilers_in(tmp_path):
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(number)
    while compilers_in(tmp_path):
        time.sleep(0.05)
    assert not list(tmp_path.glob("**/*.vmfb")) and not list(tmp_path.glob("onnx-prism-*"))


def test_the_slow_pipeline_is_announced(prism, monkeypatch):
    monkeypatch.setattr(compiler, "_FAST", ("--iree-opt-level=broken",))
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "m.onnx")
    with pytest.warns(UserWarning, match="m.onnx: warning: IREE's optimising pipeline failed"):
        onnx_prism.compile("m.onnx")
    status, _, message = prism("compile", "m.onnx", "-o", "m.vmfb")
    assert status == 0 and "optimising pipeline failed" in message
