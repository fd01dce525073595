"""The public functions that take a model."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from onnx import ModelProto

from onnx_prism import saving
from onnx_prism.model_files import ModelLike, Source
from onnx_prism.progress import progress
from onnx_prism.runtime import Compiled
from prism_passes.dialect.caching import fewer_collections
from prism_passes.dialect.program import Program
from prism_passes.errors import Diagnostic, UsageError
from prism_passes.reading import PathLike
from prism_passes.training.blocked_loss import block_logits_on_request
from prism_passes.training.rewrites import noting_changes
from prism_passes.transforms import decompose as decomposition
from prism_passes.transforms.outcome import Outcome
from prism_passes.transforms.request import Request

if TYPE_CHECKING:
    from prism_passes.toolchain.iree_compiler import Lowered


def decompose(
    model: ModelLike,
    *,
    target: PathLike | None = None,
    ops: Iterable[str] | None = None,
    opset: int | None = None,
    loss_form: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    approximate: bool = False,
    block_logits: int | None = None,
) -> ModelProto:
    """A copy of the model without what does not fit `target` (a name or a file) or `opset`, and without `ops`.

    With none of those, it loses the two losses and onnxruntime's private operators. `loss_form` is "onehot" or
    "gather". `block_logits` is the most rows of a language model's logits that may exist at once.
    Given a path, the result holds the model's external data.
    """
    request = Request.of(
        target=target, ops=ops, opset=opset, loss_form=loss_form, input_shapes=input_shapes, approximate=approximate
    )
    with fewer_collections():
        source = Source.open(model)
        program = source.program()
        outcome = decompose_program(program, request, block_logits)
        return finished(source, program, outcome.notes())


def decompose_program(program: Program, request: Request, block_logits: int | None) -> Outcome:
    with noting_changes(program):
        if block_logits is not None:
            block_logits_on_request(program, block_logits)
            # A one-hot tensor is as large as the logits.
            request = replace(request, loss_form=request.loss_form or "gather")
        return decomposition.decompose(program, request)


def finished(source: Source, program: Program, notes: Iterable[str] = ()) -> ModelProto:
    """The program as a model that stands alone. Its warnings go to the caller of the public function."""
    for warning in (*program.warnings, *notes):
        warnings.warn(str(warning), stacklevel=3)
    result = source.export(program)
    if result.folder is not None:
        result.embed_external_data()
    return result.proto


def save(model: ModelLike, path: PathLike) -> None:
    """Write the model as the commands do: atomically, in the extension's format, with a data file if need be."""
    if isinstance(path, ModelProto):
        raise UsageError("save takes the model first, and then the path")
    saving.save(Source.open(model).model().copy(), path)


def compile(
    model: ModelLike,
    *,
    device: str = "cpu",
    arch: str | None = None,
    block_logits: bool = True,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
) -> Compiled:
    """Compile the model for "cpu", "cuda", "rocm", "vulkan" or "metal". Sizes stay dynamic, but for `input_shapes`.

    Without `arch`, that is this machine's processor, or the device's usual architecture. With `block_logits`, a
    language model's logits exist only a block of rows at a time.
    """
    source = Source.open(model).with_input_shapes(input_shapes or {})
    lowered, remarks = lower_source(source, device, arch, block_logits)
    for remark in remarks:
        warnings.warn(str(remark), stacklevel=2)
    return compile_lowered(lowered)


def lower_source(
    source: Source, device: str, arch: str | None, block_logits: bool
) -> "tuple[Lowered, list[Diagnostic]]":
    # Decomposing needs none of the lowering, which is slow to import.
    from prism_passes.lowering.driver import lower
    from prism_passes.toolchain.devices import device_named

    with progress(f"lowering {source.file}"):
        target = device_named(device, arch)
        program = source.program(freeze_defaults=True)
        return lower(program, target, blocks_logits=block_logits), program.warnings


def compile_lowered(lowered: "Lowered") -> Compiled:
    from prism_passes.toolchain.iree_compiler import compile_module

    with progress(f"compiling {lowered.file} for {lowered.device}"):
        module = compile_module(lowered)
    return Compiled(module, lowered.file)
