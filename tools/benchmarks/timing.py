"""Timing contenders side by side."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx
import onnxruntime

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SETTLE_SECONDS = 0.05  # thread pools spin for a while after their work, which would slow the next contender


@dataclass(frozen=True)
class Comparison:
    table: str
    work: str
    ours: float
    peer: str
    theirs: float
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def milliseconds(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Medians. The contenders take turns within each round, so that they share the machine's moods."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(_SETTLE_SECONDS)
            run()  # wakes the contender's threads
            start = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(samples) for name, samples in times.items()}


def session_of(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = CORES, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
