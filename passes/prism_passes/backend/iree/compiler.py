"""From lowered text to an IREE module. The weights go by way of a file, so that no process holds them twice."""

import functools
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any, BinaryIO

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
    lower = functools.cache(lower)
    try:
        return _compile(device, lower, _FAST), []
    except _Failure as failure:
        slow = f"IREE's optimising pipeline failed ({failure}), so the module is not optimised and is slower"
    try:
        return _compile(device, lower, _PLAIN), [Diagnostic(Place(file), slow, "warning")]
    except _Failure as failure:
        bug = f"IREE could not compile this model for {device}, which is a bug to report: {failure}"
        raise ModelError.about(file, bug) from None


class _Failure(Exception):
    """Of IREE."""


def _compile(device: Device, lower: Callable[[], Lowered], level: Sequence[str]) -> Module:
    try:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="onnx-prism-", ignore_cleanup_errors=True))
            flags = *_FLAGS, *device.flags, *level
            jobs = [stack.enter_context(_Process(folder, job, *flags)) for job in ("program", "kernels")]
            return _compile_in(Path(folder), device, lower(), *jobs)
    except OSError as error:
        problem = f"cannot compile in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to another folder"
        raise UsageError(printable(problem)) from None


def _compile_in(folder: Path, device: Device, lowered: Lowered, program: "_Process", kernels: "_Process") -> Module:
    """Most of IREE's passes take one core, and walk all the code that there is. So the kernels are compiled apart."""
    names = "model.mlir", "model.irpa", "model.vmfb", "kernels.mlir", "kernels.bin"
    source, archive, output, bodies, binary = (folder / name for name in names)
    if symbol := EXECUTABLE if lowered.workgroups else None:
        bodies.write_text(executable(lowered.workgroups))
        kernels.send(source=bodies, output=binary, symbol=symbol, machine=device.machine)
    source.write_text(executable(lowered.workgroups, with_bodies=False) + lowered.host)
    with archive.open("wb") as file:
        spans = _write_archive(file, lowered.weights)
    embeds = archive.stat().st_size <= LARGEST_EMBEDDED_BYTES
    program.send(
        source=source,
        archive=archive,
        output=output,
        symbol=symbol,
        machine=device.machine,
        embedded=spans if embeds else {},
        guard=instructions.guard(device.instructions),
        batches=(ENTRY_FUNCTION, BATCHES_KEY),
    )
    if symbol:
        kernels.finish()
        program.send(binary=binary)
    program.finish()
    origin = Origin(IREE_VERSION, device.name, device.arch, device.machine, [*device.instructions])
    return Module(origin, read_aligned(output), None if embeds else np.memmap(archive, np.uint8, "r"))


class _Process(subprocess.Popen[bytes]):
    def __init__(self, *arguments: str) -> None:
        command = [sys.executable, "-P", "-m", f"{__package__}.process", *arguments]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        super().__init__(command, 0, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=environment)

    def send(self, **fields: object) -> None:
        assert self.stdin is not None
        with suppress(BrokenPipeError), open(self.stdin.fileno(), "w", closefd=False) as pipe:  # `finish` tells why
            print(json.dumps(fields, default=str), file=pipe)

    def finish(self) -> None:
        assert self.stdout is not None
        reason = re.search(r"error: (.*)", self.stdout.read().decode(errors="replace"))
        if self.wait():
            raise _Failure(first_line(reason[1]) if reason else f"it ended with status {self.returncode}")

    def __exit__(self, *error: Any) -> None:
        self.kill()
        super().__exit__(*error)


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
