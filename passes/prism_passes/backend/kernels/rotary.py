"""Rotary position embeddings: each feature in the first half of a head turns with its partner in the second."""

from dataclasses import dataclass, field

from prism_passes.analysis import Constraints, Shaped, dims
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Buffer, Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch, shared_out
from prism_passes.backend.kernels.pool import channel_lanes
from prism_passes.backend.kernels.strides import RANK, in_rows, of_full_rank, permuted, strides_of
from prism_passes.backend.selection import Kernel
from prism_passes.dialect.operators import KERNELS
from prism_passes.rewrite import require
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, either, op

_x, _cos, _sin = map(Capture, ("x", "cos", "sin"))
_first, _second = (op.Slice(_x, ...).named(name) for name in ("first", "second"))
_with_whole_tables = op.Add(op.Mul(_x, _cos), op.Mul(op.Concat(op.Neg(_second), _first).named("joined"), _sin))
_with_half_tables = op.Concat(
    op.Sub(op.Mul(_first, _cos), op.Mul(_second, _sin)), op.Add(op.Mul(_first, _sin), op.Mul(_second, _cos))
).named("joined")


@fusion("rotary", either(_with_whole_tables, _with_half_tables), domain=KERNELS, literal=True)
def rotary(found: Found) -> Fused:
    shape, reader = found.shape(_x) or (None,), found.reader
    rank, width = len(shape), shape[-1] or 0
    require(reader.float_type(found[_x]) and width and width % 2 == 0, "its heads are not of a fixed, even size")
    require(found.node("joined").attribute("axis") % rank == rank - 1, "it joins along another axis")
    for name, start in ("first", 0), ("second", width // 2):
        given = [None if x is None else reader.constant(x) for x in found.node(name).inputs[1:]]
        require(len(given) > 2 and all(x is not None and x.size == 1 for x in given), "its halves are not fixed")
        begin, end, axis, step = (*(int(x.item()) for x in given if x is not None), 1)[:4]
        is_half = axis % rank == rank - 1 and step == 1 and range(width)[begin:end] == range(start, start + width // 2)
        require(is_half, "it does not take the halves of a head")
    tables = [found.shape(table) or (None,) for table in (_cos, _sin)]
    expected = width // 2 if found.nodes[0].is_a("Concat") else width
    require(all(len(x) <= rank <= RANK and x[-1] == expected for x in tables), "its tables do not fit its heads")
    x, axes = in_rows(reader.program, found[_x])
    return Fused("rotary", [x, _cos, _sin], {"axes": axes})


@dataclass(frozen=True)
class Rotary(Kernel, name="rotary"):
    """The tables have a column for each pair of features, or for each feature."""

    axes: tuple[int, ...] = field(compare=False)

    def infer(self, c: Constraints, x: Shaped, cos: Shaped, sin: Shaped) -> Shaped:
        *rows, width = permuted(x, self.axes)
        return x.with_shape([*c.broadcast(rows, cos.shape[:-1], sin.shape[:-1]), width])

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        shape, (x, cos, sin) = of_full_rank(result.shape), inputs
        groups, each = shared_out(rows := dims.product(shape[:-1]), 4 * shape[-1])
        strides = [*strides_of(x, shape, self.axes)[:-1], *strides_of(cos, shape)[:-1], *strides_of(sin, shape)[:-1]]
        half, lanes = shape[-1] // 2, f.device.cpu.lanes(x.dtype)
        sizes = [rows, each, *shape[:-1], *strides]
        fixed = half, cos.shape[-1] - half, channel_lanes(half, lanes)
        return dispatch(f, self, groups, sizes, inputs, [result], *fixed)[0]

    def write(self, workgroup: Workgroup, half: int, second_in_tables: int, lanes: int) -> None:
        code, (rows, each, *sizes), (result,) = workgroup.code, workgroup.sizes, workgroup.results
        shape, *strides = (sizes[start : start + RANK - 1] for start in range(0, len(sizes), RANK - 1))

        def write_row(row: Expr) -> None:
            starts = [row.offset_in(shape, each) for each in strides]

            def write_pairs(column: Expr) -> None:
                column = column.minimum(half - lanes)  # vectors that overlap need no masks

                def halves(buffer: Buffer, start: Expr, gap: int) -> list[Expr]:
                    return [buffer.load(start + column + offset, lanes) for offset in (0, gap)]

                x, cos, sin = map(halves, workgroup.inputs, starts, (half, second_in_tables, second_in_tables))
                result.store(x[0] * cos[0] - x[1] * sin[0], row * (2 * half) + column)
                result.store(x[1] * cos[1] + x[0] * sin[1], row * (2 * half) + half + column)

            code.each((0, half, lanes), write_pairs)

        code.each(workgroup.share_of(rows, each), write_row)
