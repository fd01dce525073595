"""Running a rewritten model or a module against the original."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from onnx_prism.model import Model
from onnx_prism.model_files import MLIR, Source, format_of
from onnx_prism.progress import progress
from onnx_prism.runtime import Compiled
from onnx_prism.verification import randomness
from onnx_prism.verification.blame import Culprit, blame, blame_for_failure
from onnx_prism.verification.comparison import Difference, Tolerance, compare, is_rounding_noise
from onnx_prism.verification.counterparts import Counterparts
from onnx_prism.verification.divergence import Evaluators, find_divergence
from onnx_prism.verification.evaluators import EvaluationError, Evaluator, LoadError, Outputs, evaluators_for
from onnx_prism.verification.original import Run, given_run, inconclusive, made_runs
from onnx_prism.verification.precision import precisions
from onnx_prism.verification.report import Report, RunRecord
from onnx_prism.verification.sensitivity import sensitivity_notes
from onnx_prism.verification.ties import settle_ties
from prism_passes.errors import Error, Refusal

_Differences = dict[str, Difference]
_Pass = tuple[str, _Differences]
"""What the results agree with, and how nearly."""


@dataclass(frozen=True)
class Candidate:
    """What should compute the same as the original, and what is known of how it was made."""

    subject: Model | Compiled
    file: str
    recompile: Callable[[Model], Compiled] | None = None
    """A module shows its inner values only if it is compiled again, with those as outputs."""


def verify(before: Source, after: Candidate, inputs_file: str | None, tolerance: Tolerance) -> Report:
    """On the arrays in a file, or else on inputs made for the original."""
    report, evaluators, first_failure = Report(after.file), evaluators_for(after.subject), None
    with progress(f"verifying {after.file}"):
        tolerance = replace(tolerance, precisions=precisions(before.program()))
        for run in [given_run(before, inputs_file)] if inputs_file else made_runs(before):
            try:
                runtime, actual = _run_after(evaluators, run, after.file)
            except EvaluationError as error:
                report.failure, first_failure = str(error), first_failure or run
                break
            oracle, differences = run.oracle, _differences(run.outputs, actual, tolerance)
            if not _agree(differences):
                _require_equal_draws(before, after, run, runtime)
                oracle, differences = _second_opinion(before, after, run, actual, tolerance) or (oracle, differences)
            report.runs.append(RunRecord({name: [*x.shape] for name, x in run.feeds.items()}, runtime, oracle))
            for name, difference in differences.items():
                report.differences[name] = report.differences.get(name, Difference()) | difference
                first_failure = first_failure or (run if difference.problem else None)
    if first_failure:
        report.culprit = _culprit(before, after, report, first_failure, tolerance)
        report.notes = sensitivity_notes(before.model(), first_failure, report.differences, tolerance)
    return report


def _differences(expected: Outputs, actual: Outputs, tolerance: Tolerance) -> _Differences:
    missing = Difference.total("it is missing")
    return {
        name: compare(expected[name], actual[name], tolerance.of(name)) if name in actual else missing
        for name in expected
    }


def _agree(differences: _Differences) -> bool:
    return not any(difference.problem for difference in differences.values())


def _require_equal_draws(before: Source, after: Candidate, run: Run, runtime: str) -> None:
    drawn = randomness.draws(before.model())
    is_alike = isinstance(after.subject, Model) and randomness.draws(after.subject) == drawn and runtime == run.oracle
    if drawn and not is_alike:
        remedy = "give --inputs that turn the noise off, or verify the model without it"
        raise inconclusive(after.file, f"the results differ, but so do the random numbers drawn; {remedy}")


def _inner_view(before: Source, after: Candidate, run: Run) -> tuple[Counterparts, Sequence[Evaluators]]:
    """The two graphs, and what runs each with its inner values as outputs."""
    original, subject, recompile = before.model(), after.subject, after.recompile
    if run.is_recorded or not (isinstance(subject, Model) or recompile):
        raise Refusal("the inner values are not to be had")

    def for_original(model: Model) -> list[Evaluator]:
        return sorted(evaluators_for(model), key=lambda evaluator: evaluator.name != run.oracle)

    def for_candidate(model: Model) -> list[Evaluator]:
        return evaluators_for(recompile(model) if recompile else model)

    if isinstance(subject, Model):
        has_own_names = MLIR not in (format_of(before.file), format_of(after.file))  # or the export made them up
        pair = Counterparts(original, subject, trusts_value_names=has_own_names)
    else:
        pair = Counterparts(original, original, trusts_value_names=True)
    return pair, (for_original, for_candidate)


def _culprit(before: Source, after: Candidate, report: Report, run: Run, tolerance: Tolerance) -> Culprit | None:
    outputs = [name for name, difference in report.differences.items() if difference.problem]
    try:
        pair, runtimes = _inner_view(before, after, run)
        if not outputs:
            return blame_for_failure(pair, report.failure or "")
        divergence = find_divergence(pair, outputs, run.feeds, tolerance, runtimes)
        return blame(pair, divergence) if divergence else None
    except (Error, Refusal):  # the verdict stands without a place
        return None


def _run_after(evaluators: Sequence[Evaluator], run: Run, file: str) -> tuple[str, Outputs]:
    failures = []
    for evaluator in evaluators:
        try:
            return evaluator.name, evaluator(run.feeds)
        except EvaluationError as error:
            failures.append(error)
            # To fail on inputs that the same runtime took for the original is a difference, and gets no second try.
            if evaluator.name == run.oracle and not isinstance(error, LoadError):
                break
    if run.is_recorded and all(isinstance(failure, LoadError) for failure in failures):
        raise inconclusive(file, f"no runtime loads this model either ({failures[0]}); remove the operators it lacks")
    raise failures[0]


def _second_opinion(before: Source, after: Candidate, run: Run, actual: Outputs, tolerance: Tolerance) -> _Pass | None:
    """No runtime gets every original right, and a tie has two right results."""
    if settled := _with_ties_settled(before, after, run, actual, tolerance):
        return settled
    for evaluator in run.untried:
        try:
            other = replace(run, oracle=evaluator.name, outputs=evaluator(run.feeds))
        except EvaluationError:
            continue
        if _agree(differences := _differences(other.outputs, actual, tolerance)):
            return f"{other.oracle} (which {run.oracle} disagrees with)", differences
        if passed := _with_ties_settled(before, after, other, actual, tolerance):
            return passed
        if passed := _within_rounding_noise(run, other, actual, tolerance):
            return passed
    return None


def _with_ties_settled(
    before: Source, after: Candidate, run: Run, actual: Outputs, tolerance: Tolerance
) -> _Pass | None:
    with suppress(Error, Refusal):
        pair, runtimes = _inner_view(before, after, run)
        settled = settle_ties(pair, run.feeds, tolerance, runtimes)
        if settled and _agree(differences := _differences(settled.outputs, actual, tolerance)):
            return f"{run.oracle}, with {settled.ties} of its roundings settled the other way at a tie", differences
    return None


def _within_rounding_noise(run: Run, other: Run, actual: Outputs, tolerance: Tolerance) -> _Pass | None:
    differences = _differences(run.outputs, actual, tolerance)
    if all(
        name in actual and is_rounding_noise(run.outputs[name], other.outputs[name], actual[name], tolerance.of(name))
        for name, difference in differences.items()
        if difference.problem
    ):
        excused = {name: replace(difference, problem=None) for name, difference in differences.items()}
        return f"{run.oracle}, from which float16's rounding takes {other.oracle} about as far", excused
    return None
