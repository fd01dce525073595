"""The `onnx.backend` interface, on `compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.backend import base

from onnx_prism.api import compiling
from onnx_prism.runtime import Compiled
from prism_passes.dialect import operators, types
from prism_passes.errors import UsageError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._outputs = base.namedtupledict("Outputs", compiled.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a sequence in the model's order, or the only array."""
        if not isinstance(inputs, Mapping):
            arrays, names = inputs if isinstance(inputs, Sequence) else [inputs], self._compiled.input_names
            if len(arrays) != len(names):
                raise UsageError(f"the model takes {len(names)} inputs, not {len(arrays)}")
            inputs = dict(zip(names, arrays, strict=True))
        return self._outputs(*self._compiled.run(inputs))


def supports_device(device: str) -> bool:
    return device.upper() in ("CPU", "CPU:0")


def is_compatible(model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the device is supported. A model that cannot be compiled is refused by `prepare`, with the reason."""
    return supports_device(device)


def prepare(model: ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
    return _Prepared(compiling.compile(model, device="cpu" if supports_device(device) else device))


def run_model(model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node, at the opset given as `opset_version` or else the newest."""
    names = list(filter(None, node.input))
    feeds = dict(zip(names, map(np.asarray, inputs), strict=False))
    declared = [helper.make_tensor_value_info(name, types.code_of(x.dtype), x.shape) for name, x in feeds.items()]
    graph = helper.make_graph([node], "node", declared, [ValueInfoProto(name=name) for name in node.output if name])
    opset = helper.make_opsetid("", kwargs.get("opset_version", operators.NEWEST_OPSET))
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)
