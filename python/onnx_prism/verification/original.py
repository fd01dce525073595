"""Getting the original's results: on given inputs, or on inputs made for it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from onnx_prism import npz
from onnx_prism.feeds import check_feed
from onnx_prism.model_files import Source
from onnx_prism.verification.comparison import Tolerance, compare
from onnx_prism.verification.evaluators import EvaluationError, Evaluator, Feeds, LoadError, Outputs, evaluators_for
from onnx_prism.verification.inputs import TRIALS, InputMaker
from prism_passes.errors import ModelError

GIVE_INPUTS = "give valid inputs with --inputs FILE.npz"


@dataclass(frozen=True)
class Run:
    feeds: Feeds
    outputs: Outputs
    oracle: str
    untried: Sequence[Evaluator]
    """Evaluators that could give a second opinion."""
    is_recorded: bool = False


def inconclusive(file: str, reason: str) -> ModelError:
    return ModelError.about(file, f"verification is inconclusive: {reason}")


def given_run(source: Source, inputs_file: str) -> Run:
    arrays, model = npz.read(inputs_file), source.model()
    graph = model.proto.graph
    defaults = {tensor.name for tensor in graph.initializer}
    if missing := [info.name for info in graph.input if info.name not in arrays and info.name not in defaults]:
        raise ModelError.about(
            inputs_file, f"it has no array for input '{missing[0]}'; name the arrays after the inputs"
        )
    feeds = {info.name: arrays[info.name] for info in graph.input if info.name in arrays}
    for name, declared in model.input_types().items():
        if name in feeds and declared.dtype.kind != "O":
            check_feed(inputs_file, name, feeds[name], declared.dtype, declared.shape)
    try:
        return _first_that_runs(evaluators_for(model), lambda: [feeds])
    except EvaluationError as error:
        if all(info.name in arrays for info in graph.output):
            recorded = {info.name: arrays[info.name] for info in graph.output}
            return Run(feeds, recorded, f"its results in {inputs_file}", [], is_recorded=True)
        remedy = f"correct the inputs, or store the expected outputs by name in {inputs_file}"
        raise inconclusive(source.file, f"the original does not run ({error}); {remedy}") from None


def made_runs(source: Source) -> Iterator[Run]:
    evaluators = evaluators_for(source.model())
    try:
        maker = InputMaker(source)
        for trial in TRIALS:
            # NaN may come from a log or a root of negative inputs, so it earns the trial a second try.
            for positive in False, True:
                run = _first_that_runs(evaluators, functools.partial(maker.candidates, trial, positive=positive))
                yield run
                counted = [compare(output, output, Tolerance()) for output in run.outputs.values()]
                if all(difference.numbers == difference.elements for difference in counted):
                    break
    except EvaluationError as error:
        remedy = f"{GIVE_INPUTS}, with the expected outputs if no runtime has its operators"
        raise inconclusive(source.file, f"the original does not run ({error}); {remedy}") from None


def _first_that_runs(evaluators: Sequence[Evaluator], candidates: Callable[[], Iterable[Feeds]]) -> Run:
    failures = []
    for position, evaluator in enumerate(evaluators):
        for feeds in candidates():
            try:
                return Run(feeds, evaluator(feeds), evaluator.name, evaluators[position + 1 :])
            except EvaluationError as error:
                failures.append(error)
                if isinstance(error, LoadError):
                    break
    raise failures[0] if failures else EvaluationError("no sizes were found that fit its inputs")
