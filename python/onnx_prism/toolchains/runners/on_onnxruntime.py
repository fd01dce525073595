"""onnxruntime's CPU provider, with its optimiser on, as users run it."""

from typing import Any

import onnxruntime

PRECISION = "float32"


def run(model: str, feeds: dict[str, Any], outputs: list[str]) -> tuple[list[Any], bool]:
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(outputs, feeds), True
