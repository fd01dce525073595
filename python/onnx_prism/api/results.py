"""What the public functions share: verifying a result, saving it, and handing it over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from onnx_prism import runtime
from onnx_prism.io import files, model_files, saving
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.progress import Listener
from onnx_prism.runtime import Compiled
from onnx_prism.verification import verifier
from onnx_prism.verification.comparison import Tolerance
from onnx_prism.verification.original import Inputs, fixed_sizes
from onnx_prism.verification.report import Report
from prism_passes.errors import Diagnostic, Place, UsageError
from prism_passes.reading import PathLike

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Verification:
    """The options by which a result is held to its original."""

    verify: bool = False
    inputs: Inputs | None = None
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        if not self.verify and any(value is not None for value in (self.inputs, self.rtol, self.atol)):
            raise UsageError("--inputs, --rtol and --atol need --verify")

    @property
    def file(self) -> PathLike | None:
        return None if isinstance(self.inputs, Mapping) else self.inputs

    def report(self, before: Source, after: verifier.Candidate, listener: Listener) -> Report:
        report = verifier.verify(before, after, self.inputs, Tolerance(self.rtol, self.atol))
        listener.show(str(report))
        listener.record(verification=report.as_json())
        return report


def verify(
    before: ModelLike,
    after: ModelLike | Compiled,
    *,
    inputs: Inputs | None = None,
    input_shapes: Shapes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Run both on `inputs`, an .npz or a dict, or on inputs made for `before`. The report is true if they agree."""
    return compared(before, after, input_shapes, Verification(True, inputs, rtol, atol), Listener())


def compared(
    before: ModelLike,
    after: ModelLike | Compiled,
    shapes: Shapes | None,
    verification: Verification,
    listener: Listener,
) -> Report:
    original = Source.open(before, in_place=True).with_input_shapes(shapes or {})
    if isinstance(after, ModelProto) or (not isinstance(after, Compiled) and model_files.known_format(after)):
        subject: Model | Compiled = Source.open(after, in_place=True).model()
    else:
        subject = after if isinstance(after, Compiled) else runtime.load(after)
    file = subject.file if isinstance(subject, Model) else subject._file
    if fixed := fixed_sizes(original.model(), subject):
        listed = ", ".join(f"{name} {shape}" for name, shape in fixed.items())
        listener.warn([Diagnostic(Place(file), f"it takes only {listed}, unlike the original", "warning")])
    return verification.report(original.with_input_shapes(fixed), verifier.Candidate(subject, file), listener)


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
