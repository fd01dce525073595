"""From lowered text to an IREE module. The weights go by way of a file, so that no process holds them twice."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from iree.compiler.version import VERSION as IREE_VERSION

from prism_passes.errors import ModelError, UsageError, first_line, printable
from prism_passes.lowering import parameter_archive
from prism_passes.lowering.driver import Lowered
from prism_passes.module_format import Module, Origin, read_aligned

LARGEST_EMBEDDED_BYTES = 2 * 10**9
"""More weights than this stay in a parameter archive."""

_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    # It would make several copies of the weights. What depends on constants alone is computed on loading instead.
    "--iree-opt-const-eval=false",
)
_FAST = (
    "--iree-opt-level=O3",
    # With it, a softmax over a dynamic axis exceeds the stack limit.
    "--iree-dispatch-creation-enable-aggressive-fusion=false",
)
# IREE's fusions fail on some graphs, which it compiles without them.
_PLAIN = ("--iree-opt-level=O0",)


def compile_module(lowered: Lowered) -> Module:
    try:
        with tempfile.TemporaryDirectory(prefix="onnx-prism-", ignore_cleanup_errors=True) as folder:
            return _compile_in(Path(folder), lowered)
    except OSError as error:
        problem = f"cannot compile in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to another folder"
        raise UsageError(printable(problem)) from None


def _compile_in(folder: Path, lowered: Lowered) -> Module:
    source, archive, output, job = (folder / name for name in ("model.mlir", "model.irpa", "model.vmfb", "job.json"))
    device = lowered.device
    source.write_text(lowered.text)
    with archive.open("wb") as file:
        spans = parameter_archive.write(file, lowered.weights)
    embeds = archive.stat().st_size <= LARGEST_EMBEDDED_BYTES
    paths = {"source": str(source), "archive": str(archive), "output": str(output)}
    job.write_text(json.dumps(paths | {"embedded": spans if embeds else {}, "pools": device.processor is not None}))
    for tuning in _FAST, _PLAIN:
        if not (problem := _run(job, *_FLAGS, *device.flags, *tuning)):
            origin = Origin(IREE_VERSION, device.name, device.arch, device.machine, [*device.instructions])
            return Module(origin, read_aligned(output), None if embeds else np.memmap(archive, np.uint8, "r"))
    problem = f"IREE could not compile this model for {device}, which is a bug to report: {first_line(problem)}"
    raise ModelError.about(lowered.file, problem)


def _run(job: Path, *flags: str) -> str:
    """What went wrong, if anything."""
    command = [sys.executable, "-P", "-m", f"{__package__}.iree_process", str(job), *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
    reason = re.search(r"error: (.*)", finished.stderr)
    return "" if finished.returncode == 0 else reason[1] if reason else f"it ended with status {finished.returncode}"
