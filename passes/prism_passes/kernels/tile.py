"""The heart of the products: a tile of sums that stays in the vector registers."""

from collections.abc import Callable, Sequence

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect.types import DType
from prism_passes.kernels.processor import Processor

TILE_ROWS = 6
_STEPS_UNROLLED = 4


def tile_columns(processor: Processor, dtype: DType, wanted: int | None) -> int:
    """Enough to fill three quarters of the registers, unless fewer are wanted."""
    columns = processor.registers * 3 // 4 // TILE_ROWS * processor.lanes(dtype)
    while wanted and wanted <= columns // 2:
        columns //= 2
    return columns


def tile_rows(first: Scalar, end: Scalar) -> list[Scalar]:
    """Past the end, the last row repeats."""
    return [(first + offset).minimum(end - 1) for offset in range(TILE_ROWS)]


def add_products(
    sums: Sequence[Scalar], steps: Scalar, left: Callable[[int, Scalar], Scalar], right: Callable[[Scalar], Scalar]
) -> list[Scalar]:
    """Each step adds the number `left(row, step)` times the vector `right(step)` to each row of sums."""

    def add(step: Scalar, *so_far: Scalar) -> list[Scalar]:
        vector = right(step)
        return [vector.apply("vector.fma", left(row, step), total) for row, total in enumerate(so_far)]

    def add_several(first: Scalar, *so_far: Scalar) -> list[Scalar]:
        for offset in range(_STEPS_UNROLLED):
            so_far = tuple(add(first + offset, *so_far))
        return list(so_far)

    unrolled = steps & -_STEPS_UNROLLED
    return steps.code.loop(
        (unrolled, steps, 1), steps.code.loop((0, unrolled, _STEPS_UNROLLED), sums, add_several), add
    )
