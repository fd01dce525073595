"""onnx's reference evaluator as an oracle for one node. See reference.toml."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, helper
from onnx.reference import ReferenceEvaluator

from onnx_prism.verification.oracles.single_node import InvalidOperands, SingleNode, Values
from prism_passes.dialect import operators, types
from prism_passes.dialect.types import Array
from prism_passes.errors import Refusal, first_line
from prism_passes.targets.files import load_target
from prism_passes.targets.target import TargetFile


class OnReference:
    def __init__(self) -> None:
        self._evaluators: dict[object, Any] = {}

    def __call__(self, node: SingleNode) -> Values:
        if objection := _target().objection(node.call):
            raise Refusal(f"it {objection}")
        if node.can_retype(types.HALVES):  # NumPy would add them up in their own precision
            return node.in_float32(self, types.HALVES)
        dtypes = node.result_dtypes()
        try:
            results = self._mended(node, dtypes[0])
        except NotImplementedError as error:
            raise Refusal(first_line(error, 200)) from None
        except Exception as error:
            raise InvalidOperands(first_line(error)) from None
        return [y if dtype is None else np.asarray(y, dtype) for y, dtype in zip(results, dtypes, strict=True)]

    def _mended(self, node: SingleNode, dtype: types.DType | None) -> Values:
        """Where no other oracle could take its place."""
        match str(node.operator), node.operands:
            case "BatchNormalization", _ if not any(node.proto.output[1:]):  # before opset 14 it always trains
                node = replace(node, operator=operators.operator(node.operator.kind, "", operators.ROOMY_OPSET))
            case "GroupNormalization", [x, scale, bias]:
                named = {each.name: helper.get_attribute_value(each) for each in node.proto.attribute}
                return [_group_normalization(x, scale, bias, named["num_groups"], named.get("epsilon", 1e-5))]
            case "MeanVarianceNormalization", [x]:  # its variance cancels
                node = node.on([x.astype(np.float64)])
            case "STFT", [signal, *others] if signal.ndim == 2:  # PyTorch leaves out the axis of the parts
                node = node.on([signal[..., None], *others])
            case "QuantizeLinear", [x, scale, *others] if "int" in str(dtype):
                largest = 2.0**30 * abs(scale.astype(float)).min()  # it casts to int32 before it saturates
                node = node.on([np.asarray(x.astype(float).clip(-largest, largest), x.dtype), scale, *others])
        proto = node.nameless()
        proto.attribute.extend(_outdated_defaults(node))
        if (key := (node.operator, proto.SerializeToString())) not in self._evaluators:
            opsets = {"": operators.NEWEST_OPSET, node.operator.domain: node.operator.opset}
            ins, outs = ([helper.make_empty_tensor_value_info(x) for x in y if x] for y in (proto.input, proto.output))
            graph = helper.make_graph([proto], "node", ins, outs)  # for a bare node it disregards the opsets
            self._evaluators[key] = ReferenceEvaluator(graph, opsets=opsets)
        return node.placed(self._evaluators[key].run(None, node.feeds))


@functools.cache
def _target() -> TargetFile:
    return load_target(Path(__file__).with_name("reference.toml"))


def _outdated_defaults(node: SingleNode) -> list[AttributeProto]:
    """It would take those of the newest opset."""
    newest = operators.history(node.operator.kind, node.operator.domain)[-1].attributes
    settled = {each.name for each in node.proto.attribute}
    defaults = [each.default_value for name, each in node.operator.attribute_schemas.items() if name not in settled]
    return [x for x in defaults if x.type and (x.name not in newest or newest[x.name].default_value != x)]


def _group_normalization(x: Array, scale: Array, bias: Array, groups: int, epsilon: float) -> Array:
    """Scales are by group before opset 21, and by channel since."""
    rows = x.astype(np.float64).reshape(len(x), groups, -1)
    normal = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + epsilon)
    return np.reshape(normal.reshape(len(x), scale.size, -1) * scale[:, None] + bias[:, None], x.shape)
