"""Routes that every standard operator has: itself in another opset, or in a wider element type."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prism_passes.dialect import operators, types
from prism_passes.dialect.types import FLOAT32, FLOAT64, INT32, INT64, DType
from prism_passes.rewrite import evaluation
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rewrite.trace import Trace
from prism_passes.rewrite.versions import Invocation

# These only move or compare elements, so any type that holds the values will do.
_EXACT_IN_ANY_TYPE = evaluation.MOVING | {
    *("ArgMax", "ArgMin", "Clip", "Compress", "Concat", "DepthToSpace", "Equal", "GatherElements", "GatherND"),
    *("Greater", "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max", "MaxPool", "Min", "NonZero", "OneHot"),
    *("Pad", "Relu", "ReverseSequence", "Shape", "Sign", "Size", "SpaceToDepth", "Split", "TopK", "Trilu", "Where"),
}  # fmt: skip
# Narrowing a wider integer result wraps just as the narrow operator does.
_EXACT_IN_WIDER_INTEGERS = {
    *("Abs", "Add", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "CumSum", "Div", "Einsum", "MatMul", "Mod"),
    *("Mul", "Neg", "Range", "ReduceSum", "ScatterElements", "ScatterND", "Sub"),
}  # fmt: skip
_TYPE_IS_THE_MEANING = {"BitCast", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"}


@dataclass(frozen=True)
class Restatement:
    opset: int
    retyping: tuple[DType, DType] | None = None

    def trace(self, call: Call, opset: int) -> Trace:
        with Trace(opset, call.operands).active() as trace:
            inputs = [self._retyped(call, index, x) for index, x in enumerate(trace.inputs)]
            results = trace.record(*trace.spell(Invocation.of_call(call, inputs), self.opset))
            trace.finish(results, call.result_types(), call.wanted)
        return trace

    def _retyped(self, call: Call, index: int, x: Tensor | None) -> Tensor | None:
        if x is None or self.retyping is None or x.dtype != self.retyping[0]:
            return x
        parameter = operators.parameter_at(operators.history(call.operator.kind)[-1].inputs, index)
        is_allowed = parameter and types.schema_name(str(types.TensorType(self.retyping[1]))) in parameter.types
        return x.cast(self.retyping[1]) if is_allowed else x

    def __str__(self) -> str:
        return f"in {self.retyping[1]}" if self.retyping else f"as in opset {self.opset}"


def retypings(call: Call) -> Iterator[tuple[DType, DType]]:
    kind = call.operator.kind
    for dtype in dict.fromkeys(operand.type.dtype for operand in call.operands if operand):
        if dtype in types.HALVES and kind not in _TYPE_IS_THE_MEANING:
            yield dtype, FLOAT32
        elif dtype.kind in "biu" and dtype.isbuiltin == 1 and dtype.itemsize < 8:
            is_arithmetic = kind in _EXACT_IN_WIDER_INTEGERS and dtype != types.BOOL
            wider = [INT32, INT64] if is_arithmetic or kind in _EXACT_IN_ANY_TYPE else []
            wider += [FLOAT32, FLOAT64] if kind in _EXACT_IN_ANY_TYPE else []
            yield from ((dtype, other) for other in wider if other != dtype and np.can_cast(dtype, other))
