"""The API gives the same from several threads at once as from one, also on its first use in a process."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import onnx_prism
from support import MODELS, ONNX_MLIR_TEXT, loss_model, parse

FIRST_USE = """
import sys
from concurrent.futures import ThreadPoolExecutor
import onnx_prism
sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda name: getattr(onnx_prism, name)(sys.argv[1]), ["decompose", "grad", "compile", "decompose"]))
"""


@pytest.fixture(autouse=True)
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def at_once(jobs):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda job: job(), jobs))


@pytest.mark.slow
def test_first_use():
    subprocess.run([sys.executable, "-c", FIRST_USE, MODELS / "mlp_legacy.onnx"], check=True, timeout=300)


def test_decompose_and_grad(tmp_path):
    shared, text = onnx.load(MODELS / "mlp_legacy.onnx"), tmp_path / "model.onnxtext"
    text.write_text(onnx.printer.to_text(loss_model(["N", 4])))
    jobs = [
        lambda: onnx_prism.decompose(shared),
        lambda: onnx_prism.decompose(shared, target="core"),
        lambda: onnx_prism.decompose(MODELS / "seg_dynamo.onnx", opset=13),
        lambda: onnx_prism.decompose(ONNX_MLIR_TEXT / "sce_plain.mlir"),
        *[lambda: onnx_prism.decompose(text)] * 4,
        lambda: onnx_prism.grad(shared),
    ]
    together = at_once(jobs * 3)
    filters = list(warnings.filters)  # the first use of a library may add its own
    at_once(jobs[4:8] * 10)
    assert warnings.filters == filters
    assert together == [job() for job in jobs] * 3


def test_compile_and_run():
    model = parse("g (float[N] x, int64[M] i) => (float[M] y) { picked = Gather(x, i)  y = Neg(picked) }")
    modules = at_once([lambda: onnx_prism.compile(model)] * 2)

    def run(number):
        x, module = np.arange(number * 5000 + 1, dtype="f4") + number, modules[number % 2]
        with pytest.raises(onnx_prism.Error):
            module.run({"x": x, "i": np.array([x.size])})
        return x, module.run({"x": x, "i": np.arange(x.size)})[0]

    for x, y in at_once([lambda number=number: run(number) for number in range(100)]):
        np.testing.assert_array_equal(y, -x)
