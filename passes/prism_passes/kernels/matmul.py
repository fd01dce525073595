"""The matrix product kernel: [batch, M, K] times [batch, K, N].

IREE's own is fast only with data tiling, and both of its ways of doing that compute some dynamic shapes wrongly.

A workgroup takes a panel of columns and a block of rows. It copies the panel to its stack a slab at a time, where the
slab stays in the first-level cache whatever N is, and runs over the rows with a tile of sums held in registers.
"""

from dataclasses import dataclass

import numpy as np

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.kernels.executable import Buffer, Workgroup, first_lanes

_TILE_ROWS = 6
_SLAB_BYTES = 30 * 1024  # IREE allows a workgroup 32 KiB of stack
ROWS_PER_WORKGROUP = 86 * _TILE_ROWS


def widest_panel(dtype: DType) -> int:
    """The columns for which a tile fills three quarters of this machine's vector registers."""
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return (256 if features.get("AVX512F") else 64) // types.widened(dtype).itemsize


@dataclass(frozen=True)
class MatMulKernel:
    """Sizes: M, N, K, panels, row blocks. Buffers: the two factors; the product, in at least float32."""

    dtype: DType
    columns: int
    name = "matmul"

    def write(self, workgroup: Workgroup) -> None:
        code, (m, n, k, panels, blocks) = workgroup.code, workgroup.sizes
        wide = types.widened(self.dtype)
        a, b, product = map(workgroup.next_buffer, (self.dtype, self.dtype, wide))
        depth = _SLAB_BYTES // (self.columns * wide.itemsize)
        slab = workgroup.stack_buffer(wide, depth * self.columns)

        panel, block = workgroup.number % panels, workgroup.number / panels % blocks
        matrix, column, first_row = workgroup.number / panels / blocks, panel * self.columns, block * ROWS_PER_WORKGROUP
        end_row = (first_row + ROWS_PER_WORKGROUP).minimum(m)
        mask = first_lanes(code, (n - column).minimum(self.columns), self.columns)

        def add_slab(start: Scalar) -> list[Scalar]:
            count = (k - start).minimum(depth)

            def copy_row(step: Scalar) -> list[Scalar]:
                slab.store(b.load_masked((matrix * k + start + step) * n + column, mask, 0), step * self.columns)
                return []

            def add_tile(row: Scalar) -> list[Scalar]:
                # Past the end, a tile repeats its last row, and stores the same sums there again.
                rows = [matrix * m + (row + offset).minimum(end_row - 1) for offset in range(_TILE_ROWS)]
                so_far = [product.load_masked(each * n + column, mask & (start > 0), 0) for each in rows]
                sums = self._tile(a, [each * k + start for each in rows], slab, count, so_far)
                for each, total in zip(rows, sums, strict=True):
                    product.store(total, each * n + column, mask)
                return []

            code.loop((0, count, 1), [], copy_row)
            return code.loop((first_row, end_row, _TILE_ROWS), [], add_tile)

        code.loop((0, k.maximum(1), depth), [], add_slab)  # with K = 0, one empty slab writes the zeros

    def _tile(self, a: Buffer, starts: list[Scalar], slab: Buffer, count: Scalar, so_far: list[Scalar]) -> list[Scalar]:
        def add_products(step: Scalar, *sums: Scalar) -> list[Scalar]:
            right = slab.load(step * self.columns, self.columns)
            return [right.apply("vector.fma", a.load(at + step), total) for at, total in zip(starts, sums, strict=True)]

        # Starting each slab from zero keeps the rounding error of a long sum small.
        sums = a.code.loop((0, count, 1), [so_far[0].like(0)] * len(starts), add_products)
        return [earlier + total for earlier, total in zip(so_far, sums, strict=True)]
