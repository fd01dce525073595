"""From lowered text to an IREE module."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from iree.compiler import ir

from prism_passes.errors import ModelError, first_line
from prism_passes.lowering.driver import Lowered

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
        source, output = Path(folder, "model.mlirbc"), Path(folder, "model.vmfb")
        _write_bytecode(lowered, source)
        for tuning in _FAST, _PLAIN:
            if not (problem := _run(source, output, *_FLAGS, *tuning)):
                return output.read_bytes()
    raise _internal_error(lowered, problem)


def _run(source: Path, output: Path, *flags: str) -> str:
    """What went wrong, if anything."""
    command = [sys.executable, "-P", "-m", f"{__package__}.iree_process", str(source), str(output), *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
    reason = re.search(r"error: (.*)", finished.stderr)
    return "" if finished.returncode == 0 else reason[1] if reason else f"it ended with status {finished.returncode}"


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
