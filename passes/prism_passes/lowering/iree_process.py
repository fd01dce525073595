"""`iree-compile`, with our edit between two of its stages. Arguments: the source, the output, and its flags.

It runs in a process of its own, so that a crash is an error that we can report. The stages cannot be two runs of
`iree-compile` itself, because the bytecode between them loses the weights.
"""

import ctypes
import sys

from iree.compiler.api import ctypes_dl as api

from prism_passes.lowering.pooling import use_the_allocator


def _set_phase(invocation: api.Invocation, end: str, phase: bytes) -> None:
    setter = getattr(api._dylib, f"ireeCompilerInvocationSetCompile{end}Phase")
    setter(ctypes.c_void_p(invocation._inv_p), phase)


def main(source: str, output: str, *flags: str) -> bool:
    api._initializeGlobalCL("iree-compile", *flags)
    session = api.Session()
    session.context  # noqa: B018  (the bindings must own the context before they are handed a module of it)
    first, second = session.invocation(), session.invocation()
    first.enable_console_diagnostics()
    _set_phase(first, "To", b"stream")
    if not first.parse_source(api.Source.open_file(session, source)) or not first.execute():
        return False
    module = first.export_module()
    use_the_allocator(module)
    second.enable_console_diagnostics()
    _set_phase(second, "From", b"stream")
    second.import_module(module)
    if not second.execute():
        return False
    with api.Output.open_file(output) as file:
        second.output_vm_bytecode(file)
        file.keep()
    return True


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
