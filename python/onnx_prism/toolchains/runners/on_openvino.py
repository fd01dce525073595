"""OpenVINO's CPU plugin."""

import importlib
import sys
from typing import Any

PRECISION = "float32"

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it reports to a server
openvino = importlib.import_module("openvino")


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    # On a processor with bfloat16, it computes in that unless told otherwise.
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    # It drops an input that nothing reads, and may rename one that goes straight to an output.
    names = [min(port.names & feeds.keys() or [next(iter(feeds))]) for port in compiled.inputs]
    return list(compiled([feeds[name] for name in names], share_inputs=False).to_tuple()), True
