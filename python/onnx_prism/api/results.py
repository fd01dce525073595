"""What the public functions share: verifying a result, saving it, and handing it over."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnx_prism import runtime
from onnx_prism.io import files, model_files, npz, saving
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.progress import Listener, progress
from onnx_prism.runtime import Compiled
from onnx_prism.toolchains import runner
from onnx_prism.toolchains.judging import Verdict
from onnx_prism.toolchains.verifying import Bench
from onnx_prism.verification import verifier
from onnx_prism.verification.comparison import Tolerance
from onnx_prism.verification.original import Inputs, fixed_sizes
from onnx_prism.verification.report import Report
from prism_passes.errors import Diagnostic, Place, UsageError
from prism_passes.reading import PathLike
from prism_passes.transforms.ports import Specialize

Shapes = Mapping[str, Sequence[int | None]]


@dataclass(frozen=True)
class Toolchain:
    """The options that name a runner."""

    on: str | Sequence[str] | None = None
    python: PathLike | None = None
    time_limit: float | None = None

    def __post_init__(self) -> None:
        if self.on is None and (self.python is not None or self.time_limit is not None):
            raise UsageError("--python and --time-limit need --on")

    def opened(self) -> AbstractContextManager[runner.Runner]:
        assert self.on is not None
        return runner.opened(self.on, self.python, self.time_limit)


@dataclass(frozen=True)
class Verification:
    """The options by which a result is held to its original."""

    verify: bool = False
    inputs: Inputs | None = None
    rtol: float | None = None
    atol: float | None = None
    on: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not self.verify and self.on is None and any(x is not None for x in (self.inputs, self.rtol, self.atol)):
            raise UsageError("--inputs, --rtol and --atol need --verify")

    @property
    def file(self) -> PathLike | None:
        return None if isinstance(self.inputs, Mapping) else self.inputs

    def report(self, before: Source, after: verifier.Candidate, listener: Listener) -> Report:
        return told(verifier.verify(before, after, self.inputs, Tolerance(self.rtol, self.atol)), listener)

    def bench(self, before: Source, toolchain: runner.Runner) -> Bench:
        return Bench(before, self.inputs, toolchain, Tolerance(self.rtol, self.atol))


def told(report: Report, listener: Listener) -> Report:
    listener.show(str(report))
    listener.record(verification=report.as_json())
    listener.warn([Diagnostic(Place(report.file), report.fallback, "warning")] if report.fallback else [])
    return report


def verify(
    before: ModelLike,
    after: ModelLike | Compiled,
    *,
    inputs: Inputs | None = None,
    input_shapes: Shapes | None = None,
    input_values: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    on: str | Sequence[str] | None = None,
    python: PathLike | None = None,
    time_limit: float | None = None,
    reproducer: PathLike | None = None,
) -> Report:
    """Run both on `inputs`, an .npz or a dict, or on inputs made for `before`. The report is true if they agree.

    `on` is a runner for `after`. The smallest model that shows a fault of its toolchain is saved as `reproducer`.
    """
    part, verification = (
        Specialize(input_shapes or {}, input_values or {}, outputs),
        Verification(True, inputs, rtol, atol),
    )
    return compared(before, after, part, verification, Toolchain(on, python, time_limit), reproducer, Listener())


def compared(
    before: ModelLike,
    after: ModelLike | Compiled,
    part: Specialize,
    verification: Verification,
    toolchain: Toolchain,
    reproducer: PathLike | None,
    listener: Listener,
) -> Report:
    original = (whole := Source.open(before, in_place=True)).specialized(part)
    if isinstance(after, ModelProto) or (not isinstance(after, Compiled) and model_files.known_format(after)):
        subject: Model | Compiled = Source.open(after, in_place=True).model()
    else:
        subject = after if isinstance(after, Compiled) else runtime.load(after)
    file = subject.file if isinstance(subject, Model) else subject._file
    if isinstance(subject, Model) and subject.proto == whole.model().proto:  # one model, on a toolchain
        subject = replace(original.model(), file=file)
    if fixed := fixed_sizes(original.model(), subject):
        listed = ", ".join(f"{name} {shape}" for name, shape in fixed.items())
        listener.warn([Diagnostic(Place(file), f"it takes only {listed}, unlike the original", "warning")])
    original = original.specialized(Specialize(fixed))
    if toolchain.on is None:
        if reproducer is not None:
            raise UsageError("--reproducer needs --on")
        return verification.report(original, verifier.Candidate(subject, file), listener)
    if not isinstance(subject, Model):
        raise UsageError("--on runs a model, and not a compiled module")
    written = [] if reproducer is None else [files.MODEL.check(reproducer), Path(reproducer).with_suffix(".inputs.npz")]
    files.spare([original.file, file, verification.file], *written)
    with toolchain.opened() as opened, progress(f"running {file} on {opened.name}"):
        trial = (bench := verification.bench(original, opened)).trial(subject)
        fault = bench.explain(subject, trial)
    if fault and written:
        npz.write(written[1], {**fault.piece.feeds, **fault.piece.expected})
        saving.save(fault.piece.model, written[0])
        trial.report.notes.append(
            f"wrote the smallest model that shows it to {written[0]}, and its arrays to {written[1]}"
        )
        listener.record(reproducer=str(written[0]))
    elif not fault and trial.judgement.verdict == Verdict.WRONG:  # then the rewrite is at fault
        plain = verifier.verify(original, verifier.Candidate(subject, file), trial.run.feeds, Tolerance())
        trial.report.first_difference = plain.first_difference
    return told(trial.report, listener)


def open_for(output: PathLike | None, model: ModelLike, *others: PathLike | None, in_place: bool = False) -> Source:
    """A model that is to be rewritten. Its output may replace a model, and `saving` looks after the weights."""
    if output is None:
        return Source.open(model)
    files.MODEL.check(output)
    source = Source.open(model, in_place=in_place)
    files.spare(others, output, *saving.data_files_of(output))
    files.spare([source.file], *saving.data_files_of(output))
    return source


def standalone(result: Model, output: PathLike | None = None) -> ModelProto:
    """With its external data. Saving it may have replaced the file that held that."""
    result = result if output is None or result.folder is None else Source.open(output).model()
    if result.folder is not None:
        result.embed_external_data()
    return result.proto


def save(model: ModelLike, path: PathLike) -> None:
    """Write the model as the commands do: atomically, in the extension's format, with a data file if need be."""
    if isinstance(path, ModelProto):
        raise UsageError("save takes the model first, and then the path")
    saving.save(Source.open(model).model().copy(), path)
