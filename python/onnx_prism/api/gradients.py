"""The public functions that add a loss or gradients to a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper

from onnx_prism.api.results import open_for, standalone
from onnx_prism.io import files, saving
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.progress import Listener
from prism_passes.autodiff.differentiate import Differentiated, Grad
from prism_passes.autodiff.losses import AttachLoss
from prism_passes.autodiff.optimizers import STEP
from prism_passes.autodiff.rewrites import noting_changes
from prism_passes.dialect.annotations import UPDATED
from prism_passes.dialect.operators import ROOMY_OPSET
from prism_passes.dialect.program import Program
from prism_passes.errors import ModelError, UsageError
from prism_passes.reading import PathLike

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
    optimizer_groups: Mapping[str, Mapping[str, Any]] | None = None,
    lora: Names | None = None,
    lora_options: Mapping[str, Any] | None = None,
    head: Mapping[str, Any] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    weights_as_stored: bool = False,
    output: PathLike | None = None,
    initial_state: PathLike | None = None,
) -> ModelProto:
    """A copy of the model with an output `NAME_grad` for each name or glob in `wrt`, by default the weights.

    `of` is the value to differentiate, by default the first output. Unless it is a scalar, the new input `OF_grad` is
    its seed. With `loss`, that loss of it is differentiated. `optimizer`, "sgd" or "adamw", adds the update.
    With `weights_as_stored`, each initializer is one parameter: none is tied to another, taken apart or restored.
    `lora` names the layers that get adapters, which alone are then trained, with a new `head` if there is one.
    """
    options, listener = {name: given for name, given in locals().items() if name not in ("model", "output")}, Listener()
    result, _, outcome = with_gradients(model, output, listener, **options)
    listener.warn(outcome.notes)
    return standalone(result, output)


def with_gradients(
    model: ModelLike, output: PathLike | None, listener: Listener, initial_state: PathLike | None = None, **options: Any
) -> tuple[Model, Program, Differentiated]:
    source = open_for(output, model)
    if output is not None and options.get("optimizer"):  # a step takes the weights as inputs, and does not hold them
        files.spare([source.file], output)
    if initial_state is not None:
        if not options.get("optimizer"):
            raise UsageError("--initial-state needs --optimizer")
        files.spare(
            [source.file, *source.data_files(), output],
            files.MODEL.check(initial_state),
            *saving.data_files_of(initial_state),
        )
    program, outcome = differentiated(source.program, **options)
    listener.warn(program.warnings)
    result = source.export(program)
    state = None if initial_state is None else _initial_state(program)
    for each, path in (state, initial_state), (result, output):
        if each and path is not None:
            saving.save(each, path)
    return result, program, outcome


def _initial_state(step: Program) -> Model:
    """A model without inputs, whose outputs are the state. Whatever runs the step can read that."""
    graph, carried = GraphProto(name="initial_state"), set(step.main.result_names)
    arguments = {step.names[x]: step.tensor_type(x) for x in step.main.body.arguments}
    state = {name: tensor for name, tensor in arguments.items() if tensor and name + UPDATED in carried}
    for name, tensor in state.items():
        graph.output.append(helper.make_value_info(name, tensor.to_proto()))
        if name in step.loaders:
            graph.initializer.append(numpy_helper.from_array(step.loaders[name](), name))
        elif name == STEP or name.rpartition(".")[0] in state:
            graph.initializer.append(numpy_helper.from_array(np.array(tensor.shape, np.int64), f"{name}.shape"))
            zero = numpy_helper.from_array(np.zeros(1, tensor.dtype))
            graph.node.append(helper.make_node("ConstantOfShape", [f"{name}.shape"], [name], value=zero))
        else:
            raise ModelError.about(step.file, f"it stores no value for '{name}'; leave out --initial-state")
    return Model(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)]), step.file)


def differentiated(read: Callable[[], Program], **options: Any) -> tuple[Program, Differentiated]:
    """The model keeps its opset, unless that lacks what its gradient needs."""
    request, program = Grad(**{name: given for name, given in options.items() if given is not None}), read()
    is_old = program.opsets.get("", 1) < ROOMY_OPSET
    with suppress(*[ModelError] * is_old):
        return program, request.run(program)
    return (program := read()), replace(request, opset=ROOMY_OPSET).run(program)


def attach_loss(model: ModelLike, loss: str, *, of: str | None = None, **options: Any) -> ModelProto:
    """A copy of the model with the input `labels`, and as its last output `loss`: that of `of`, or the first output."""
    source = Source.open(model)
    with noting_changes(program := source.program()):
        AttachLoss(loss, of, options).run(program)
    Listener().warn(program.warnings)
    return standalone(source.export(program))
