"""Running a model on a toolchain, against the original on an oracle."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from onnx_prism.io.model import Model
from onnx_prism.io.model_files import Source
from onnx_prism.toolchains.faults import Dissection, Fault
from onnx_prism.toolchains.judging import Judge, Judgement, Verdict
from onnx_prism.toolchains.probing import Prober
from onnx_prism.toolchains.runner import Runner
from onnx_prism.verification.blame import Culprit
from onnx_prism.verification.comparison import Tolerance, precisions
from onnx_prism.verification.inputs import InputMaker
from onnx_prism.verification.oracles.evaluators import EvaluationError, Runtimes, inlined, without_zipmaps
from onnx_prism.verification.original import GIVE_INPUTS, Inputs, Run, given_run, inconclusive, made_runs
from onnx_prism.verification.randomness import draws
from onnx_prism.verification.report import Report, RunRecord
from prism_passes.dialect.operators import canonical_domain


@dataclass(frozen=True)
class Trial:
    """A model's worst run."""

    report: Report
    run: Run
    judgement: Judgement


@dataclass(frozen=True)
class _AtFault(Culprit):
    def notes(self) -> list[str]:
        return self.remarks


class Bench:
    """Only ordinary inputs are tried: each run compiles the model anew, and chips differ on extreme values."""

    def __init__(self, before: Source, inputs: Inputs | None, runner: Runner, tolerance: Tolerance) -> None:
        self.judge = Judge(runner, replace(tolerance, precisions=precisions(before.program())))
        self._file, self._original = before.file, without_zipmaps(inlined(before.model()))
        if draws(self._original):
            raise inconclusive(before.file, "a toolchain draws other random numbers; verify the model without them")
        oracles = Runtimes(self._original)
        if inputs is not None:
            self._runs: Sequence[Run] = [given_run(self._original, oracles, inputs)]
        else:
            try:
                made = made_runs(self._original, oracles, InputMaker(before, self._original))
            except EvaluationError as error:
                raise inconclusive(before.file, f"{error}; {GIVE_INPUTS}") from None
            self._runs = list(itertools.takewhile(lambda run: not run.probe, made))
        oracles.unload()

    def trial(self, model: Model) -> Trial:
        report, name = Report(model.file), self.judge.runner.name
        for run in self._runs:
            judgement = self.judge(model, run.feeds, run.outputs, self._original)
            if judgement.verdict == Verdict.REFUSED:
                report.failure = f"on {name}, {judgement.message}"
            else:
                shapes = {name: [*x.shape] for name, x in run.feeds.items()}
                report.add(RunRecord(shapes, f"{name}, in {judgement.precision}", run.oracle), judgement.differences)
            if not judgement.is_usable:
                break
        return Trial(report, run, judgement)

    def dissection(self, model: Model, trial: Trial) -> Dissection:
        """Raises if no oracle runs the model."""
        model = inlined(model)
        taken = {info.name for info in model.proto.graph.input}
        return Dissection(model, {name: x for name, x in trial.run.feeds.items() if name in taken}, self.judge)

    def lacks_opset(self, model: Model, trial: Trial) -> bool:
        """Its short runs also show how long to wait for a part of the model."""
        return trial.judgement.verdict == Verdict.REFUSED and not Prober(Judge(self.judge.runner)).takes_opset(
            opset_of(model)
        )

    def explain(self, model: Model, trial: Trial) -> Fault | None:
        """Add the first node at fault to the report."""
        report, verdict, fault = trial.report, trial.judgement.verdict, None
        if self.lacks_opset(model, trial):
            report.notes.append(f"even a lone Relu of opset {opset_of(model)} fails; check the runner, or try --opset")
        elif verdict != Verdict.RIGHT:
            with suppress(EvaluationError):
                fault = next(self.dissection(model, trial).faults(verdict), None)
        if fault:
            blame(report, fault)
        elif verdict == Verdict.FALLBACK:
            report.fallback = f"a part is left on the CPU: {trial.judgement.message}".removesuffix(": ")
        return fault


def blame(report: Report, fault: Fault) -> None:
    node, verdict = fault.nodes[-1], fault.judgement.verdict
    problem = f"it {verdict.phrase}: {fault.judgement.evidence}".removesuffix(": ")
    report.first_difference = _AtFault(node.name, node.op_type, node.output[0], problem, remarks=[str(fault)])
    report.fallback = str(fault) if verdict == Verdict.FALLBACK else None


def opset_of(model: Model) -> int:
    return next((entry.version for entry in model.proto.opset_import if not canonical_domain(entry.domain)), 13)
