"""Getting the original's results: on given inputs, or on inputs made for it."""

import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from onnx_prism.io import npz
from onnx_prism.io.model import Model, nodes_in
from onnx_prism.runtime import Compiled, check_feed
from onnx_prism.verification.comparison import Tolerance, compare
from onnx_prism.verification.distributions import DOMAINS, Domain
from onnx_prism.verification.inputs import TRIALS, InputMaker, Layout, Trial
from onnx_prism.verification.oracles.evaluators import EvaluationError, Evaluator, Feeds, LoadError, Outputs, Runtimes
from onnx_prism.verification.randomness import draws
from prism_passes.errors import Diagnostic, ModelError, Place
from prism_passes.reading import PathLike

Inputs = PathLike | Mapping[str, npt.ArrayLike]

GIVE_INPUTS = "give valid inputs with --inputs FILE.npz"
# Small models have few elements to hit a fault with, and are quick, so they get more probes. Work counts weights.
_MOST_EXTRA_PROBES, _WORK_FOR_EXTRA_PROBES, _WORK_OF_A_NODE, _WORK_OF_AN_ELEMENT = 150, 60_000_000, 3000, 100
_MOST_BYTES_IN_MEMORY = 2**24


@dataclass(frozen=True)
class Run:
    feeds: Feeds
    outputs: Outputs
    oracle: str
    evaluator: Evaluator | None
    """None if the results were recorded."""
    probe: str | None = None
    """What is unusual about the inputs."""


class Inconclusive(ModelError):
    """Nothing shows whether the two agree."""


def inconclusive(file: str, reason: str) -> Inconclusive:
    return Inconclusive(Diagnostic(Place(file), f"verification is inconclusive: {reason}"))


def given_run(model: Model, runtimes: Runtimes, inputs: Inputs) -> Run:
    arrays = {name: np.asarray(x) for name, x in inputs.items()} if isinstance(inputs, Mapping) else npz.read(inputs)
    inputs_file, graph = "inputs" if isinstance(inputs, Mapping) else str(inputs), model.proto.graph
    defaults = {tensor.name for tensor in graph.initializer}
    if missing := [info.name for info in graph.input if info.name not in arrays and info.name not in defaults]:
        raise ModelError.about(
            inputs_file, f"it has no array for input '{missing[0]}'; name the arrays after the inputs"
        )
    feeds = {info.name: arrays[info.name] for info in graph.input if info.name in arrays}
    for name, declared in model.input_types().items():
        if name in feeds and declared.dtype.kind != "O":
            check_feed(inputs_file, name, feeds[name], declared.dtype, declared.shape)
            feeds[name] = feeds[name].astype(declared.dtype, copy=False)
    failures = []
    for evaluator in runtimes.all:
        try:
            return _run(evaluator, feeds)
        except EvaluationError as error:
            failures.append(error)
    if all(info.name in arrays for info in graph.output):
        return Run(
            feeds, {info.name: arrays[info.name] for info in graph.output}, f"its results in {inputs_file}", None
        )
    raise _does_not_run(model, failures, f"correct the inputs, or store the expected outputs by name in {inputs_file}")


def made_runs(model: Model, runtimes: Runtimes, maker: InputMaker) -> Iterator[Run]:
    layouts = []
    for trial in TRIALS:
        layout, runs = _ordinary_runs(model, runtimes.all, maker, trial)
        layouts.append(layout)
        yield from runs.values()
    domain, run = min(runs.items(), key=lambda each: _nan_count(each[1]))
    assert run.evaluator
    for probe in maker.probes(layouts, _extra_probes(model, run)):
        for feeds in probe.candidates(domain):
            with suppress(EvaluationError):
                yield _run(run.evaluator, feeds, probe.description)
                break


def in_advance(runs: Iterable[Run], runtimes: Runtimes) -> Iterator[Run]:
    """All are made and put aside first, so that memory holds one model and one run at a time."""
    with tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY) as spool:
        emptied = []
        for run in runs:
            pickle.dump((run.feeds, run.outputs), spool)
            emptied.append(replace(run, feeds={}, outputs={}))
        runtimes.unload()
        spool.seek(0)
        for run in emptied:
            feeds, outputs = pickle.load(spool)
            yield replace(run, feeds=feeds, outputs=outputs)


def _nan_count(run: Run) -> int:
    counted = [compare(output, output, Tolerance()) for output in run.outputs.values()]
    return sum(difference.elements - difference.numbers for difference in counted)


def _extra_probes(model: Model, run: Run) -> int:
    weights = sum(math.prod(tensor.dims) for tensor in model.tensors())
    elements = sum(np.size(x) for x in (*run.feeds.values(), *run.outputs.values()) if isinstance(x, np.ndarray))
    work = weights + _WORK_OF_A_NODE * sum(1 for _ in nodes_in(model.proto)) + _WORK_OF_AN_ELEMENT * elements
    most = _MOST_EXTRA_PROBES // (10 if draws(model) else 1)  # which is loaded again for each run
    return min(most, _WORK_FOR_EXTRA_PROBES // max(work, 1))


def _run(evaluator: Evaluator, feeds: Feeds, probe: str | None = None) -> Run:
    return Run(feeds, evaluator(feeds), evaluator.name, evaluator, probe)


def _ordinary_runs(
    model: Model, evaluators: Iterable[Evaluator], maker: InputMaker, trial: Trial
) -> tuple[Layout, dict[Domain, Run]]:
    """At the first sizes that the model runs on. An error or a NaN earns a try in a narrower domain."""
    failures, runs = [], {}
    for evaluator in evaluators:
        for layout in maker.layouts(trial):
            for domain in DOMAINS:
                try:
                    runs[domain] = _run(evaluator, trial.feeds(layout, domain))
                except EvaluationError as error:
                    failures.append(error)
                if domain in runs and not _nan_count(runs[domain]):
                    break
            if runs:
                return layout, runs
            if isinstance(failures[-1], LoadError):
                break
    raise _does_not_run(model, failures or [EvaluationError("no sizes were found that fit its inputs")], GIVE_INPUTS)


def _does_not_run(model: Model, failures: Sequence[EvaluationError], remedy: str) -> ModelError:
    if rejections := [error for error in failures if not isinstance(error, LoadError)]:
        return inconclusive(model.file, f"the original does not run ({rejections[0]}); {remedy}")
    return no_oracle(model.file, failures[-1], "store inputs and their expected outputs by name in --inputs FILE.npz")


def no_oracle(file: str, failure: EvaluationError, remedy: str) -> ModelError:
    return inconclusive(file, f"no runtime here is known to compute it rightly ({failure}); {failure.remedy or remedy}")


def fixed_sizes(before: Model, after: Model | Compiled) -> dict[str, list[int]]:
    """The shape of each input that is static only afterwards."""
    old, fixed = before.input_types(), after.input_types() if isinstance(after, Model) else after._input_types()
    return {
        name: [size or 0 for size in new.shape or ()]
        for name, new in fixed.items()
        if name in old and new.is_static and not old[name].is_static and old[name].merged(new)
    }
