"""Running a rewritten model or a module against the original."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from onnx import shape_inference

from onnx_prism.io.model import Model
from onnx_prism.io.model_files import MLIR, Source, format_of
from onnx_prism.progress import progress
from onnx_prism.runtime import Compiled
from onnx_prism.verification import randomness
from onnx_prism.verification.blame import Culprit, Evaluate, blame, blame_for_failure, find_divergence
from onnx_prism.verification.comparison import Difference, Tolerance, compare, precisions
from onnx_prism.verification.counterparts import Counterparts, computed_alike, kept_nodes
from onnx_prism.verification.inputs import InputMaker
from onnx_prism.verification.jitter import Jitter, Noise, settle_ties
from onnx_prism.verification.oracles.evaluators import (
    IN_FLOAT32,
    EvaluationError,
    Feeds,
    LoadError,
    Outputs,
    Runtimes,
    inlined,
    without_zipmaps,
)
from onnx_prism.verification.original import (
    GIVE_INPUTS,
    Inconclusive,
    Inputs,
    Run,
    given_run,
    in_advance,
    inconclusive,
    made_runs,
    no_oracle,
)
from onnx_prism.verification.report import Report, RunRecord
from prism_passes.dialect.types import FLOAT32
from prism_passes.errors import Error, Refusal, first_line
from prism_passes.rewrite.call import INFERENCE_ERRORS

_Differences = dict[str, Difference]
_MOST_JITTERED_RUNS = 16


@dataclass(frozen=True)
class Candidate:
    """What should compute the same as the original, and what is known of how it was made."""

    subject: Model | Compiled
    file: str
    recompile: Callable[[Model], Compiled] | None = None
    """A module shows its inner values only if it is compiled again, with those as outputs."""


def verify(before: Source, after: Candidate, inputs: Inputs | None, tolerance: Tolerance) -> Report:
    """On the given arrays, or else on inputs made for the original."""
    with progress(f"verifying {after.file}"):
        verifier = _Verifier(before, after, replace(tolerance, precisions=precisions(before.program())))
        try:
            for run in verifier.original_runs(inputs):
                if not verifier.passes(run):
                    verifier.report.first_difference = verifier.culprit(run)
                    break
        except Inconclusive as doubt:
            verifier.report.doubt = doubt
    return verifier.report


class _Verifier:
    def __init__(self, before: Source, after: Candidate, tolerance: Tolerance) -> None:
        self._before, self._after, self._tolerance = before, after, tolerance
        self._model = before.model()
        self._original, self._candidate = self._runnable(self._model, after.subject)
        self._oracles, self._runtimes = Runtimes(self._original), Runtimes(self._candidate)
        self.report = Report(after.file)

    @staticmethod
    def _runnable(before: Model, after: Model | Compiled, stream: int = 0) -> tuple[Model, Model | Compiled]:
        before = inlined(before)
        if isinstance(after, Compiled) or all(node.op_type != "ZipMap" for node in after.proto.graph.node):
            before = without_zipmaps(before)
        if isinstance(after, Compiled):
            return randomness.seeded(before, before, stream), after
        after = inlined(after)
        return randomness.seeded(before, after, stream), randomness.seeded(after, before, stream)

    def original_runs(self, inputs: Inputs | None) -> Iterator[Run]:
        if inputs is not None:
            runs = iter([given_run(self._original, self._oracles, inputs)])
        else:
            try:
                maker = InputMaker(self._before, self._after.subject)
            except EvaluationError as error:
                raise inconclusive(self._before.file, f"{error}; {GIVE_INPUTS}") from None
            runs = made_runs(self._original, self._oracles, maker)
        return in_advance(runs, self._oracles)

    def passes(self, run: Run) -> bool:
        report = self.report
        try:
            runtime, actual = self._run_candidate(run)
        except EvaluationError as error:
            report.failure, report.notes = str(error), _inputs_note(run)
            return False
        if IN_FLOAT32 in f"{run.oracle} {runtime}":
            self._tolerance = replace(self._tolerance, precision=FLOAT32)
        oracle, differences = run.oracle, self._differences(run.outputs, actual)
        if not _agree(differences):
            self._require_equal_draws(run, actual)
            oracle, differences = self._with_ties_settled(run, actual) or self._beyond_noise(run, actual, differences)
        if not (agree := _agree(differences)):
            self._require_one_opinion(run, actual)
            report.notes += _inputs_note(run)
        shapes = {name: [*x.shape] for name, x in run.feeds.items()}
        report.add(None if run.probe else RunRecord(shapes, runtime, oracle), differences)
        return agree

    def _run_candidate(self, run: Run) -> tuple[str, Outputs]:
        subject, optional = self._after.subject, {tensor.name for tensor in self._model.proto.graph.initializer}
        taken = subject.input_names if isinstance(subject, Compiled) else [x.name for x in subject.proto.graph.input]
        if missing := [name for name in run.feeds if name not in taken and name not in optional]:
            raise EvaluationError(f"it has no input '{missing[0]}'")
        try:
            # Where onnxruntime rejects the inputs for the original, it may for the candidate too.
            needs_all = run.evaluator is None or run.evaluator is self._oracles.second_opinion
            evaluator, outputs = self._runtimes.run(run.feeds, tries_all=needs_all)
        except LoadError as error:
            if self._invalidity:
                raise EvaluationError(self._invalidity) from None
            raise no_oracle(self._after.file, error, "remove that operator") from None
        if evaluator is not self._runtimes.all[0] and self._invalidity:
            raise EvaluationError(self._invalidity)
        return evaluator.name, outputs

    @functools.cached_property
    def _invalidity(self) -> str | None:
        """Run node by node, a model would pass that no runtime loads."""
        problem = isinstance(self._candidate, Model) and _type_error(self._candidate)
        return f"it is not valid ONNX: {problem}" if problem and not _type_error(self._original) else None

    def _differences(self, expected: Outputs, actual: Outputs) -> _Differences:
        missing = Difference.total("it is missing")
        return {
            name: compare(expected[name], actual[name], self._tolerance.of(name)) if name in actual else missing
            for name in expected
        }

    def _require_equal_draws(self, run: Run, actual: Outputs) -> None:
        original, candidate = self._original, self._candidate
        if not randomness.draws(original):
            return
        if isinstance(candidate, Model):
            if randomness.draw_alike(original, candidate):
                return
            # However they draw, they differ if only one's results depend on it.
            again = [Runtimes(x).run(run.feeds)[1] for x in self._runnable(self._model, self._after.subject, 1)]
            if _agree(self._differences(run.outputs, again[0])) != _agree(self._differences(actual, again[1])):
                return
        remedy = "give --inputs that turn the noise off, or verify the model without it"
        raise inconclusive(self._after.file, f"the results differ, but so do the random numbers drawn; {remedy}")

    def _require_one_opinion(self, run: Run, actual: Outputs) -> None:
        """If another oracle sides with the candidate, nobody knows who is right."""
        first, other = self._oracles.node_by_node, self._oracles.second_opinion
        if first is None or other is None or run.evaluator in (None, other) or randomness.draws(self._original):
            return
        # The reference evaluator is slow, and has nothing to settle about a node that both models have.
        kept = kept_nodes(self._original, self._candidate) if isinstance(self._candidate, Model) else set()
        with suppress(EvaluationError):
            opinion = other.run_with(
                lambda x: (other if kept.isdisjoint(x.proto.output) else first).compute(x), run.feeds
            )
            if _agree(self._differences(opinion, actual)):
                problem = f"it agrees with the original on {other.name}, but not on {run.oracle}"
                inputs = f", for {run.probe}" if run.probe else ""
                remedy = "store inputs and the outputs that you trust in an .npz, and compare them with `run`"
                raise inconclusive(self._after.file, f"{problem}{inputs}; {remedy}")

    def _with_ties_settled(self, run: Run, actual: Outputs) -> tuple[str, _Differences] | None:
        if run.probe:  # for a module it would take a compilation each time; jitter allows for ties too
            return None
        with suppress(Error, Refusal):
            pair, runtimes = self._inner_view(run)
            settled = settle_ties(pair, run.feeds, self._tolerance, runtimes)
            if settled and _agree(differences := self._differences(settled.outputs, actual)):
                return f"{run.oracle}, with {settled.ties} of its roundings settled the other way at a tie", differences
        return None

    def _beyond_noise(self, run: Run, actual: Outputs, differences: _Differences) -> tuple[str, _Differences]:
        """What rounding does not explain. On ordinary inputs, a tolerance that the user gave has the last word."""
        tolerance, original, is_probe = self._tolerance, self._oracles.node_by_node, bool(run.probe)
        names = [name for name, difference in differences.items() if difference.problem and name in actual]
        if run.evaluator is None or original is None:
            return run.oracle, differences
        noises = {name: Noise(run.outputs[name], actual[name], tolerance.of(name), is_probe=is_probe) for name in names}
        may_excuse = is_probe or (tolerance.rtol is None and tolerance.atol is None)
        with suppress(EvaluationError):
            jitter = Jitter(original, self._steady, tolerance.precision)
            for outputs in map(jitter.run, [run.feeds] * _MOST_JITTERED_RUNS):
                for name, noise in noises.items():
                    noise.add(outputs[name])
                    if may_excuse and differences[name].problem:
                        differences = differences | {name: noise.difference()}
                if _agree(differences):
                    return f"{run.oracle}, within the original's own rounding noise", differences
        for name, noise in noises.items():
            if differences[name].problem and (moves := noise.as_large_as_the_difference()):
                why = f"the original's own '{name}' moves by {moves:.3g} when its values change in their last bits"
                self.report.notes.append(f"{why}, so rounding may be the cause; if you accept that, raise --atol")
                break
        return run.oracle, differences

    @functools.cached_property
    def _steady(self) -> set[str]:
        """Values in which no rounding can differ, since both models get them from the same kernels."""
        return computed_alike(self._original, self._candidate) if isinstance(self._candidate, Model) else set()

    def _inner_view(self, run: Run) -> tuple[Counterparts, Sequence[Evaluate]]:
        """The two graphs, and what runs each with its inner values as outputs."""
        original, subject, recompile = self._model, self._after.subject, self._after.recompile
        if run.evaluator is None or not (isinstance(subject, Model) or recompile):
            raise Refusal("the inner values are not to be had")
        self._runtimes.unload()

        def for_original(model: Model, feeds: Feeds) -> Outputs:
            return Runtimes(self._runnable(model, subject)[0]).run(feeds, tries_all=True)[1]

        def for_candidate(model: Model, feeds: Feeds) -> Outputs:
            runnable = recompile(model) if recompile else self._runnable(original, model)[1]
            return Runtimes(runnable).run(feeds, tries_all=True)[1]

        if isinstance(subject, Model):
            has_own_names = MLIR not in map(format_of, (self._before.file, self._after.file))  # or they were made up
            pair = Counterparts(original, subject, trusts_value_names=has_own_names)
        else:
            pair = Counterparts(original, original, trusts_value_names=True)
        return pair, (for_original, for_candidate)

    def culprit(self, run: Run) -> Culprit | None:
        outputs = [name for name, difference in self.report.differences.items() if difference.problem]
        try:
            pair, runtimes = self._inner_view(run)
            if not outputs:
                return blame_for_failure(pair, self.report.failure or "")
            divergence = find_divergence(pair, outputs, run.feeds, self._tolerance, runtimes)
            return blame(pair, divergence) if divergence else None
        except (Error, Refusal):  # the verdict stands without a place
            return None


def _agree(differences: _Differences) -> bool:
    return not any(difference.problem for difference in differences.values())


def _inputs_note(run: Run) -> list[str]:
    return (
        [f"this shows with {run.probe}; to judge by your own data alone, give --inputs FILE.npz"] if run.probe else []
    )


def _type_error(model: Model) -> str | None:
    try:
        shape_inference.infer_shapes(model.proto, check_type=True, strict_mode=True)
    except INFERENCE_ERRORS as error:
        return first_line(error)
    return None
