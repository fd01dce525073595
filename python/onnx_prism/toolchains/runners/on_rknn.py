"""RKNN-Toolkit2, building for the RK3588. Its simulator also runs layers that the chip cannot, so the log is read."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from rknn.api import RKNN

PRECISION = "float16"
_LAYER = re.compile(r"\] \d+ +(\w+) +\w+ +(CPU|NPU|GPU) ")
_WITHOUT_LOWERING = re.compile(r"No lowering found for: .*?node type = (\w+)")
_ALWAYS_ON_THE_CPU = "InputOperator", "OutputOperator", "Reshape"  # even a plain CNN ends in such a Reshape


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    log: list[str] = []
    with tempfile.TemporaryDirectory() as folder, _working_in(folder), _captured(log):
        toolkit = RKNN(verbose=True)
        toolkit.config(target_platform="rk3588")
        if toolkit.load_onnx(model) or toolkit.build(do_quantization=False) or toolkit.export_rknn("model.rknn"):
            raise RuntimeError("the model does not build")
        toolkit.init_runtime()
        results = toolkit.inference(list(feeds.values()), data_format=["nchw"] * len(feeds))
    layers = _LAYER.findall(log[0])
    strays = [kind for kind, place in layers if place != "NPU" and kind not in _ALWAYS_ON_THE_CPU]
    strays += dict.fromkeys(_WITHOUT_LOWERING.findall(log[0]))
    if strays:
        print(f"not on the NPU: {', '.join(strays)}")
    return results, bool(layers) and not strays


@contextlib.contextmanager
def _working_in(folder: str) -> Iterator[None]:
    """The toolkit also runs on versions of Python without contextlib.chdir."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@contextlib.contextmanager
def _captured(log: list[str]) -> Iterator[None]:
    """The native compiler writes straight to the file descriptors."""
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        for stream in saved:
            os.dup2(file.fileno(), stream)
        try:
            yield
        finally:
            sys.stdout.flush(), sys.stderr.flush()
            for stream, copy in saved.items():
                os.dup2(copy, stream)
            file.seek(0)
            log.append(file.read())
            sys.stderr.write(log[0])
