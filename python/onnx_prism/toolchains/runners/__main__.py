"""`python THIS_FOLDER NAME model.onnx inputs.npz outputs.npz` follows the protocol of runners.

With NAME alone it reads folders that hold such files, one on each line, and prints a status for each. The toolchain is
then imported once, which takes longer than most runs, and each model still gets a process of its own.
"""

import importlib
import os
import sys
import tempfile
import zipfile
from typing import Any

import numpy as np
import onnx

_ON_TARGET, _REFUSED, _ON_FALLBACK = 0, 1, 3


def run(toolchain: Any, model: str, inputs: str, outputs: str) -> int:
    print(f"precision: {toolchain.PRECISION}", flush=True)
    graph = onnx.load(model, load_external_data=False).graph
    with np.load(inputs) as arrays:
        feeds = {info.name: arrays[info.name] for info in graph.input if info.name in arrays}
    results, is_on_target = toolchain.run(os.path.abspath(model), feeds, [info.name for info in graph.output])
    with zipfile.ZipFile(outputs, "w") as archive:  # numpy.savez cannot store an output named `file`
        for info, result in zip(graph.output, results, strict=True):
            with archive.open(f"{info.name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(result), allow_pickle=False)
    return _ON_TARGET if is_on_target else _ON_FALLBACK


def _run_in_child(toolchain: Any, folder: str) -> int:
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status, cause = _REFUSED, ""
    try:
        os.chdir(folder)  # toolchains leave files behind, above all when they crash
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1), os.dup2(log, 2), os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        status = run(toolchain, "model.onnx", "inputs.npz", "outputs.npz")
    except BaseException as error:
        lines = [line.strip() for line in str(error).partition("Stack backtrace")[0].splitlines() if line.strip()]
        cause = lines[-1] if lines else type(error).__name__  # these tools quote a traceback before the cause
    finally:
        print(end="", flush=True)
        print(cause, file=sys.stderr, flush=True)
        os._exit(status)


def _loaded(name: str) -> Any:
    toolchain = importlib.import_module(f"on_{name}")
    getattr(toolchain, "require", lambda: None)()  # for a toolchain that is a program
    return toolchain


def main(name: str, *files: str) -> int:
    if files:
        return run(_loaded(name), *files)
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        toolchain = _loaded(name)
        print("ready", file=answers, flush=True)
        for line in sys.stdin:
            print(_run_in_child(toolchain, line.rstrip("\n")), file=answers, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
