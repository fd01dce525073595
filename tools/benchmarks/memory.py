"""The last product, the loss and their gradients at 8192 tokens, with the logits in blocks and whole. Linux only."""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx.parser
from benchmarks.timing import Comparison

import onnx_prism

TOKENS, HIDDEN, CLASSES = 8192, 768, 50257
HEAD = f"""<ir_version: 8, opset_import: ["": 18]>
head (float[tokens, {HIDDEN}] hidden, int64[tokens] labels) => (float loss) {{
    logits = MatMul(hidden, weight)
    loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(logits, labels)
}}"""


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _step(path: Path) -> tuple[float, float, float]:
    """The peak memory that it adds to the weight and its gradient, the seconds of a warm step, and the loss."""
    compiled, random = onnx_prism.load(path), np.random.default_rng(0)
    feeds = {
        "hidden": random.standard_normal((TOKENS, HIDDEN), np.float32),
        "labels": random.integers(CLASSES, size=TOKENS),
    }
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = mebibytes("VmRSS")
    loss = float(compiled.run(feeds)[0])
    start = time.perf_counter()
    compiled.run(feeds)
    return mebibytes("VmHWM") - before - HIDDEN * CLASSES * 4 / 2**20, time.perf_counter() - start, loss


def logits(rounds: int) -> Iterator[Comparison]:
    model = onnx.parser.parse_model(HEAD)
    weight = np.random.default_rng(1).standard_normal((HIDDEN, CLASSES), np.float32) / 32
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    model = onnx_prism.grad(model, wrt=["weight", "hidden"])
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("blocks.vmfb", "whole.vmfb")]
        for path, is_blocked in zip(paths, (True, False), strict=True):
            onnx_prism.compile(model, block_logits=is_blocked).save(path)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            blocked, whole = np.median([pool.map(_step, paths, 1) for _ in range(min(rounds, 3))], axis=0)
    np.testing.assert_allclose(blocked[2], whole[2], rtol=1e-6)
    yield Comparison("memory", "peak memory added", blocked[0], "whole logits", whole[0], "MiB")
    yield Comparison("memory", "time of a step", blocked[1], "whole logits", whole[1], "s")
