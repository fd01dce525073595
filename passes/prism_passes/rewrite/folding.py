"""Computing a call whose operands are known, to fold it into a constant."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from onnx import helper

from prism_passes.dialect import types
from prism_passes.dialect.types import Array, TensorType
from prism_passes.rewrite.call import Call

MOVING = frozenset({"Expand", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"})
"""These only move the elements of their first input."""
ELEMENTWISE = frozenset({
    *("Abs", "Add", "And", "Atan", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu"),
    *("Greater", "GreaterOrEqual", "HardSigmoid", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min"),
    *("Mod", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Softplus"),
    *("Sqrt", "Sub", "Tanh", "Where", "Xor"),
})  # fmt: skip
"""The common ones, to which the others' rules lead."""
# onnx's evaluator is trusted with simple operators only.
FOLDABLE = MOVING | {
    *("Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Equal", "Exp", "Floor", "Greater", "GreaterOrEqual"),
    *("Identity", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal"),
    *("Round", "Sign", "Sin", "Sqrt", "Sub", "Where", "Xor"),
    *("Concat", "ConstantOfShape", "CumSum", "GatherElements", "GatherND", "NonZero", "Range", "Trilu"),
    *("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
}  # fmt: skip


def evaluate(call: Call, arrays: Sequence[Array | None], limit: int) -> Array | None:
    """The only result of the call, if it can be computed and is no larger than `limit` or than an operand."""
    kind = call.operator.kind
    if call.operator.schema is None or call.operator.domain:
        return None
    if kind in ("Shape", "Size"):
        shape = call.operands[0].type.shape if call.operands[0] else None
        start, end = (call.attributes[name].i if name in call.attributes else None for name in ("start", "end"))
        if shape is None or len(static := [n for n in shape[start:end] if n is not None]) < len(shape[start:end]):
            return None
        return np.array(static if kind == "Shape" else math.prod(static), np.int64)
    if kind not in FOLDABLE or any(x and array is None for x, array in zip(call.operands, arrays, strict=True)):
        return None
    (result,) = call.result_types()
    given = [array for array in arrays if array is not None]
    if result is None or not all(map(types.is_plain, [result.dtype, *(x.dtype for x in given)])):
        return None
    if kind == "NonZero" and given[0].ndim:
        result = TensorType(result.dtype, (given[0].ndim, int(np.count_nonzero(given[0]))))
    if not result.is_static:
        return None
    if math.prod(size or 0 for size in result.shape or ()) > max(limit, *(array.size for array in given)):
        return None
    is_visible = all(operand is None or operand.contents is not None for operand in call.operands)
    array = _run_small(call) if is_visible else _run(call, arrays)
    return array if array is not None and TensorType.of_array(array) == result else None


@functools.lru_cache(maxsize=4096)
def _run_small(call: Call) -> Array | None:
    return _run(call, [operand.constant if operand else None for operand in call.operands])


def _run(call: Call, arrays: Sequence[Array | None]) -> Array | None:
    from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

    proto = call.node_proto()
    if call.operator.kind in ("Div", "Mod") and (b := arrays[1]) is not None and b.dtype.kind in "iu" and not b.all():
        return None
    try:
        with np.errstate(all="ignore"):  # unlike catch_warnings, this holds for one thread
            feeds = {name: array for name, array in zip(proto.input, arrays, strict=True) if name}
            graph = helper.make_graph([proto], "fold", [], [helper.make_empty_tensor_value_info(proto.output[0])])
            evaluator = ReferenceEvaluator(graph, opsets={"": call.operator.opset})  # a bare node gets the newest opset
            return np.asarray(evaluator.run(None, feeds)[0])  # type: ignore[index]
    except Exception:  # an index out of range, say: the node stays, and fails when it is run
        return None
