"""The real programs behind the targets that say they were run."""

import ctypes
import importlib.util
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import pytest

from onnx_prism.toolchains.runners.on_onnx_mlir import call_library
from support.running import onnxruntime_session

TIME_LIMIT = 300
_HUNG, _CRASHED = "it hung", "it crashed"
_workers = {}


class RuntimeFailure(Exception):
    pass


def needs(target):
    found = shutil.which(target) if target == "onnx-mlir" else importlib.util.find_spec(target)
    return pytest.mark.skipif(not found, reason=f"{target} is not installed")


def run_on(target, model, *feeds):
    """The outputs for each set of inputs. It runs in a child process, since all three crash on some models."""
    if target not in _workers:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        _workers[target] = context.Process(target=_serve, args=(theirs, _LOADERS[target]), daemon=True), ours
        _workers[target][0].start()
        theirs.close()
    child, pipe = _workers[target]
    try:
        pipe.send((model, feeds))
        answer = pipe.recv() if pipe.poll(TIME_LIMIT) else _HUNG
    except (EOFError, ConnectionError):
        answer = _CRASHED
    # A library from onnx-mlir checks no bounds, and so may have damaged the process.
    if answer in (_HUNG, _CRASHED) or target == "onnx-mlir":
        child.kill()
        child.join()
        del _workers[target]
    if isinstance(answer, str):
        raise RuntimeFailure(f"{target}: {answer}")
    return answer


def _serve(pipe, load):
    while True:
        model, feeds = pipe.recv()
        try:
            run = load(model)
            pipe.send([run(one) for one in feeds])
        except Exception as error:
            pipe.send(" ".join(str(error).split()))


def _onnxruntime(model):
    """With its optimiser on, as users run it."""
    session = onnxruntime_session(model, optimized=True)
    return lambda feeds: session.run(None, feeds)


def _import_openvino():
    sys.modules["openvino_telemetry"] = None  # without it, importing openvino sends a usage event to Intel
    return importlib.import_module("openvino")


def _openvino(model):
    core = _import_openvino().Core()
    # On a processor with bfloat16, OpenVINO computes in that unless told otherwise.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)

    def run(feeds):
        # OpenVINO drops an input that nothing reads, and may rename one that goes straight to an output.
        names = [min(port.names & feeds.keys() or [next(iter(feeds))]) for port in compiled.inputs]
        return list(compiled([feeds[name] for name in names], share_inputs=False).to_tuple())

    return run


def _onnx_mlir(model):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        result = subprocess.run(["onnx-mlir", "-O3", path], capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeFailure(f"exit status {result.returncode}: {result.stderr[:600]}")
        library = ctypes.CDLL(str(path.with_suffix(".so")))
    weights = {tensor.name for tensor in model.graph.initializer}
    return lambda feeds: call_library(library, [feeds[x.name] for x in model.graph.input if x.name not in weights])


_LOADERS = {"onnxruntime": _onnxruntime, "openvino": _openvino, "onnx-mlir": _onnx_mlir}
