"""`iree-compile`, with our edits before and between its stages. Arguments: a JSON file with the job, and its flags.

It runs in a process of its own, so that a crash is an error that we can report. The stages cannot be separate runs of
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

from iree.compiler import ir
from iree.compiler.api import ctypes_dl as api

from prism_passes.backend.iree.edits import (
    assume_no_alignment,
    keep_subnormals,
    tie_terms_to_their_loops,
    use_the_allocator,
)

_Spans = Mapping[str, Sequence[int]]
_SECONDS_BETWEEN_RELEASES = 0.02
_REGIONS_TO_BLOCKS = "util.func(convert-scf-to-cf)"
"""IREE's scheduler does not wait for a tensor that only a nested region reads, and then drops the work on it."""


def _stages(session: api.Session, **phases: str) -> api.Invocation:
    """The part of the pipeline `From` the end of one phase `To` the end of another."""
    invocation = session.invocation()
    invocation.enable_console_diagnostics()
    for end, phase in phases.items():
        setter = getattr(api._dylib, f"ireeCompilerInvocationSetCompile{end}Phase")
        setter(ctypes.c_void_p(invocation._inv_p), phase.encode())
    return invocation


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


def main(
    flags: Sequence[str],
    *,
    source: str,
    archive: str,
    output: str,
    embedded: _Spans,
    machine: str | None,
    guard: str,
) -> bool:
    api._initializeGlobalCL("iree-compile", *flags)
    session = api.Session()
    session.context  # noqa: B018  (the bindings must own the context before they are handed a module of it)
    to_flow = _stages(session, To="flow")
    to_stream = _stages(session, From="flow", To="stream")
    to_llvm = _stages(session, From="stream", To="executable-targets")
    to_the_end = _stages(session, From="executable-targets")
    if not to_flow.parse_source(api.Source.open_file(session, source)):
        return False
    module = to_flow.export_module()
    for stages in to_stream, to_llvm, to_the_end:
        stages.import_module(module)

    _embed(module, archive, embedded)
    if not to_flow.execute():
        return False
    tie_terms_to_their_loops(module)
    if not (to_stream.execute_text_pass_pipeline(_REGIONS_TO_BLOCKS) and to_stream.execute()):
        return False
    if machine:
        _add_guard(module, guard)
        use_the_allocator(module)
    if not to_llvm.execute():
        return False
    if machine:
        keep_subnormals(module, machine)
        assume_no_alignment(module)
    if not to_the_end.execute():
        return False
    with api.Output.open_file(output) as file:
        to_the_end.output_vm_bytecode(file)
        file.keep()
    return True


def _end_with_the_parent(folder: Path) -> None:
    """It holds our standard input open, and the system closes that however the parent dies."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, args=[Path(sys.argv[1]).parent], daemon=True).start()
    sys.exit(not main(sys.argv[2:], **json.loads(Path(sys.argv[1]).read_text())))
