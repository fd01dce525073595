"""`decompose` and `check`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnx_prism.api.fit import Fit, changes_as_json
from onnx_prism.api.results import Shapes, Toolchain, Verification, open_for, standalone, told
from onnx_prism.io import files, saving
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.progress import Listener, progress
from onnx_prism.toolchains.repairing import Lessons, Repair
from onnx_prism.verification.original import Inputs
from onnx_prism.verification.verifier import Candidate
from prism_passes.autodiff.blocked_loss import BlockLogits
from prism_passes.autodiff.rewrites import noting_changes
from prism_passes.dialect.caching import fewer_collections
from prism_passes.dialect.program import Program
from prism_passes.errors import UsageError
from prism_passes.reading import PathLike
from prism_passes.targets.files import load_target
from prism_passes.targets.target import TargetFile
from prism_passes.targets.writing import described
from prism_passes.transforms.decompose import Decompose
from prism_passes.transforms.outcome import Outcome


def decompose(
    model: ModelLike,
    *,
    target: PathLike | None = None,
    ops: Iterable[str] | None = None,
    opset: int | None = None,
    loss_form: str | None = None,
    input_shapes: Shapes | None = None,
    input_values: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    approximate: bool = False,
    partial: bool = False,
    block_logits: int | None = None,
    output: PathLike | None = None,
    verify: bool = False,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    on: str | Sequence[str] | None = None,
    python: PathLike | None = None,
    time_limit: float | None = None,
    save_target: PathLike | None = None,
) -> ModelProto:
    """A copy of the model without what does not fit `target` (a name or a file) or `opset`, and without `ops`.

    With none of those, it loses the two losses and onnxruntime's private operators. `loss_form` is "onehot" or
    "gather". `block_logits` is the most rows of a language model's logits that may exist at once. With `verify`, it
    raises unless the result computes the same. With the runner `on`, it is rewritten until it is right there, and
    what that took is saved as `save_target`. Given a path, the result holds the model's external data.
    """
    request = Decompose(
        target, ops, opset, loss_form, input_shapes or {}, approximate, input_values or {}, outputs, partial
    )
    job = Job(
        request,
        Verification(verify, inputs, rtol, atol, on),
        Toolchain(on, python, time_limit),
        block_logits,
        save_target,
    )
    result, outcome = job.run(model, output, listener := Listener())
    listener.warn(outcome.notes())
    return standalone(result, output)


@dataclass(frozen=True)
class Job:
    request: Decompose
    verification: Verification
    toolchain: Toolchain
    block_logits: int | None
    save_target: PathLike | None

    @fewer_collections()
    def run(self, model: ModelLike, output: PathLike | None, listener: Listener) -> tuple[Model, Outcome]:
        request, verification = self.request, self.verification
        given = [verification.file, *(request.file.files if request.file else ())]
        source, lessons = open_for(output, model, *given, in_place=True), None
        if self.save_target is not None:
            if self.toolchain.on is None:
                raise UsageError("--save-target needs --on")
            files.spare([source.file, *given], files.TARGET.check(self.save_target))
        if self.toolchain.on is not None:
            lessons = self._learn(source, listener)
            request = replace(request, target=lessons.target())
        with progress(f"decomposing {source.file}"):
            program, outcome = self._decomposed(source, request)
        listener.record(model=source.file, **changes_as_json(outcome))
        listener.warn([*program.warnings, *(replace(each, severity="warning") for each in outcome.blockers())])
        result = source.export(program)
        if verification.verify:
            before = source.specialized(request.specialization)
            verification.report(before, Candidate(result, source.file), listener).raise_unless_passed()
        if output is not None:
            saving.save(result, output)
        if lessons and self.save_target is not None:
            files.write_bytes(self.save_target, lessons.text(Path(self.save_target)).encode())
        return result, outcome

    def _decomposed(self, source: Source, request: Decompose) -> tuple[Program, Outcome]:
        with noting_changes(program := source.program()):
            if self.block_logits is not None:
                BlockLogits(self.block_logits).run(program)
                request = replace(request, loss_form=request.loss_form or "gather")  # one-hot is as large as the logits
            return program, request.run(program)

    def _learn(self, source: Source, listener: Listener) -> Lessons:
        def rewrite(model: Source, target: TargetFile) -> Model:
            if model is source:
                return model.export(self._decomposed(model, replace(self.request, target=target))[0])
            Decompose(target, approximate=self.request.approximate).run(program := model.program())
            return model.export(program)

        with self.toolchain.opened() as runner, progress(f"fitting {source.file} to {runner.name}"):
            base = self.request.file or (load_target(runner.target) if runner.target else None)
            bench = self.verification.bench(source.specialized(self.request.specialization), runner)
            lessons, trial = Repair(source, rewrite, bench).run(Lessons(base.name if base else runner.name, base))
        learned = described(lessons.fields, lessons.tables())
        listener.show("\n".join(f"learned: {line}" for line in learned))
        listener.record(learned=learned, runs_on_toolchain=runner.runs)
        told(trial.report, listener).raise_unless_passed()
        return lessons


def check(
    model: ModelLike,
    *,
    target: PathLike | None = None,
    ops: Iterable[str] | None = None,
    opset: int | None = None,
    loss_form: str | None = None,
    input_shapes: Shapes | None = None,
    input_values: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    approximate: bool = False,
) -> Fit:
    """What `decompose` would have to replace with these options, and whether it can."""
    request = Decompose(target, ops, opset, loss_form, input_shapes or {}, approximate, input_values or {}, outputs)
    return checked(model, request, Listener())[0]


@fewer_collections()
def checked(model: ModelLike, request: Decompose, listener: Listener) -> tuple[Fit, Outcome]:
    if request.is_plain and request.opset is None:
        raise UsageError("check needs --target, --opset or --ops")
    outcome = replace(request, dry_run=True).run(program := Source.open(model, in_place=True).program())
    listener.warn(program.warnings)
    return Fit.of(program.file, request.file, outcome), outcome
