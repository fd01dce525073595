"""From lowered text to an IREE module."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from prism_passes.errors import ModelError, first_line
from prism_passes.lowering.driver import Lowered
from prism_passes.lowering.pooling import use_the_allocator

_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-input-demote-f64-to-f32=false",
)
_FAST = (
    "--iree-opt-level=O3",
    # With it, a softmax over a dynamic axis exceeds the stack limit.
    "--iree-dispatch-creation-enable-aggressive-fusion=false",
)
# IREE's fusions fail on some graphs, which it compiles without them.
_PLAIN = ("--iree-opt-level=O0",)


def compile_module(lowered: Lowered) -> bytes:
    with tempfile.TemporaryDirectory(prefix="onnx-prism-") as folder:
        source, streams, output = (Path(folder, name) for name in ("model.mlirbc", "streams.mlirbc", "model.vmfb"))
        _write_bytecode(lowered, source)
        for tuning in _FAST, _PLAIN:
            if problem := _run(source, streams, *tuning, "--compile-to=stream", "--emit-mlir-bytecode"):
                continue
            _edit(streams, use_the_allocator)
            if not (problem := _run(streams, output, *tuning, "--compile-from=stream")):
                return output.read_bytes()
    raise _internal_error(lowered, problem)


def _run(source: Path, output: Path, *flags: str) -> str:
    """What went wrong, if anything. In a process of its own, a crash of the compiler is an error that we can report."""
    command = [find_tool("iree-compile"), *_FLAGS, *flags, str(source), "-o", str(output)]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    reason = re.search(r"error: (.*)", finished.stderr)
    return "" if finished.returncode == 0 else reason[1] if reason else f"it ended with status {finished.returncode}"


def _edit(path: Path, change: Callable[[ir.Module], None]) -> None:
    module, edited = ir.Module.parseFile(str(path), ir.Context()), path.with_suffix(".edited")
    change(module)
    with edited.open("wb") as file:
        module.operation.write_bytecode(file)
    del module  # its weights may be mapped from the file
    edited.replace(path)


def _write_bytecode(lowered: Lowered, path: Path) -> None:
    context = ir.Context()
    try:
        module = ir.Module.parse(lowered.text, context)
    except ir.MLIRError as error:
        raise _internal_error(lowered, error.error_diagnostics[0].message) from None
    for operation in module.body.operations:
        if load := lowered.weights.get(symbol := operation.attributes["sym_name"].value):
            contents = np.ascontiguousarray(load()).reshape(-1).view(np.uint8)
            tensor_type = operation.attributes["type"].value
            operation.attributes["initial_value"] = ir.DenseResourceElementsAttr.get_from_buffer(
                contents, symbol, tensor_type, alignment=1, context=context
            )
    with path.open("wb") as file:
        module.operation.write_bytecode(file)


def _internal_error(lowered: Lowered, reason: str) -> ModelError:
    return ModelError.about(
        lowered.file, f"IREE could not compile this model, which is a bug to report: {first_line(reason)}"
    )
