"""Verification: a pass, a failure, or an honest "inconclusive"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnx_prism.model import Model
from onnx_prism.model_files import Source
from onnx_prism.runtime import Compiled
from onnx_prism.verification.comparison import Difference, Tolerance, compare
from onnx_prism.verification.evaluators import EvaluationError, Evaluator, LoadError, Outputs, evaluators_for
from onnx_prism.verification.original import GIVE_INPUTS, Run, given_run, inconclusive, made_runs
from prism_passes.errors import Diagnostic, ModelError, Place, printable


@dataclass
class Report:
    file: str
    runs: list[str] = field(default_factory=list)
    differences: dict[str, Difference] = field(default_factory=dict)

    def __str__(self) -> str:
        outputs = [
            f"output '{name}': largest error {difference.largest_error:.3g}"
            if difference.numbers or difference.problem or not difference.elements
            else f"output '{name}': nothing but NaN"
            for name, difference in self.differences.items()
        ]
        return "\n".join(map(printable, [*self.runs, *outputs]))

    def raise_unless_passed(self) -> None:
        problems = [
            f"results differ in output '{name}': {d.problem}" for name, d in self.differences.items() if d.problem
        ]
        if problems:
            raise ModelError(*(Diagnostic(Place(self.file), problem) for problem in problems))
        if only_nan := [name for name, d in self.differences.items() if d.elements and not d.numbers]:
            raise inconclusive(self.file, f"output '{only_nan[0]}' is nothing but NaN; {GIVE_INPUTS}")
        if not any(difference.numbers for difference in self.differences.values()):
            raise inconclusive(self.file, f"the outputs are empty; {GIVE_INPUTS}")


def verify(before: Source, after: Model | Compiled, file: str, inputs_file: str | None, tolerance: Tolerance) -> Report:
    """Compare `after` with the original, on the arrays in a file or else on inputs made for it."""
    report, evaluators = Report(file), evaluators_for(after)
    for run in [given_run(before, inputs_file)] if inputs_file else made_runs(before):
        runtime, actual = _run_after(evaluators, run, file)
        oracle, differences = _judge(run, actual, tolerance)
        shapes = ", ".join(f"{name} {[*array.shape]}" for name, array in run.feeds.items()) or "no inputs"
        report.runs.append(f"{shapes}: {runtime}, against the original on {oracle}")
        for name, difference in differences.items():
            report.differences[name] = report.differences.get(name, Difference()) | difference
    return report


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
    raise ModelError.about(file, f"results differ: the original has results, and this does not run: {failures[0]}")


def _judge(run: Run, actual: Outputs, tolerance: Tolerance) -> tuple[str, dict[str, Difference]]:
    """No runtime gets every original right, so a failure gets a second opinion."""

    def differences_from(expected: Outputs) -> dict[str, Difference]:
        missing = Difference(math.inf, "it is missing")
        return {
            name: compare(expected[name], actual[name], tolerance) if name in actual else missing for name in expected
        }

    def agree(differences: dict[str, Difference]) -> bool:
        return not any(difference.problem for difference in differences.values())

    differences = differences_from(run.outputs)
    for evaluator in () if agree(differences) else run.untried:
        try:
            if agree(second := differences_from(evaluator(run.feeds))):
                return f"{evaluator.name} (which {run.oracle} disagrees with)", second
        except EvaluationError:
            continue
    return run.oracle, differences
