"""Timing contenders side by side."""

import os
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SETTLE_SECONDS, _MOST_WAITS = 0.02, 50
_SECONDS_OF_A_TURN = 0.1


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


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next contender."""
    for _ in range(_MOST_WAITS):
        before = time.process_time()
        time.sleep(_SETTLE_SECONDS)
        if time.process_time() - before < _SETTLE_SECONDS / 10:
            return


def milliseconds(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Medians. The contenders take turns within each round, so that they share the machine's moods."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            _wait_until_idle()
            calls = int(_SECONDS_OF_A_TURN / timeit.timeit(run, number=1)) + 1  # this wakes the contender's threads
            times[name].append(statistics.median(timeit.repeat(run, number=1, repeat=calls)) * 1e3)
    return {name: statistics.median(samples) for name, samples in times.items()}


def session_of(model: onnx.ModelProto | Path) -> Any:
    import onnxruntime  # not for the processes whose memory is measured

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = CORES, 3
    return onnxruntime.InferenceSession(model if isinstance(model, Path) else model.SerializeToString(), options)
