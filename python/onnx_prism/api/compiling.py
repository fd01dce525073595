"""`compile`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, overload

from onnx_prism.api.results import Shapes, Verification
from onnx_prism.io import files
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.io.module_files import archive_of
from onnx_prism.progress import Listener, progress
from onnx_prism.runtime import Compiled, checked_threads
from onnx_prism.verification.original import Inputs
from onnx_prism.verification.verifier import Candidate
from prism_passes.backend.emit.module import emit
from prism_passes.backend.iree.compiler import Lowered, compile_module
from prism_passes.backend.pipeline import CompilePipeline
from prism_passes.dialect.caching import fewer_collections
from prism_passes.errors import UsageError
from prism_passes.reading import PathLike
from prism_passes.transforms.ports import Specialize


@overload
def compile(model: ModelLike, *, emit: Literal["module"] = ..., **options: Any) -> Compiled: ...
@overload
def compile(model: ModelLike, *, emit: Literal["linalg"], **options: Any) -> str: ...
def compile(  # type: ignore[misc]
    model: ModelLike,
    *,
    device: str = "cpu",
    arch: str | None = None,
    block_logits: bool = True,
    threads: int | None = None,
    input_shapes: Shapes | None = None,
    input_values: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    emit: str = "module",
    output: PathLike | None = None,
    verify: bool = False,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Compiled | str:
    """Compile the model for "cpu", "cuda", "rocm", "vulkan" or "metal". Sizes stay dynamic, but for `input_shapes`.

    Without `arch`, that is this machine's processor, or the device's usual architecture. With `block_logits`, a
    language model's logits exist only a block of rows at a time. `emit="linalg"` gives the text that IREE would get.
    `threads` is as for `load`, and is not saved.
    """
    if emit not in ("module", "linalg"):
        raise UsageError(f"emit is {emit!r}, but must be 'module' or 'linalg'")
    pipeline, verification = CompilePipeline(device, arch, block_logits), Verification(verify, inputs, rtol, atol)
    part = Specialize(input_shapes or {}, input_values or {}, outputs)
    if emit == "linalg":
        return linalg_text(model, pipeline, part, output, verification, Listener())
    return compiled(model, pipeline, part, output, verification, Listener(), checked_threads(threads))


def compiled(
    model: ModelLike,
    pipeline: CompilePipeline,
    part: Specialize,
    output: PathLike | None,
    verification: Verification,
    listener: Listener,
    threads: int | None = None,
) -> Compiled:
    written = [] if output is None else [files.MODULE.check(output), archive_of(output)]
    source = Source.open(model, in_place=True).specialized(part)
    files.spare([source.file, *source.data_files(), verification.file], *written)
    module = built(source, pipeline, listener, threads)
    listener.record(model=source.file, device=module._module.origin.device, arch=module._module.origin.arch)
    if verification.verify:
        candidate = Candidate(module, source.file, lambda model: built(Source(source.file, model), pipeline, None))
        verification.report(source, candidate, listener).raise_unless_passed()
    if output is not None:
        module.save(output)
    return module


def linalg_text(
    model: ModelLike,
    pipeline: CompilePipeline,
    part: Specialize,
    output: PathLike | None,
    verification: Verification,
    listener: Listener,
) -> str:
    if verification.verify:
        raise UsageError("--emit linalg makes no module to verify")
    source = Source.open(model, in_place=True).specialized(part)
    files.spare([source.file, *source.data_files()], *[] if output is None else [files.IR.check(output)])
    text = lowered(source, pipeline, listener).readable_text()
    if output is not None:
        files.write_bytes(output, text.encode())
    return text


@fewer_collections()
def lowered(source: Source, pipeline: CompilePipeline, listener: Listener | None) -> Lowered:
    with progress(f"lowering {source.file}"):
        device = pipeline.hardware
        pipeline.run(program := source.program(freeze_defaults=True))
        text = emit(program, device)
    if listener:
        listener.warn(program.warnings)
    return text


def built(source: Source, pipeline: CompilePipeline, listener: Listener | None, threads: int | None = None) -> Compiled:
    with ExitStack() as shown:

        def lower() -> Lowered:
            text = lowered(source, pipeline, listener)
            shown.enter_context(progress(f"compiling {source.file} for {pipeline.hardware}"))
            return text

        module, remarks = compile_module(source.file, pipeline.hardware, lower)
    if listener:
        listener.warn(remarks)
    return Compiled(module, source.file, threads)
