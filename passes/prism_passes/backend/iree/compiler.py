"""From lowered text to an IREE module. The weights go by way of a file, so that no process holds them twice."""

import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from iree.compiler import ir
from iree.compiler.version import VERSION as IREE_VERSION

from prism_passes.backend.codegen.workgroup import EXECUTABLE, Workgroup, executable
from prism_passes.backend.iree import instructions
from prism_passes.backend.iree.devices import Device
from prism_passes.dialect.types import Array
from prism_passes.errors import Diagnostic, ModelError, Place, UsageError, first_line, printable
from prism_passes.module_format import BATCHES_KEY, ENTRY_FUNCTION, Module, Origin, read_aligned

LARGEST_EMBEDDED_BYTES = 2 * 10**9
"""More weights than this stay in a parameter archive."""

_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    # It would make several copies of the weights. What depends on constants alone is computed on loading instead.
    "--iree-opt-const-eval=false",
    "--iree-vm-emit-polyglot-zip=false",  # its checksums take longer than the writing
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
    host: str
    workgroups: Mapping[str, Workgroup]
    weights: Mapping[str, Callable[[], Array]]

    @property
    def text(self) -> str:
        return executable(self.workgroups) + self.host

    def readable_text(self) -> str:
        """As MLIR prints it."""
        return str(ir.Module.parse(self.text, ir.Context()))


def compile_module(file: str, device: Device, lower: Callable[[], Lowered]) -> tuple[Module, list[Diagnostic]]:
    """And a warning, if it is not optimised. IREE starts up during `lower`."""
    try:
        with tempfile.TemporaryDirectory(prefix="onnx-prism-", ignore_cleanup_errors=True) as folder:
            return _compile_in(Path(folder), file, device, lower)
    except OSError as error:
        problem = f"cannot compile in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to another folder"
        raise UsageError(printable(problem)) from None


def _compile_in(
    folder: Path, file: str, device: Device, lower: Callable[[], Lowered]
) -> tuple[Module, list[Diagnostic]]:
    source, kernels, archive, output = (folder / f"model.{suffix}" for suffix in ("mlir", "kernels", "irpa", "vmfb"))
    with _started(folder, *_FLAGS, *device.flags, *_FAST) as process:
        lowered = lower()
        kernels.write_text(executable(lowered.workgroups))
        first = {"kernels": {EXECUTABLE: str(kernels)} if lowered.workgroups else {}, "machine": device.machine}
        _send(process, first)
        source.write_text(executable(lowered.workgroups, with_bodies=False) + lowered.host)
        with archive.open("wb") as stream:
            spans = _write_archive(stream, lowered.weights)
        embeds = archive.stat().st_size <= LARGEST_EMBEDDED_BYTES
        paths = {"source": str(source), "archive": str(archive), "output": str(output)}
        second: dict[str, object] = paths | {
            "embedded": spans if embeds else {},
            "guard": instructions.guard(device.instructions),
        }
        second |= {"entry": ENTRY_FUNCTION, "batches_key": BATCHES_KEY}
        problem = _problem(process, second)
    if problem:
        with _started(folder, *_FLAGS, *device.flags, *_PLAIN) as process:
            if fatal := _problem(process, first, second):
                bug = f"IREE could not compile this model for {device}, which is a bug to report: {first_line(fatal)}"
                raise ModelError.about(file, bug)
    slow = f"IREE's optimising pipeline failed ({first_line(problem)}), so the module is not optimised and is slower"
    origin = Origin(IREE_VERSION, device.name, device.arch, device.machine, [*device.instructions])
    module = Module(origin, read_aligned(output), None if embeds else np.memmap(archive, np.uint8, "r"))
    return module, [Diagnostic(Place(file), slow, "warning")] if problem else []


@contextmanager
def _started(folder: Path, *flags: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", f"{__package__}.process", str(folder), *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, 0, env=environment, **streams) as process:  # type: ignore[call-overload]
        try:
            yield process
        finally:
            process.kill()


def _send(process: subprocess.Popen[bytes], *parts: object) -> None:
    with suppress(BrokenPipeError), open(os.dup(process.stdin.fileno()), "w") as pipe:  # type: ignore[union-attr]
        pipe.writelines(json.dumps(part) + "\n" for part in parts)


def _problem(process: subprocess.Popen[bytes], *parts: object) -> str:
    """What went wrong, if anything, once it has the rest of its job."""
    assert process.stdout is not None
    threading.Thread(target=_send, args=(process, *parts)).start()  # it may wait to be heard before it reads
    reason = re.search(r"error: (.*)", process.stdout.read().decode(errors="replace"))
    return "" if process.wait() == 0 else reason[1] if reason else f"it ended with status {process.returncode}"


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
