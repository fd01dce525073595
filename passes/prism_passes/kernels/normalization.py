"""LayerNormalization and RMSNormalization. A row comes from memory once, and then from the cache."""

from collections.abc import Callable
from dataclasses import dataclass

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect.types import DType
from prism_passes.kernels.buffer import Buffer
from prism_passes.kernels.class_axis import ClassAxis, Row
from prism_passes.kernels.executable import Workgroup


@dataclass(frozen=True)
class NormalizationKernel:
    """Buffers: the rows, the scale, the bias if there is one; the result."""

    dtype: DType
    axis: ClassAxis
    epsilon: float
    is_centered: bool
    has_bias: bool
    name = "normalization"

    def write(self, workgroup: Workgroup) -> None:
        x, scale = workgroup.next_buffer(self.dtype), workgroup.next_buffer(self.dtype)
        bias = workgroup.next_buffer(self.dtype) if self.has_bias else None
        result = workgroup.next_buffer(self.dtype)

        def run_row(row: Row) -> list[Scalar]:
            def mean_of(term: Callable[[Scalar], Scalar]) -> Scalar:
                return row.total(term) / row.classes.to(x.element)

            mean = mean_of(lambda value: value) if self.is_centered else row.code.constant(0, x.element)
            variance = mean_of(lambda value: (value - mean) * (value - mean))
            inverse_deviation = 1 / (variance + self.epsilon).apply("math.sqrt")

            def normalized(value: Scalar, beside: Callable[[Buffer], Scalar]) -> Scalar:
                scaled = (value - mean) * inverse_deviation * beside(scale)
                return scaled if bias is None else scaled + beside(bias)

            row.store_with_columns(result, normalized)
            return []

        self.axis.run_tasks(workgroup, x, run_row)
