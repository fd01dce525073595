"""The types of one call's results: ONNX's own inference, corrected where it is wrong or says too little."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

import onnx
from onnx import helper, numpy_helper, shape_inference

from prism_passes.dialect import ceil_mode, operators, types
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import TensorType
from prism_passes.dialect.verifier import type_problems
from prism_passes.errors import Refusal, first_line

if TYPE_CHECKING:
    from prism_passes.rewrite.call import Call

_Types: TypeAlias = list[TensorType | None]

# onnx raises ValueError for a type that is left empty, as in a sequence of unknown elements.
INFERENCE_ERRORS = (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


@lru_cache(maxsize=16384)
def result_types_or_problem(call: Call) -> _Types | str:
    """The problem is returned and not raised, so that it is cached too."""
    try:
        return _result_types(call)
    except Refusal as refusal:
        return str(refusal)


def _result_types(call: Call) -> _Types:
    _check_types(call, [None] * len(call.wanted))
    if known := _where_onnx_fails(call):
        return known
    proto = call.node_proto()
    if ceil_mode.is_miscounted(call.operator):
        ceil_mode.spell_as_padding(proto)
    results = _by_onnx(call, proto)
    _check_types(call, results)
    return results


def _check_types(call: Call, results: _Types) -> None:
    operator = call.operator
    if operator.schema is None:
        raise Refusal(f"opset {operator.opset} has no {operator}")
    inputs = [str(operand.type) if operand else None for operand in call.operands]
    outputs = [str(x or types.UNKNOWN) if wanted else None for x, wanted in zip(results, call.wanted, strict=True)]
    if problem := next(type_problems(operator.schema, inputs, outputs), None):
        # The list of allowed types says nothing of use in the middle of a route.
        found, is_about_type, _ = problem.partition(", but must be one of")
        shortened = f"{found}, which it does not take" if is_about_type else problem
        raise Refusal(f"{operator} in opset {operator.opset}: {shortened}")


def _where_onnx_fails(call: Call) -> _Types | None:
    operator, first = call.operator, next(iter(call.operands), None)
    if first is None or operator.schema is None:
        return None
    dtype, shape = first.type.dtype, first.type.shape or ()
    if operator.schema.deprecated:  # onnx will not infer these
        return [first.type if operator.kind == "GroupNormalization" else TensorType(dtype)]
    if operator.kind in ("GreaterOrEqual", "LessOrEqual") and operator.opset < 16:  # onnx infers no shape for these
        return _result_types(replace(call, operator=operators.operator(operator.kind, "", 16)))
    if operator.kind == "STFT" and len(shape) == 2:  # PyTorch leaves out the axis of the parts
        real = replace(first, type=TensorType(dtype, (*shape, 1)))
        return _result_types(replace(call, operands=(real, *call.operands[1:])))
    if operator.kind == "ConvTranspose" and "output_shape" in call.attributes and set(shape[2:]) - {1}:
        # onnx drops the axes on which output_shape is smaller than the input
        point = replace(first, type=TensorType(dtype, (*shape[:2], *[1] * len(shape[2:]))))
        return _result_types(replace(call, operands=(point, *call.operands[1:])))
    if operator.kind == "MaxUnpool" and len(call.operands) > 2:  # onnx does not read output_shape
        told = call.operands[2].constant if call.operands[2] else None
        if told is not None and told.ndim == 1 and told.min(initial=0) >= 0:
            return [TensorType(dtype, tuple(told.tolist()))]
    return None


def may_be_misread(operator: Operator) -> bool:
    return str(operator) in ("ConvTranspose", "STFT") or ceil_mode.is_miscounted(operator)


def is_misread(call: Call) -> bool:
    """Whether onnx's inference, which runtimes apply as they load a model, contradicts the sizes that they compute."""
    if not may_be_misread(call.operator) or isinstance(results := result_types_or_problem(call), str):
        return False
    try:
        inferred = _by_onnx(call, call.node_proto())
    except Refusal:
        return True
    return any(ours and theirs and not ours.merged(theirs) for ours, theirs in zip(results, inferred, strict=False))


def _by_onnx(call: Call, proto: onnx.NodeProto) -> _Types:
    operator = call.operator
    assert operator.schema is not None
    named = {name: operand for name, operand in zip(proto.input, call.operands, strict=True) if operand}
    known = {name: array for name, x in named.items() if (array := x.constant) is not None}
    if operator.kind == "Pad" and "input3" in known:  # its axes may be int32, which onnx's inference cannot read
        known["input3"] = known["input3"].astype(types.INT64)
    try:
        inferred = shape_inference.infer_node_outputs(
            operator.schema,
            proto,
            {name: operand.type.to_proto() for name, operand in named.items()},
            {name: numpy_helper.from_array(array) for name, array in known.items()},
            opset_imports=[helper.make_opsetid(operator.domain, operator.opset)],
        )
    except INFERENCE_ERRORS as error:
        raise Refusal(f"{operator}: {first_line(error)}") from None
    return [types.tensor_type_of(inferred[name]) if name in inferred else None for name in proto.output]
