"""How fast this machine multiplies and reads."""

import os
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import ModelProto, numpy_helper, parser

from onnx_prism.runtime import Compiled

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_ROWS, _SIDE, _BYTES_READ, _TRIES = 3840, 384, 2**28, 5


def multiply_adds_per_second(compile: Callable[[ModelProto], Compiled]) -> float:
    """In a product of float32 whose weights stay in the cache."""
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g (float[n, {_SIDE}] x) => (y) {{ y = MatMul(x, w) }}'
    )
    model.graph.initializer.append(numpy_helper.from_array(np.ones((_SIDE, _SIDE), np.float32), "w"))
    module, feeds = compile(model), {"x": np.ones((_ROWS, _SIDE), np.float32)}
    return _ROWS * _SIDE**2 / min(timeit.repeat(lambda: module.run(feeds), number=1, repeat=8 * _TRIES))


def bytes_per_second(threads: int) -> float:
    parts = np.array_split(np.ones(_BYTES_READ // 4, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        return _BYTES_READ / min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=_TRIES))
