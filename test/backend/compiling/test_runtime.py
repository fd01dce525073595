"""Compiled modules: memory, files, threads and bad arguments."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import onnx_prism
from support import ROOT, assert_close, compiled, loss_model, parse
from support.loss_formula import expected_loss

MODEL = loss_model(["N", 300], log_prob=True, ignore_index=-100)


def sample(rows, seed=0):
    random = np.random.default_rng(seed)
    return {"x": random.normal(size=(rows, 300)).astype("f4"), "t": random.integers(0, 300, rows)}


def check(outputs, feeds):
    for actual, expected in zip(outputs, expected_loss(np.asarray(feeds["x"]), np.asarray(feeds["t"])), strict=True):
        assert_close(actual, expected, rtol=1e-6)


def shifted(array, offset):
    storage = np.zeros(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, storage, -storage.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "lay_out",
    [
        *(lambda array, offset=offset: shifted(array, offset) for offset in (0, 1, 4, 16, 60)),
        np.asfortranarray,
        read_only,
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        lambda array: np.repeat(array, 2, axis=0)[::2],
    ],
)
def test_any_layout_in_memory(lay_out):
    feeds = sample(9)
    check(compiled(MODEL).run({name: lay_out(array) for name, array in feeds.items()}), feeds)


@pytest.mark.skipif(sys.platform != "linux", reason="guards the memory with Linux's mprotect")
def test_nothing_is_read_beyond_the_scores():
    """In a process of its own, because a failure is a segmentation fault."""
    program = """
import ctypes, mmap, numpy as np, onnx_prism
from support import loss_model
pages = mmap.mmap(-1, 3 * mmap.PAGESIZE)
memory = np.frombuffer(pages, "f4").reshape(3, -1)
for guard in memory[::2]:
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), mmap.PAGESIZE, 0) == 0
for shape in (3, 7), (3, 7, 5):
    module = onnx_prism.compile(loss_model([None] * len(shape)))
    for x in memory[1, : np.prod(shape)], memory[1, -np.prod(shape) :]:
        for label in 0, 6, 7, -1, 10**6:
            try:
                print(round(float(module.run({"x": x.reshape(shape), "t": np.full((3, *shape[2:]), label)})[0]), 3))
            except onnx_prism.Error:
                print("error")
"""
    finished = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "test/backend", capture_output=True, text=True
    )
    assert finished.stdout.split() == ["1.946", "1.946", "error", "error", "error"] * 4, finished.stderr


def test_results_outlive_later_calls_and_the_module(tmp_path):
    compiled(MODEL).save(tmp_path / "m.vmfb")
    module, feeds = onnx_prism.load(tmp_path / "m.vmfb"), sample(2000)
    (tmp_path / "m.vmfb").write_bytes(b"")
    outputs = module.run(feeds)
    module.run(sample(2000, seed=1))
    del module
    gc.collect()
    compiled(MODEL).run(sample(2000, seed=2))
    check(outputs, feeds)


def test_outputs_share_no_memory_with_inputs_or_constants():
    module = compiled(
        parse("""g (float[N] x) => (same, ones, more) <int64[1] n = {500000}> {
            same = Identity(x)
            ones = ConstantOfShape<value=float[1] {1}>(n)
            more = Identity(ones)
        }""")
    )
    x = shifted(np.zeros(500_000, "f4"), 0)
    same, ones, more = module.run({"x": x})
    x[:], ones[:] = 1, 2
    assert not same.any() and (more == 1).all()
    assert (module.run({"x": x})[1] == 1).all()


def test_threads_may_share_a_module():
    batches = [sample(50 + seed, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for outputs, feeds in zip(pool.map(compiled(MODEL).run, batches), batches, strict=True):
            check(outputs, feeds)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": sample(2)["x"]}, "'t' is missing"),
        (sample(2) | {"X": 1}, "no input 'X'; did you mean 'x'"),
        (sample(2) | {"t": np.zeros(2, "i4")}, "'t' is int32; convert it to int64"),
        (sample(2) | {"x": np.zeros((2, 3), "f4")}, r"shape \[2, 3\], but must be \[N, 300\]"),
        (sample(2) | {"t": np.zeros(3, "i8")}, "'N' differs"),
        (sample(2) | {"t": [[1], [1, 2]]}, "'t' is not an array"),
        (list(sample(2).values()), "dict by name"),
    ],
)
def test_bad_feeds(feeds, message):
    with pytest.raises(onnx_prism.Error, match=message):
        compiled(MODEL).run(feeds)


def test_names_from_the_model_stay_text():
    model, name = loss_model(["N", 3]), 'a"b\\ %s %n }\n\x1b[2J é'
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = name
    module, feeds = onnx_prism.compile(model), {name: np.zeros((1, 3), "f4"), "t": np.array([0])}
    assert_close(module.run(feeds)[0], np.log(3), rtol=1e-6)
    with pytest.raises(onnx_prism.Error) as caught:
        module.run(feeds | {"t": np.array([3])})
    assert r'a"b\ %s %n }\n\x1b[2J é' in str(caught.value)


def test_the_backend_interface():
    backend, x = onnx_prism.backend, np.array([-1, 2], "f4")
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    assert backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [x])["y"].tolist() == [0, 2]
    check(backend.run_model(MODEL, sample(3)), sample(3))


def test_loading_a_module_does_not_import_the_compiler():
    program = "import sys, onnx_prism; onnx_prism.load; print('iree.compiler' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "False"
