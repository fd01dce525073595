"""The differences between opsets. Rules speak the newest one; this file translates from and to the others.

Arguments that moved between attributes and inputs, and defaults, follow from the schemas. What the schemas do not show
is a `_change`. Where an opset cannot say the same thing with the same operator, translation refuses, and a rule has to.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import AttributeProto

from prism_passes.dialect import attributes, operators
from prism_passes.dialect.operators import Operator, without_trailing_none
from prism_passes.dialect.types import TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.tensor import Tensor

_NEGATIVE_AXES_SINCE = 11
_FIXED_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}


@dataclass(frozen=True)
class Invocation:
    """An operator with its arguments as the newest opset has them: inputs and attributes alike, by name."""

    kind: str
    named: dict[str, Any]
    variadic: Sequence[Any]
    wanted: Sequence[bool]

    @classmethod
    def of(cls, kind: str, arguments: Sequence[Any], keywords: Mapping[str, Any], wanted: Sequence[bool]) -> Invocation:
        if not operators.history(kind):
            raise Refusal(f"{kind} is not an ONNX operator")
        parameters = operators.history(kind)[-1].inputs
        fixed = [parameter.name for parameter in parameters[: len(parameters) - operators.is_variadic(parameters)]]
        given = {
            name: attributes.python_value(x) if isinstance(x, AttributeProto) else x for name, x in keywords.items()
        }
        named = dict(zip(fixed, arguments, strict=False)) | given
        return cls(kind, {name: x for name, x in named.items() if x is not None}, arguments[len(fixed) :], wanted)

    @classmethod
    def of_call(cls, call: Call, inputs: Sequence[Tensor | None]) -> Invocation:
        operator, newest = call.operator, operators.history(call.operator.kind)[-1]
        if newest.deprecated:
            raise Refusal("the standard has dropped it")
        keywords: dict[str, Any] = {}
        old_name, new_name = operators.RENAMED_ATTRIBUTES.get(operator.kind, ("", ""))
        for name, schema in operator.attribute_schemas.items():
            proto = call.attributes.get(name, schema.default_value)
            is_implied = name in newest.attributes and newest.attributes[name].default_value == schema.default_value
            if name in call.attributes or (proto.type != AttributeProto.UNDEFINED and not is_implied):
                keywords[new_name if name == old_name else name] = proto
        invocation = cls.of(operator.kind, inputs, keywords, call.wanted)
        for change in _changes_after(operator):
            change.upgrade(invocation)
        return invocation

    def in_opset(self, operator: Operator) -> tuple[list[Any], list[AttributeProto]]:
        """The inputs and attributes that say the same in the operator's opset."""
        if operator.schema is None:
            raise Refusal(f"opset {operator.opset} has no {self.kind}")
        old = replace(self, named=dict(self.named))
        for change in reversed(_changes_after(operator)):
            change.downgrade(old)
        if operator.opset < _NEGATIVE_AXES_SINCE:
            old._count_axes_from_the_front()
        newest, parameters = operators.history(self.kind)[-1], operator.schema.inputs
        count = len(parameters) - operators.is_variadic(parameters)
        inputs = [old.named.pop(parameter.name, None) for parameter in newest.inputs[:count]]
        old_name, new_name = operators.RENAMED_ATTRIBUTES.get(self.kind, ("", ""))
        protos = [_attribute(operator, old_name if name == new_name else name, x) for name, x in old.named.items()]
        return without_trailing_none([*inputs, *self.variadic]), [proto for proto in protos if proto is not None]

    @property
    def first(self) -> Tensor:
        first = self.variadic[0] if self.variadic else self.named[operators.history(self.kind)[-1].inputs[0].name]
        return first if isinstance(first, Tensor) else Tensor(TensorType.of_array(np.asarray(first)))

    def known(self, name: str) -> Any:
        """The Python value of an argument, or None if it is absent."""
        value = self.named.get(name)
        return value.known(f"{self.kind}'s {name}") if isinstance(value, Tensor) else np.asarray(value).tolist()

    def _count_axes_from_the_front(self) -> None:
        for name in {"axis", "axes"} & self.named.keys():
            is_computed = isinstance(self.named[name], Tensor) and self.named[name].constant is None
            if not is_computed and (axes := np.asarray(self.known(name))).min(initial=0) < 0:
                added = {"Unsqueeze": axes.size, "OneHot": 1}.get(self.kind, 0)
                self.named[name] = np.where(axes < 0, axes + self.first.rank + added, axes).tolist()


