"""A node taken out of its graph, with the values that it is to run on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, helper

from prism_passes.dialect import types
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import DType, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call, Operand

Values: TypeAlias = Sequence[Any]
"""Arrays, lists of them, or None for what is absent."""
Compute: TypeAlias = Callable[["SingleNode"], Values]
"""Raises a `Refusal` if it cannot run such a call, and `InvalidOperands` if the values are at fault."""

_HEED_THE_TYPE = ("BitCast", "CastLike", "DequantizeLinear", "QuantizeLinear")


class InvalidOperands(Exception):
    pass


@dataclass(frozen=True)
class SingleNode:
    operator: Operator
    proto: NodeProto
    operands: Values

    @cached_property
    def call(self) -> Call:
        typed = [Operand(TensorType.of_array(x)) if isinstance(x, np.ndarray) else None for x in self.operands]
        return Call.of(self.operator, self.proto.attribute, typed, map(bool, self.proto.output))

    @property
    def feeds(self) -> dict[str, Any]:
        return {f"x{index}": x for index, x in enumerate(self.operands) if x is not None}

    def nameless(self) -> NodeProto:
        """So that like nodes are equal. It reads `feeds`."""
        inputs = ["" if x is None else f"x{index}" for index, x in enumerate(self.operands)]
        outputs = [f"y{index}" if name else "" for index, name in enumerate(self.proto.output)]
        proto = helper.make_node(self.operator.kind, inputs, outputs, domain=self.operator.domain)
        proto.attribute.extend(self.proto.attribute)
        return proto

    def placed(self, results: Values) -> Values:
        """With None for the outputs that are absent."""
        remaining = iter(results)
        return [next(remaining) if name else None for name in self.proto.output]

    def on(self, operands: Values) -> "SingleNode":
        return replace(self, operands=operands)

    def can_retype(self, dtypes: Sequence[DType]) -> bool:
        return self.operator.kind not in _HEED_THE_TYPE and any(is_array_of(dtypes, x) for x in self.operands)

    def in_float32(self, compute: Compute, lacking: Sequence[DType]) -> Values:
        if not self.can_retype(lacking):
            raise Refusal("it lacks these types")
        dtype = next(x.dtype for x in self.operands if is_array_of(lacking, x))

        def restored(value: Any, told: DType | None) -> Any:
            if isinstance(value, list):
                return [restored(each, None) for each in value]
            return value.astype(dtype if told is None else told) if is_array_of([types.FLOAT32], value) else value

        results = compute(self.on([x.astype(np.float32) if is_array_of(lacking, x) else x for x in self.operands]))
        return list(map(restored, results, self.result_dtypes()))

    def result_dtypes(self) -> list[DType | None]:
        """Where the standard says. Refuses types that the operator does not take."""
        if self.operator.schema is None or "Sequence" in self.operator.kind.removeprefix("ReverseSequence"):
            return [None] * len(self.proto.output)
        operands = [x and Operand(TensorType(x.type.dtype)) for x in self.call.operands]
        return [y.dtype if y else None for y in replace(self.call, operands=tuple(operands)).result_types()]


def is_array_of(dtypes: Sequence[DType], value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in dtypes
