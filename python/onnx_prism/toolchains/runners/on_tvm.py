"""TVM's Relax frontend, compiling for this processor."""

from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

PRECISION = "float32"


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    module = relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load(model)))
    machine = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, feeds.values()))
    listed = [results] if len(outputs) == 1 else results
    return [each.numpy() if hasattr(each, "numpy") else list(each) for each in listed], True  # or it is a shape
