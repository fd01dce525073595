"""The bridge's one function."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from onnx import ModelProto, helper
from onnx_ir import serde
from onnx_ir.tensor_adapters import TorchTensor

from onnx_prism.api import decompose
from onnx_prism.ordering import read_by
from onnx_prism.torch.capture import capture
from onnx_prism.torch.comparison import require_same_training
from onnx_prism.torch.pure import DynamicShapes, Pure
from onnx_prism.torch.translation import EXPORTER_OPSET, translate
from prism_passes.dialect.annotations import FROZEN
from prism_passes.errors import UsageError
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
    Request.of(opset=opset)  # a wrong opset is refused before the slow part
    with torch.enable_grad():
        pure = Pure(module, args if isinstance(args, tuple) else (args,), kwargs or {}, dynamic_shapes or {})
        program = capture(pure)
        require_same_training(pure, program)
    model = translate(pure, program, output_names)
    if opset != EXPORTER_OPSET:
        model = decompose(model, opset=opset, loss_form="gather" if opset < _FIRST_OPSET_WITH_LOSSES else None)
    _attach_state(model, pure)
    return model


def _attach_state(model: ModelProto, pure: Pure) -> None:
    """Until now the weights were inputs, which nothing folds or merges."""
    graph = model.graph
    del graph.input[len(pure.inputs) :]
    used = {name for node in graph.node for name in read_by(node)}
    state = {name: tensor for name, tensor in pure.state.items() if name in used}
    for name, tensor in state.items():
        serde.serialize_tensor_into(graph.initializer.add(), TorchTensor(tensor.detach(), name=name))
    frozen = [name for name, tensor in state.items() if name in pure.buffer_names or not tensor.requires_grad]
    helper.set_model_props(model, {FROZEN: json.dumps(frozen)})
