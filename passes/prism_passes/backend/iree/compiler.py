"""From lowered text to an IREE module. The weights go by way of a file, so that no process holds them twice."""

import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from iree.compiler import ir
from iree.compiler.version import VERSION as IREE_VERSION

from prism_passes.backend.iree import instructions
from prism_passes.backend.iree.devices import Device
from prism_passes.dialect.types import Array
from prism_passes.errors import Diagnostic, ModelError, Place, UsageError, first_line, printable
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


@dataclass(frozen=True)
class Lowered:
    file: str
    text: str
    weights: Mapping[str, Callable[[], Array]]
    device: Device

    def readable_text(self) -> str:
        """As MLIR prints it."""
        return str(ir.Module.parse(self.text, ir.Context()))


def compile_module(lowered: Lowered) -> tuple[Module, list[Diagnostic]]:
    """And a warning, if it is not optimised."""
    try:
        with tempfile.TemporaryDirectory(prefix="onnx-prism-", ignore_cleanup_errors=True) as folder:
            return _compile_in(Path(folder), lowered)
    except OSError as error:
        problem = f"cannot compile in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to another folder"
        raise UsageError(printable(problem)) from None


def _compile_in(folder: Path, lowered: Lowered) -> tuple[Module, list[Diagnostic]]:
    source, archive, output, job = (folder / name for name in ("model.mlir", "model.irpa", "model.vmfb", "job.json"))
    device = lowered.device
    source.write_text(lowered.text)
    with archive.open("wb") as file:
        spans = _write_archive(file, lowered.weights)
    embeds = archive.stat().st_size <= LARGEST_EMBEDDED_BYTES
    paths = {"source": str(source), "archive": str(archive), "output": str(output)}
    guard = instructions.guard(device.instructions)
    edits = {"embedded": spans if embeds else {}, "machine": device.machine, "guard": guard}
    job.write_text(json.dumps(paths | edits))
    problem = _run(job, *_FLAGS, *device.flags, *_FAST)
    if problem and (fatal := _run(job, *_FLAGS, *device.flags, *_PLAIN)):
        problem = f"IREE could not compile this model for {device}, which is a bug to report: {first_line(fatal)}"
        raise ModelError.about(lowered.file, problem)
    slow = f"IREE's optimising pipeline failed ({first_line(problem)}), so the module is not optimised and is slower"
    origin = Origin(IREE_VERSION, device.name, device.arch, device.machine, [*device.instructions])
    module = Module(origin, read_aligned(output), None if embeds else np.memmap(archive, np.uint8, "r"))
    return module, [Diagnostic(Place(lowered.file), slow, "warning")] if problem else []


def _run(job: Path, *flags: str) -> str:
    """What went wrong, if anything."""
    command = [sys.executable, "-P", "-m", f"{__package__}.process", str(job), *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    reading, writing = os.pipe()  # the process ends itself once nobody holds the end for writing
    with open(reading) as lifeline, open(writing, "w"):
        finished = subprocess.run(command, stdin=lifeline, capture_output=True, env=environment, check=False)
    if finished.returncode == 0:
        return ""
    reason = re.search(r"error: (.*)", finished.stderr.decode(errors="replace"))
    return reason[1] if reason else f"it ended with status {finished.returncode}"


_HEADER = struct.Struct("<4sHHQQQ Q QQ QQ QQ 8x")
"""Magic, version, size, next header, flags; the count of entries; the spans of the entries, names and data."""
_ENTRY = struct.Struct("<QIQ QQ QQ Q QQ 4x")
"""Size, kind, flags; the spans of the name and of the metadata; the alignment; the span of the data."""
_HEADER_BYTES, _ENTRY_BYTES = _HEADER.size - 8, _ENTRY.size - 4  # without their padding
_DATA_ENTRY = 2
_ALIGNMENT = 64


def _write_archive(file: BinaryIO, weights: Mapping[str, Callable[[], Array]]) -> dict[str, tuple[int, int]]:
    """Loads one weight at a time. Returns the offset and the length of each in the file."""
    names = "".join(weights).encode("ascii")
    names_start = _HEADER.size + _ENTRY.size * len(weights)
    data_start = end = _aligned(names_start + len(names))
    entries, spans, name_offset = [], {}, 0
    for name, load in weights.items():
        file.seek(end)
        length = file.write(np.ascontiguousarray(load()).reshape(-1).view(np.uint8).data)
        place = name_offset, len(name), 0, 0, _ALIGNMENT, end - data_start, length
        entries.append(_ENTRY.pack(_ENTRY_BYTES, _DATA_ENTRY, 0, *place))
        spans[name], end, name_offset = (end, length), _aligned(end + length), name_offset + len(name)
    segments = _HEADER.size, names_start - _HEADER.size, names_start, len(names), data_start, end - data_start
    file.seek(0)
    file.write(b"".join([_HEADER.pack(b"IRPA", 0, 0, _HEADER_BYTES, 0, 0, len(weights), *segments), *entries, names]))
    file.truncate(end)
    return spans


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
