"""`profile`, and the number of threads. Nothing here depends on how long anything takes."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_prism
from onnx_prism.profiling import limits, peer
from support import compiled, parse

MODEL = parse("""g (float[n, 256] x) => (y, total, found) <int64 three = {3}> {
    [wide] h = MatMul(x, w)  a = Relu(h)  [spread] y = Softmax(a)
    total = Loop(three, , x) <body = turn (int64 i, bool go, float[n, 256] s) => (bool again, float[n, 256] t) {
        again = Identity(go)  [inner] t = MatMul(s, square)
    }>
    places = NonZero(x)  [sparse] found = Neg(places)
}""")
MODEL.graph.initializer.append(numpy_helper.from_array(np.ones((256, 1000), "f4"), "w"))
MODEL.graph.initializer.append(numpy_helper.from_array(np.eye(256, dtype="f4"), "square"))
FEEDS = {"x": np.ones((50, 256), "f4")}


@pytest.fixture(autouse=True)
def _round_limits(monkeypatch, request):
    if "slow" not in request.keywords:
        monkeypatch.setattr(limits, "multiply_adds_per_second", lambda _: 1e9)
        monkeypatch.setattr(limits, "bytes_per_second", lambda _: 1e9)


def test_each_kernel_has_its_nodes_name_and_its_limit():
    result = onnx_prism.profile(MODEL, inputs=FEEDS, against="onnxruntime", threads=1)
    wide, spread, inner, sparse = (
        next(kernel for kernel in result.kernels if any(node.startswith(name) for node in kernel.nodes))
        for name in ("wide", "spread", "inner", "sparse")
    )
    assert (wide.operators, wide.bound_by, wide.limit_ms) == (["matmul+clip"], "arithmetic", pytest.approx(12.8))
    assert (spread.bound_by, spread.limit_ms) == ("memory", pytest.approx(0.4))
    assert inner.limit_ms == pytest.approx(3 * 50 * 256 * 256 / 1e6)
    assert sparse.limit_ms is None
    assert result.threads == 1 and min(result.ms, result.against_ms, wide.ms, wide.against_ms) > 0


def test_the_command_takes_a_module(prism):
    compiled(MODEL).save("m.vmfb")
    status, printed, said = prism("profile", "m.vmfb")
    assert status == 0 and "matmul+clip" in printed and "a call takes" in printed and "--inputs" in said
    np.savez("in.npz", **FEEDS)
    kernels = json.loads(prism("profile", "m.vmfb", "--inputs", "in.npz", "--json").printed)["kernels"]
    assert [kernel["limit_ms"] for kernel in kernels if kernel["nodes"] == ["wide"]] == [pytest.approx(12.8)]
    status, _, said = prism("profile", "m.vmfb", "--against", "onnxruntime")
    assert status == 2 and "needs the model" in said


@pytest.mark.slow
def test_the_limits_are_measured():
    result = onnx_prism.profile(compiled(MODEL), inputs=FEEDS)
    assert min(result.multiply_adds_per_second, result.bytes_per_second) > 0


def test_the_peers_nodes_count_for_the_kernel_that_does_their_work():
    model = parse("""g (float[2] x) => (y) {
        ["/dense/MatMul"] a = Neg(x)  ["/dense/Add"] b = Neg(a)  ["/norm/Sub"] c = Neg(b)  ["/norm/Div"] d = Neg(c)
        [last] y = Neg(d)
    }""")
    seconds = {"/dense/MatMul/Fusion": 1, "BiasGelu": 2, "d_nchwc": 4, "last": 8}
    assert peer.shared_out(seconds, [["/norm/normalization"], ["/dense/MatMul"]], model.graph) == [12, 3]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_threads(tmp_path):
    compiled(MODEL).save(tmp_path / "m.vmfb")
    program = """import os, sys, onnx_prism
load, modules = onnx_prism.load, []
for threads in 1, 3, 3:
    before = len(os.listdir("/proc/self/task"))
    modules.append(load(sys.argv[1], threads=threads))
    print(len(os.listdir("/proc/self/task")) - before)"""
    _, more, shared = map(int, subprocess.check_output([sys.executable, "-c", program, tmp_path / "m.vmfb"]).split())
    assert more - shared in (3, 4)  # a module has a few threads of its own, for waiting


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, 1000])
def test_impossible_threads(threads, tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    with pytest.raises(onnx_prism.Error, match="threads is"):
        onnx_prism.compile(tmp_path / "m.onnx", threads=threads)
