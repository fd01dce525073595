"""Element types that a GPU lacks. IREE narrows int64 to 32 bits, which is checked here; any other is refused."""

from collections.abc import Callable, Sequence

from prism_passes.analysis import dims
from prism_passes.backend.codegen.expressions import beyond_32_bits
from prism_passes.backend.emit.folds import forbid
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, require_machine_type
from prism_passes.backend.iree.devices import Device
from prism_passes.dialect.types import FLOAT32, INT64, DType
from prism_passes.errors import Misfit
from prism_passes.rewrite.call import Call

_ALL = slice(None)
# The operators whose result can outgrow their operands, and which of those are numbers rather than axes or indices.
_GROWING = {
    **dict.fromkeys(("Abs", "Add", "Div", "Einsum", "MatMul", "Mul", "Neg", "Pow", "Sub"), _ALL),
    **dict.fromkeys(("CumSum", "ReduceProd", "ReduceSum"), slice(1)),
    **dict.fromkeys(("ScatterElements", "scatter_rows"), slice(0, 3, 2)),
}
_LARGEST = 2**31 - 2**12
"""With room for the rounding of float32."""


def require_type(device: Device, dtype: DType) -> None:
    require_machine_type(dtype)
    if dtype in device.lacks and dtype != INT64:
        raise Misfit(f"{device} has no {dtype}", "convert the model, or compile for another --device or --arch")


def forbid_overflow(
    f: FunctionBuilder,
    call: Call,
    inputs: Sequence[TensorValue | None],
    result: TensorValue,
    lower: Callable[[Call, list[TensorValue | None]], Sequence[TensorValue]],
) -> None:
    """The result is computed again in float32, where it cannot wrap around."""
    if INT64 not in f.device.lacks or result.dtype != INT64 or result.known is not None:
        return
    kind, given = call.operator.kind, [x for x in inputs if x is not None]
    if kind in _GROWING:
        numbers = given[_GROWING[kind]]
        (estimate,) = lower(call, [f.cast(x, FLOAT32) if x and x in numbers else x for x in inputs])
    elif kind == "Cast" and given[0].dtype.kind not in "bi":
        estimate = f.cast(given[0], FLOAT32)
    else:
        _check_operands(f, kind, given, result)
        return
    forbid(f, estimate, lambda value: ~(abs(value) < _LARGEST), beyond_32_bits("a result"))


def _check_operands(f: FunctionBuilder, kind: str, operands: Sequence[TensorValue], result: TensorValue) -> None:
    if kind == "ReduceMean":
        raise Misfit(beyond_32_bits("the sum, which might overflow,"))
    if kind in ("ReduceMax", "ReduceMin"):
        has_values = dims.either(dims.less(0, operands[0].count), dims.equal(result.count, 0))
        f.require(has_values, beyond_32_bits("the extreme of no values"))
    if kind == "Range":
        for bound in operands:
            if bound.known is not None:
                f.require_narrow(bound.known)
