"""`profile`."""

import math
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from onnx_prism import runtime
from onnx_prism.api import compiling
from onnx_prism.io import model_files, npz
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.profiling import dispatches, limits, peer
from onnx_prism.progress import Listener, progress
from onnx_prism.runtime import Compiled
from onnx_prism.verification.original import Inputs
from prism_passes.backend.pipeline import CompilePipeline
from prism_passes.dialect import types
from prism_passes.dialect.types import Array
from prism_passes.errors import Diagnostic, ModelError, Place, UsageError

_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 1, 3, 50


@dataclass(frozen=True)
class KernelTime:
    nodes: list[str]
    operators: list[str]
    ms: float
    limit_ms: float | None
    """None where the data decide how much there is to do."""
    bound_by: str | None
    """Either "arithmetic" or "memory"."""
    against_ms: float | None


@dataclass(frozen=True)
class Profile:
    model: str
    threads: int
    ms: float
    """Of a whole call, with what lies between the kernels."""
    against: str | None
    against_ms: float | None
    multiply_adds_per_second: float
    bytes_per_second: float
    kernels: list[KernelTime]
    """From the slowest down."""


def profile(
    model: ModelLike | Compiled, *, inputs: Inputs | None = None, against: str | None = None, threads: int | None = None
) -> Profile:
    """Time each kernel of a model or a module on the CPU, beside its limit, and perhaps `against="onnxruntime"`."""
    return profiled(model, inputs, against, threads, Listener())


def profiled(
    model: ModelLike | Compiled, inputs: Inputs | None, against: str | None, threads: int | None, listener: Listener
) -> Profile:
    if against not in (None, "onnxruntime"):
        raise UsageError(f"against is {against!r}, but must be 'onnxruntime'")
    threads, source = runtime.checked_threads(threads), None
    if isinstance(model, Compiled):
        module = Compiled(model._module, model._file, threads or model._threads)
    elif isinstance(model, str | Path) and not model_files.known_format(model):
        module = runtime.load(model, threads=threads)
    else:
        source = _with_names(Source.open(model, in_place=True))
        module = compiling.built(source, CompilePipeline(), listener, threads)
    if against and source is None:
        raise UsageError("--against needs the model, and not its compiled module")
    if module._module.origin.device != "cpu":
        raise ModelError.about(module._file, "only a module for the CPU can be profiled; compile it without --device")
    feeds = _feeds(module, inputs, listener)
    with tempfile.TemporaryDirectory(prefix="onnx-prism-") as folder, progress(f"profiling {module._file}"):
        return _measured(module, source if against else None, feeds, Path(folder))


def _with_names(source: Source) -> Source:
    """A node without one is called after its result."""
    model = source.model().copy()
    for node in model.proto.graph.node:
        node.name = node.name or next(filter(None, node.output), "")
    return Source(source.file, model)


def _feeds(module: Compiled, inputs: Inputs | None, listener: Listener) -> dict[str, Array]:
    if inputs is not None:
        arrays = (
            {name: np.asarray(x) for name, x in inputs.items()} if isinstance(inputs, Mapping) else npz.read(inputs)
        )
        return module._feeds_among(arrays)
    random, feeds = np.random.default_rng(0), {}
    for name, tensor in module._input_types().items():
        shape = [1 if size is None else size for size in tensor.shape or ()]
        feeds[name] = np.asarray(random.random(shape) if tensor.dtype in types.FLOATS else np.ones(shape), tensor.dtype)
    if not all(tensor.is_static for tensor in module._input_types().values()):
        guess = "each dynamic size is taken as 1; give real inputs with --inputs FILE.npz"
        listener.warn([Diagnostic(Place(module._file), guess, "warning")])
    return feeds


def _medians(runs: Sequence[Callable[[], object]]) -> tuple[list[float], int]:
    """In seconds, and the number of calls. They take turns."""
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_CALLS or (len(rounds) < _MOST_CALLS and sum(map(sum, rounds)) < _SECONDS):
        rounds.append([])
        for run in runs:
            run()  # wakes its threads
            start = time.perf_counter()
            run()
            rounds[-1].append(time.perf_counter() - start)
    return list(map(median, zip(*rounds, strict=True))), len(rounds)


def _measured(module: Compiled, rival: Source | None, feeds: Mapping[str, Array], folder: Path) -> Profile:
    threads, runs = module._threads or limits.CORES, [lambda: module.run(feeds)]
    if rival:
        session = peer.session_for(rival.model(), feeds, threads)
        runs.append(lambda: session.run(None, feeds))
    (ours, *theirs), calls = _medians(runs)
    module.save(path := folder / "model.vmfb")
    kernels = dispatches.measure(module, path, feeds, calls, folder)
    shares: Sequence[float | None] = [None] * len(kernels)
    if rival:
        seconds = peer.seconds_by_name(rival.model(), feeds, threads, calls, folder)
        shares = [x * 1e3 for x in peer.shared_out(seconds, [x.nodes for x in kernels], rival.model().proto.graph)]
    multiplying = limits.multiply_adds_per_second(partial(compiling.compile, threads=module._threads))
    reading = limits.bytes_per_second(threads)
    rows = []
    for kernel, share in zip(kernels, shares, strict=True):
        limit, bound = max((kernel.bytes / reading, "memory"), (kernel.multiply_adds / multiplying, "arithmetic"))
        row = KernelTime(kernel.nodes, kernel.operators, kernel.seconds / threads * 1e3, limit * 1e3, bound, share)
        rows.append(
            replace(row, limit_ms=None, bound_by=None) if math.isnan(kernel.bytes + kernel.multiply_adds) else row
        )
    against, against_ms = ("onnxruntime", theirs[0] * 1e3) if theirs else (None, None)
    rows.sort(key=lambda row: -row.ms)
    return Profile(module._file, threads, ours * 1e3, against, against_ms, multiplying, reading, rows)