def _attribute(operator: Operator, name: str, value: Any) -> AttributeProto | None:
    schema = operator.attribute_schemas.get(name) or operators.history(operator.kind)[-1].attributes.get(name)
    if schema is None:
        raise Refusal(f"{operator} has no '{name}' in opset {operator.opset}")
    if isinstance(value, Tensor):
        value = value.known(f"{operator}'s {name} in opset {operator.opset}")
    kind = operators.kind_of(schema)
    if kind in (AttributeProto.INT, AttributeProto.FLOAT):
        value = np.asarray(value).item()
    proto = attributes.from_python(name, value, kind)
    if name in operator.attribute_schemas:
        return proto
    if not operator.is_later_default(proto):
        raise Refusal(f"{operator} has no '{name}' in opset {operator.opset}")
    return None


_Edit = Callable[[Invocation], object]


@dataclass(frozen=True)
class _Change:
    opset: int
    upgrade: _Edit
    downgrade: _Edit


_CHANGES: dict[str, list[_Change]] = {}


def _change(kinds: str, opset: int, *, up: _Edit = lambda _: None, down: _Edit = lambda _: None) -> None:
    for kind in kinds.split():
        _CHANGES.setdefault(kind, []).append(_Change(opset, up, down))


def _changes_after(operator: Operator) -> list[_Change]:
    return [change for change in _CHANGES.get(operator.kind, ()) if operator.opset < change.opset]


def keeps_meaning(kind: str, first_opset: int, second_opset: int) -> bool:
    """Whether a node that is valid in both opsets means the same in both, whatever its operands."""
    low, high = sorted((first_opset, second_opset))
    return not any(low < change.opset <= high for change in _CHANGES.get(kind, ()))


def _require(condition: object) -> None:
    if not condition:
        raise Refusal("its meaning differs between the opsets")


def _never(**values: Sequence[Any]) -> _Edit:
    return lambda call: _require(all(call.named.get(name) not in listed for name, listed in values.items()))


def _grid_mode_without_bi(call: Invocation) -> None:
    call.named["mode"] = call.named.get("mode", "linear").removeprefix("bi")


def _grid_of_images_only(call: Invocation) -> None:
    _require(call.first.rank == 4)
    if (mode := call.named.get("mode", "linear")) != "nearest":
        call.named["mode"] = f"bi{mode}"


def _on_last_axis(call: Invocation) -> None:
    """Before opset 13 the softmax family spans every axis from `axis` on, which is the same only for the last."""
    axis = call.named.setdefault("axis", -1)
    _require(axis == -1 or axis == call.first.rank - 1)


def _split_evenly(call: Invocation) -> None:
    if (count := call.named.pop("num_outputs", None)) is not None:
        size = call.first.type.size(call.named.get("axis", 0))
        _require(size is not None and size % count == 0)


def _count_outputs(call: Invocation) -> None:
    if "split" not in call.named:
        call.named["num_outputs"] = len(call.wanted)


def _axes_as_attribute(call: Invocation) -> None:
    if call.known("axes"):
        call.named.pop("noop_with_empty_axes", None)
    else:
        call.named.pop("axes", None)


def _one_scale(call: Invocation) -> None:
    scale = call.named.get("y_scale", call.named.get("x_scale"))
    _require(isinstance(scale, Tensor) and scale.type.shape in ((), (1,)))
    call.named.pop("axis", None)


def _drop_empty_inputs(call: Invocation) -> None:
    _never(coordinate_transformation_mode=["tf_half_pixel_for_nn"])(call)
    for name in "roi", "scales":
        if name in call.named and call.named[name].type.shape == (0,):
            del call.named[name]


def _fill_empty_inputs(call: Invocation) -> None:
    for name in "roi", "scales":
        call.named.setdefault(name, np.zeros(0, np.float32))


