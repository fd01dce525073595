"""Whole models beside the faster of onnxruntime and OpenVINO, and compiling them beside the last release."""

import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openvino
from benchmarks.published import Workload, workloads
from benchmarks.timing import CORES, Comparison, milliseconds, session_of

import onnx_prism

ROOT, RELEASE = Path(__file__).parents[2], "d91f4c7"
_IN_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "KV_CACHE_PRECISION": "f32"}
_TIMED_COMPILE = (
    "import sys, timeit; from onnx_prism import compile as c; print(timeit.timeit(lambda: c(sys.argv[1]), number=1))"
)


def models(rounds: int) -> Iterator[Comparison]:
    ratios = []
    for workload in workloads():
        yield (comparison := _beside_peers(workload, rounds))
        ratios.append(comparison.ratio)
    yield Comparison("models", "geometric mean", statistics.geometric_mean(ratios), "", 1, "")


def _beside_peers(workload: Workload, rounds: int) -> Comparison:
    name, path, feeds, tolerance = workload
    module, session = onnx_prism.compile(path), session_of(path)
    settings = _IN_FLOAT32 | {"INFERENCE_NUM_THREADS": CORES}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    for ours, theirs in zip(module.run(feeds), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(), err_msg=name)
    runs = {
        "ours": lambda: module.run(feeds),
        "onnxruntime": lambda: session.run(None, feeds),
        "OpenVINO": lambda: request.infer(feeds, share_inputs=True, share_outputs=True),
    }
    ours = (times := milliseconds(runs, rounds)).pop("ours")
    peer = min(times, key=times.__getitem__)
    return Comparison("models", name, ours, peer, times[peer])


def compiling(_: int) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE, "passes", "python"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(release, filter="data")
        for path, name in {each.path: each.name for each in workloads()}.items():
            ours, theirs = (_seconds_to_compile(path, Path(root)) for root in (ROOT, release))
            yield Comparison("compiling", name.partition(",")[0], ours, RELEASE, theirs, "s")


def _seconds_to_compile(model: Path, root: Path) -> float:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(root / part) for part in ("passes", "python"))}
    return float(subprocess.check_output([sys.executable, "-c", _TIMED_COMPILE, model], env=environment))
