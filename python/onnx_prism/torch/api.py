"""The bridge's one function."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from onnx import ModelProto, helper
from onnx_ir import serde
from onnx_ir.tensor_adapters import TorchTensor
from torch.export import ExportedProgram

from onnx_prism.api.rewriting import decompose
from onnx_prism.io.importer import read_by
from onnx_prism.torch.capture import capture, require_same_training
from onnx_prism.torch.pure import DynamicShapes, Pure
from onnx_prism.torch.translation import EXPORTER_OPSET, translate
from prism_passes.dialect.annotations import EVALUATION, FROZEN, NO_EVALUATION, may_be_in_training, packed
from prism_passes.errors import Error, UsageError
from prism_passes.transforms.request import Request

_FIRST_OPSET_WITH_LOSSES = 12


def export(
    module: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: DynamicShapes | None = None,
    output_names: Sequence[str] | None = None,
    opset: int = EXPORTER_OPSET,
) -> ModelProto:
    """The module as it computes `module(*args, **kwargs)`, in its current mode. The module is not changed.

    Inputs have the names of `forward`'s parameters, and initializers those of the module's parameters and buffers.
    `dynamic_shapes` names the axes whose sizes may vary, as in `{"x": {0: "batch"}}`.
    """
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"export takes a torch.nn.Module, not {type(module).__name__}")
    Request(opset=opset)  # a wrong opset is refused before the slow part
    with torch.enable_grad():
        pure = Pure(module, args if isinstance(args, tuple) else (args,), kwargs or {}, dynamic_shapes or {})
        program = capture(pure)
        require_same_training(pure, program)
    model = _translated(pure, program, output_names, opset)
    state = _attach_state(model, pure, ())
    frozen = [name for name in state if name in pure.buffer_names or not pure.state[name].requires_grad]
    properties, outputs = {FROZEN: json.dumps(frozen), EVALUATION: NO_EVALUATION}, list(pure.output_names)
    # A module that cannot be exported in evaluation mode can still be trained.
    with suppress(Error), torch.enable_grad(), _in_evaluation_mode(module) as differs:
        other = capture(pure) if differs else program
        if _code(other) == _code(program):
            del properties[EVALUATION]
            properties |= {EVALUATION: ""} if may_be_in_training(model) else {}
        else:
            evaluating = _translated(pure, other, output_names if pure.output_names == outputs else None, opset)
            _attach_state(evaluating, pure, state)
            helper.set_model_props(evaluating, dict.fromkeys(state, ""))  # to tell a weight that is added later
            properties[EVALUATION] = packed(evaluating)
    helper.set_model_props(model, properties)
    return model


def _code(program: ExportedProgram) -> list[str]:
    return [part.code for part in program.graph_module.modules()]


@contextmanager
def _in_evaluation_mode(module: torch.nn.Module) -> Iterator[bool]:
    """Yields whether any part was in training mode. `eval()` itself may do more than can be undone."""
    parts = [part for part in module.modules() if part.training]
    try:
        for part in parts:
            part.training = False
        yield bool(parts)
    finally:
        for part in parts:
            part.training = True


def _translated(pure: Pure, program: ExportedProgram, output_names: Sequence[str] | None, opset: int) -> ModelProto:
    model = translate(pure, program, output_names)
    if opset == EXPORTER_OPSET:
        return model
    return decompose(model, opset=opset, loss_form="gather" if opset < _FIRST_OPSET_WITH_LOSSES else None)


def _attach_state(model: ModelProto, pure: Pure, elsewhere: Collection[str]) -> list[str]:
    """Until now the weights were inputs, which nothing folds or merges. Returns the names of those that it reads."""
    graph = model.graph
    del graph.input[len(pure.inputs) :]
    used = {name for node in graph.node for name in read_by(node)}
    for name, tensor in pure.state.items():
        if name in used and name not in elsewhere:
            serde.serialize_tensor_into(graph.initializer.add(), TorchTensor(tensor.detach(), name=name))
    return [name for name in pure.state if name in used]
