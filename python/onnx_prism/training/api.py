"""The public functions that add a loss or gradients to a model."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import ModelProto

from onnx_prism.api import finished
from onnx_prism.model import Model
from onnx_prism.model_files import ModelLike, Source
from prism_passes.dialect.annotations import FROZEN
from prism_passes.errors import ModelError, UsageError
from prism_passes.training import losses
from prism_passes.training.differentiate import Differentiated, GradientRequest, Stored, differentiate
from prism_passes.training.origins import Loaders
from prism_passes.training.rewrites import noting_changes

Names = str | Iterable[str]


def grad(
    model: ModelLike,
    *,
    of: str | None = None,
    wrt: Names | None = None,
    frozen: Names | None = None,
    padding_idx: Mapping[str, int] | None = None,
    mask_padding: Names | None = None,
    scale_grad_by_freq: Names | None = None,
    loss: str | None = None,
    loss_options: Mapping[str, Any] | None = None,
    optimizer: str | None = None,
    optimizer_options: Mapping[str, Any] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    weights_as_stored: bool = False,
) -> ModelProto:
    """A copy of the model with an output `NAME_grad` for each name or glob in `wrt`, by default the weights.

    `of` is the value to differentiate, by default the first output. Unless it is a scalar, the new input `OF_grad` is
    its seed. With `loss`, that loss of it is differentiated. `optimizer`, "sgd" or "adamw", adds the update.
    With `weights_as_stored`, each initializer is one parameter: none is tied to another, taken apart or restored.
    """
    request = request_of(
        of=of,
        wrt=wrt,
        frozen=frozen,
        padding_idx=padding_idx,
        mask_padding=mask_padding,
        scale_grad_by_freq=scale_grad_by_freq,
        loss=loss,
        loss_options=loss_options,
        optimizer=optimizer,
        optimizer_options=optimizer_options,
        input_shapes=input_shapes,
        weights_as_stored=weights_as_stored,
    )
    source = Source.open(model)
    outcome = differentiate_source(source, request)
    return finished(source, outcome.program, outcome.notes)


def attach_loss(model: ModelLike, loss: str, *, of: str | None = None, **options: Any) -> ModelProto:
    """A copy of the model with the input `labels`, and as its last output `loss`: that of `of`, or the first output."""
    source = Source.open(model)
    program = source.program()
    with noting_changes(program):
        losses.attach_loss(program, loss, of, options)
    return finished(source, program)


def request_of(**given: Any) -> GradientRequest:
    options = {name: value for name, value in given.items() if value is not None}
    for name in options.keys() & {"wrt", "frozen", "mask_padding", "scale_grad_by_freq"}:
        options[name] = _listed(name, options[name])
    for name in options.keys() & {"padding_idx", "loss_options", "optimizer_options"}:
        if not isinstance(options[name], Mapping):
            raise UsageError(f"{name} must be a dict, not {type(options[name]).__name__}")
    for owner in "loss", "optimizer":
        if options.get(f"{owner}_options") and owner not in options:
            raise UsageError(f"options for the {owner} need --{owner}")
    return GradientRequest(**options)


def _listed(option: str, names: object) -> list[str]:
    listed = [*names] if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise UsageError(f"{option} must be a name or a list of names")
    return list(map(str, listed))


def differentiate_source(source: Source, request: GradientRequest) -> Differentiated:
    model = source.model()
    listed = next((entry.value for entry in model.proto.metadata_props if entry.key == FROZEN), None)
    try:
        frozen = None if listed is None else _listed(FROZEN, json.loads(listed))
    except (ValueError, UsageError):
        raise ModelError.about(source.file, f"its metadata {FROZEN} is not a JSON list of names; correct it") from None
    return differentiate(source.program, request, Stored(loaders_of(model), frozen))


def loaders_of(model: Model) -> Loaders:
    at_hand = filter(model.is_at_hand, model.proto.graph.initializer)
    return {tensor.name: functools.partial(model.array, tensor) for tensor in at_hand}
