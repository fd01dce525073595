"""`iree-compile`, with our edits before and between its stages. Arguments: a folder, "program" or "kernels", and flags.

The job comes later, on standard input, in lines of JSON. It runs in a process of its own, so that a crash is an error
that we can report; and two jobs in one would race to register LLVM's targets. The stages cannot be separate runs of
`iree-compile` itself, because the bytecode between them loses the weights.
"""

import ctypes
import json
import mmap
import os
import shutil
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from iree.compiler import ir
from iree.compiler.api import ctypes_dl as api

from prism_passes.backend.iree import edits

_Spans = Mapping[str, Sequence[int]]
_messages = SimpleQueue[Any]()
_SECONDS_BETWEEN_RELEASES = 0.02
_REGIONS_TO_BLOCKS = "util.func(convert-scf-to-cf)"
"""IREE's scheduler does not wait for a tensor that only a nested region reads, and then drops the work on it."""


def _require(has_succeeded: bool) -> None:
    if not has_succeeded:
        raise RuntimeError("a pass failed")


class _Compilation:
    """A module on its way through IREE's pipeline."""

    def __init__(self, source: str, *flags: str) -> None:
        api._initializeGlobalCL("iree-compile", *flags)
        self._session, self.phase = api.Session(), ""
        self._session.context  # noqa: B018  (the bindings must own the context before they are handed a module of it)
        self._invocations = [parser := self._session.invocation()]
        parser.enable_console_diagnostics()
        _require(parser.parse_source(api.Source.open_file(self._session, source)))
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
        _require(invocation.execute())

    def run(self, passes: str) -> None:
        _require(self._invocation().execute_text_pass_pipeline(passes))

    def advance_to_llvm(self, machine: str | None) -> None:
        self.advance_to("executable-targets")
        if machine:
            edits.keep_subnormals(self.module, machine)
            edits.assume_no_alignment(self.module)

    def link_all_but(self, symbol: str) -> None:
        """The linker takes every executable that it finds."""
        invocation, apart = self._invocation(), ir.SymbolTable(self.module)[symbol].detach_from_parent()
        _require(invocation.execute_text_pass_pipeline("iree-llvmcpu-link-executables{target=llvm-cpu}"))
        self.module.regions[0].blocks[0].append(apart)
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


def _binary(module: ir.Operation, symbol: str) -> ir.Operation:
    parts = (each.operation for each in ir.SymbolTable(module)[symbol].regions[0].blocks[0])
    return next(part for part in parts if part.name == "hal.executable.binary")


def _compile_kernels(flags: Sequence[str], *, source: str, output: str, symbol: str, machine: str) -> None:
    kernels = _Compilation(source, *flags)
    kernels.advance_to("abi")
    kernels.phase = "stream"  # the phases between are for the host's code
    kernels.advance_to_llvm(machine)
    kernels.advance_to("hal")
    Path(output).write_bytes(bytes(_binary(kernels.module, symbol).attributes["data"]))


def _compile_program(
    flags: Sequence[str],
    *,
    source: str,
    archive: str,
    output: str,
    symbol: str | None,
    machine: str | None,
    embedded: _Spans,
    guard: str,
    batches: tuple[str, str],
) -> None:
    """The executable with this symbol lacks its bodies, and gets their machine code from the next message."""
    program = _Compilation(source, *flags, *["--iree-hal-link-executables=false"] * bool(symbol))
    _embed(module := program.module, archive, embedded)
    program.advance_to("flow")
    edits.tie_terms_to_their_loops(module)
    program.run(_REGIONS_TO_BLOCKS)
    program.advance_to("stream")
    if machine:
        edits.record_batches(ir.SymbolTable(module)[batches[0]].operation, Path(source).read_text(), batches[1])
        _add_guard(module, guard)
        edits.use_the_allocator(module)
    program.advance_to_llvm(machine)
    if symbol:
        program.link_all_but(symbol)
    program.advance_to("hal")
    if symbol:
        code = Path(_messages.get()["binary"]).read_bytes()
        spelled = f'dense<"0x{code.hex()}"> : vector<{len(code)}xi8>'
        _binary(module, symbol).attributes["data"] = ir.Attribute.parse(spelled, module.context)
    program.advance_to("end")
    program.write(output)


def _listen(folder: str) -> None:
    """The parent holds our standard input open, and the system closes that however the parent dies."""
    for line in sys.stdin:
        _messages.put(json.loads(line))
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_listen, args=sys.argv[1:2], daemon=True).start()
    try:
        (_compile_kernels if sys.argv[2] == "kernels" else _compile_program)(sys.argv[3:], **_messages.get())
    except Exception as error:
        print(f"error: {error}", file=sys.stderr, flush=True)  # after IREE's own, if it has any
        os._exit(1)
    os._exit(0)  # freeing it all would take a while
