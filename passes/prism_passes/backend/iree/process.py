"""`iree-compile`, with our edits before and between its stages. Arguments: the job's folder, and the flags.

The job comes on standard input, as two lines of JSON, so that work can start before all of it is known.

It runs in a process of its own, so that a crash is an error that we can report. The stages cannot be separate runs of
`iree-compile` itself, because the bytecode between them loses the weights.

Most of IREE's passes take one core, and walk all the code that there is. So the module has kernels without bodies, and
gets their machine code at the end, from a second thread.
"""

import ctypes
import json
import mmap
import os
import shutil
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from iree.compiler import ir
from iree.compiler.api import ctypes_dl as api

from prism_passes.backend.iree import edits

_Spans = Mapping[str, Sequence[int]]
_SECONDS_BETWEEN_RELEASES = 0.02
_REGIONS_TO_BLOCKS = "util.func(convert-scf-to-cf)"
"""IREE's scheduler does not wait for a tensor that only a nested region reads, and then drops the work on it."""


class _Failed(Exception):
    """IREE has printed why."""


class _Compilation:
    """A module on its way through IREE's pipeline."""

    def __init__(self, source: str) -> None:
        self._session, self.phase = api.Session(), ""
        self._session.context  # noqa: B018  (the bindings must own the context before they are handed a module of it)
        self._invocations = [parser := self._session.invocation()]
        parser.enable_console_diagnostics()
        if not parser.parse_source(api.Source.open_file(self._session, source)):
            raise _Failed
        self.module: ir.Operation = parser.export_module()

    def _invocation(self) -> api.Invocation:
        self._invocations.append(invocation := self._session.invocation())
        invocation.enable_console_diagnostics()
        invocation.import_module(self.module)  # this verifies it, which after every pass would take a third of the time
        _call("SetVerifyIR", invocation, False)
        return invocation

    def advance_to(self, phase: str) -> None:
        invocation = self._invocation()
        if self.phase:
            _call("SetCompileFromPhase", invocation, self.phase.encode())
        _call("SetCompileToPhase", invocation, phase.encode())
        self.phase = phase
        if not invocation.execute():
            raise _Failed

    def run(self, passes: str) -> None:
        if not self._invocation().execute_text_pass_pipeline(passes):
            raise _Failed

    def advance_to_llvm(self, machine: str | None) -> None:
        self.advance_to("executable-targets")
        if machine:
            edits.keep_subnormals(self.module, machine)
            edits.assume_no_alignment(self.module)

    def link_all_but(self, symbols: Collection[str]) -> None:
        invocation, body = self._invocation(), self.module.regions[0].blocks[0]
        apart = [ir.SymbolTable(self.module)[symbol].detach_from_parent() for symbol in symbols]
        if not invocation.execute_text_pass_pipeline("iree-llvmcpu-link-executables{target=llvm-cpu}"):
            raise _Failed
        for executable in apart:
            body.append(executable)
        self.run("hal.executable(hal.executable.variant(iree-llvmcpu-assign-constant-ordinals))")

    def write(self, path: str) -> None:
        with api.Output.open_file(path) as file:
            self._invocation().output_vm_bytecode(file)
            file.keep()


def _call(function: str, invocation: api.Invocation, argument: object) -> None:
    getattr(api._dylib, f"ireeCompilerInvocation{function}")(ctypes.c_void_p(invocation._inv_p), argument)


def _mapped(path: str) -> memoryview:
    """IREE reads each weight once, as it writes the module. So the pages that it has touched need not stay."""
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def release_pages() -> None:
        while hasattr(mapping, "madvise"):
            time.sleep(_SECONDS_BETWEEN_RELEASES)
            mapping.madvise(mmap.MADV_DONTNEED)

    threading.Thread(target=release_pages, daemon=True).start()
    return memoryview(mapping)


def _embed(module: ir.Operation, archive: str, spans: _Spans) -> None:
    weights = _mapped(archive)
    for operation in module.regions[0].blocks[0].operations:
        if operation.operation.name == "util.global" and (symbol := operation.attributes["sym_name"].value) in spans:
            offset, length = spans[symbol]
            operation.attributes["initial_value"] = ir.DenseResourceElementsAttr.get_from_buffer(
                weights[offset : offset + length],
                symbol,
                operation.attributes["type"].value,
                alignment=1,
                context=module.context,
            )


def _add_guard(module: ir.Operation, guard: str) -> None:
    """The check of the processor follows the device's global, and so precedes every initializer that computes.

    IREE examines the processor only as it loads native code, and until then denies every extension. So a module
    without such code, which needs none of them, gets no guard.
    """
    operations = [each.operation for each in module.regions[0].blocks[0].operations]
    if any(".executable" in operation.name for operation in operations):
        device = next(operation for operation in operations if operation.name == "util.global")
        parsed = ir.Module.parse(guard, module.context)
        parsed.body.operations[0].move_after(device)


def _first_binary(executable: ir.Operation) -> ir.Operation:
    return next(each.operation for each in executable.regions[0].blocks[0] if each.operation.name.endswith(".binary"))


def _machine_code(source: str, symbol: str, machine: str | None) -> bytes:
    kernels = _Compilation(source)
    kernels.advance_to("abi")
    kernels.phase = "stream"  # the phases between are for the host's code
    kernels.advance_to_llvm(machine)
    kernels.advance_to("hal")
    return bytes(_first_binary(ir.SymbolTable(kernels.module)[symbol]).attributes["data"])


def main(folder: str, *flags: str) -> None:
    def next_part() -> Any:
        if not (line := sys.stdin.readline()):  # the parent holds this open, and the system closes it however that dies
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)
        return json.loads(line)

    first, threads = next_part(), ThreadPoolExecutor()
    kernels, machine = first["kernels"], first["machine"]
    api._initializeGlobalCL("iree-compile", *flags, *["--iree-hal-link-executables=false"] * bool(kernels))
    codes = {symbol: threads.submit(_machine_code, path, symbol, machine) for symbol, path in kernels.items()}
    second = next_part()
    threading.Thread(target=next_part, daemon=True).start()
    _compile(codes, machine, **second)


def _compile(
    codes: Mapping[str, Future[bytes]],
    machine: str | None,
    *,
    source: str,
    archive: str,
    output: str,
    embedded: _Spans,
    guard: str,
    entry: str,
    batches_key: str,
) -> None:
    """`codes` has the machine code for each executable that lacks its bodies."""
    program = _Compilation(source)
    _embed(module := program.module, archive, embedded)
    program.advance_to("flow")
    edits.tie_terms_to_their_loops(module)
    program.run(_REGIONS_TO_BLOCKS)
    program.advance_to("stream")
    if machine:
        edits.record_batches(ir.SymbolTable(module)[entry].operation, Path(source).read_text(), batches_key)
        _add_guard(module, guard)
        edits.use_the_allocator(module)
    program.advance_to_llvm(machine)
    if codes:
        program.link_all_but(codes)
    program.advance_to("hal")
    for symbol, code in codes.items():
        binary = _first_binary(ir.SymbolTable(module)[symbol])
        spelled = f'dense<"0x{code.result().hex()}"> : vector<{len(code.result())}xi8>'
        binary.attributes["data"] = ir.Attribute.parse(spelled, module.context)
    program.advance_to("end")
    program.write(output)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except _Failed:
        os._exit(1)
    os._exit(0)  # freeing it all would take a while