def _asymmetric_by_scales(call: Invocation) -> None:
    """Opset 10 has only asymmetric coordinates, and takes the element below on axes that grow."""
    mode, rounding = call.named.get("mode", "nearest"), call.named.pop("nearest_mode", None)
    _require(call.named.pop("coordinate_transformation_mode", None) == "asymmetric" and "sizes" not in call.named)
    _require(mode == "linear" or (mode == "nearest" and rounding == "floor" and min(call.known("scales")) >= 1))
    call.named["roi"] = call.named.pop("scales")  # inputs are matched by position, and the scales came second


def _without_float8_options(call: Invocation) -> None:
    for name in "saturate", "round_mode":  # only types that these opsets lack heed them
        call.named.pop(name, None)


def _nonnegative_indices(call: Invocation) -> None:
    indices = call.named["indices"]
    known = indices.constant if isinstance(indices, Tensor) else np.asarray(indices)
    _require(known is None or known.min(initial=0) >= 0)


def _clip_nowhere_by_default(call: Invocation) -> None:
    call.named.setdefault("min", -math.inf)
    call.named.setdefault("max", math.inf)
    _require(call.known("min") <= call.known("max"))  # onnxruntime will not load the old operator otherwise


def _hamming_as_fixed(call: Invocation) -> None:
    _require(all(math.isclose(call.named.pop(name, 0), x, rel_tol=1e-7) for name, x in _FIXED_HAMMING.items()))


def _no_window_starts_in_padding(call: Invocation) -> None:
    """Before opset 22 the standard counts such a window, though runtimes do not."""
    if not call.named.get("ceil_mode") or call.first.type.shape is None:
        return
    rank = len(kernel := call.named["kernel_shape"])
    strides, dilations = (call.named.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = call.named.get("pads") or [0] * 2 * rank
    for axis, size in enumerate(call.first.type.shape[2:]):
        if size is not None:
            room = size + pads[axis] + pads[axis + rank] - (kernel[axis] - 1) * dilations[axis] - 1
            _require(-(-room // strides[axis]) * strides[axis] < size + pads[axis])


def _differs(_: Invocation) -> None:
    _require(False)


_ROI_MODE = "coordinate_transformation_mode"
_change("Softmax LogSoftmax Hardmax", 13, up=_on_last_axis, down=_on_last_axis)
_change("Split", 18, up=_count_outputs, down=_split_evenly)
_change("ReduceSum", 13, down=_axes_as_attribute)
_change("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare", 18, down=_axes_as_attribute)
_change("ReduceMax ReduceMean ReduceMin ReduceProd", 18, down=_axes_as_attribute)
_change("QuantizeLinear DequantizeLinear", 13, down=_one_scale)
_change("Resize", 11, up=_differs, down=_asymmetric_by_scales)
_change("Resize", 13, up=_drop_empty_inputs, down=_fill_empty_inputs)
_change("Resize", 19, down=_never(coordinate_transformation_mode=["half_pixel_symmetric"]))
_change("Cast CastLike", 19, down=_without_float8_options)
_change("Gather", 11, down=_nonnegative_indices)
_change("Clip", 11, down=_clip_nowhere_by_default)
_change("GroupNormalization", 21, up=_differs, down=_differs)
_change("AveragePool LpPool MaxPool", 22, down=_no_window_starts_in_padding)
_change("Pad", 19, down=_never(mode=["wrap"]))
_change("ScatterElements ScatterND", 18, down=_never(reduction=["max", "min"]))
_change("ScatterElements ScatterND", 29, down=_never(reduction=["mean"]))
_change("HammingWindow", 29, up=lambda call: call.named.update(_FIXED_HAMMING), down=_hamming_as_fixed)
_change("DFT", 20, down=lambda call: call.named.setdefault("axis", -2))
_change("Mod", 28, down=lambda call: _require(call.named.get("fmod") or call.first.dtype.kind in "iu"))
_change("BatchNormalization", 9, up=lambda call: _require(call.named.pop("spatial", 1)))
_change("BatchNormalization", 14, up=lambda call: _require(len(call.wanted) == 1))
_change("GridSample", 20, up=_grid_mode_without_bi, down=_grid_of_images_only)
_change(
    "RoiAlign",
    16,
    up=lambda call: call.named.update({_ROI_MODE: "output_half_pixel"}),
    down=lambda call: _require(call.named.pop(_ROI_MODE, None) == "output_half_pixel"),
)
