"""What the kernels for images do to a total on its way to memory, which spares a pass over the result."""

from dataclasses import dataclass

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect.types import DType
from prism_passes.kernels.executable import Workgroup


@dataclass(frozen=True)
class Epilogue:
    """clip(total + bias + addend, low, high). Buffers, after the kernel's own: bias?, addend?; the result."""

    has_bias: bool = False
    has_addend: bool = False
    low: float | None = None
    high: float | None = None


class Output:
    def __init__(self, epilogue: Epilogue, workgroup: Workgroup, dtype: DType) -> None:
        self._epilogue = epilogue
        self._bias = workgroup.next_buffer(dtype) if epilogue.has_bias else None
        self._addend = workgroup.next_buffer(dtype) if epilogue.has_addend else None
        self._result = workgroup.next_buffer(dtype)

    def store(self, total: Scalar, at: Scalar, channel: Scalar, count: Scalar) -> None:
        """The first `count` lanes, which are neighbouring channels."""
        for buffer, place in (self._bias, channel), (self._addend, at):
            if buffer is not None:
                total += buffer.load_first(place, count, total.lanes or 1)
        if self._epilogue.low is not None:
            total = total.maximum(self._epilogue.low)
        if self._epilogue.high is not None:
            total = total.minimum(self._epilogue.high)
        self._result.store_first(total, at, count)

    def prefetch(self, at: Scalar, lanes: int) -> None:
        for buffer in filter(None, (self._addend, self._result)):
            buffer.prefetch(at, lanes)
