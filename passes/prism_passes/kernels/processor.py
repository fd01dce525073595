"""What a kernel needs to know of the processor that it is written for."""

from dataclasses import dataclass

from prism_passes.dialect import types
from prism_passes.dialect.types import DType


@dataclass(frozen=True)
class Processor:
    vector_bytes: int
    registers: int

    def lanes(self, dtype: DType) -> int:
        """Of one register, in the type that `dtype` is computed in."""
        return self.vector_bytes // types.widened(dtype).itemsize


AVX512, AVX2, SSE, NEON = Processor(64, 32), Processor(32, 16), Processor(16, 16), Processor(16, 32)
