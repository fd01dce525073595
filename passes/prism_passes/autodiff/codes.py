"""Operators that work on quantised values are written in floats between quantisers, where gradients can pass."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from prism_passes.analysis.propagation import analyze
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import FLOAT32, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite import MICROSOFT, Tensor, constant, op
from prism_passes.rules.idioms import scalar
from prism_passes.rules.quantization.linear import broadcastable, centered, is_single
from prism_passes.rules.spatial.windows import with_one_padding
from prism_passes.transforms.formulas import formula_at
from prism_passes.transforms.passes import Pass

_PICKING = (
    *("Clip", "Concat", "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "Max", "MaxPool", "Min"),
    *("Pad", "ReduceMax", "ReduceMin", "Relu", "Resize", "Slice", "SpaceToDepth", "Split", "Tile", "Where"),
)
_GEOMETRY = "auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"

_Operands = list[Tensor]
"""Those that a node omits are None."""
_Opened = tuple[Tensor, Tensor | None, Tensor | None]
"""The product in floats, and the scale and the zero point of its codes."""


def _dequantized(codes: Tensor, scale: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if scale.rank > 1:
        return centered(codes, zero, axis) * broadcastable(scale.cast(FLOAT32), codes, axis)
    if is_single(scale):
        return op.DequantizeLinear(codes, scalar(scale), None if zero is None else scalar(zero)).cast(FLOAT32)
    zeros = zero if zero is None or not is_single(zero) else op.Expand(zero, op.Shape(scale))
    return op.DequantizeLinear(codes, scale, zeros, axis=axis % codes.rank).cast(FLOAT32)


def _bias(sums: Tensor | None, x_scale: Tensor, w_scale: Tensor) -> Tensor | None:
    return None if sums is None else sums.cast(FLOAT32) * (scalar(x_scale) * w_scale)


def _convolution(node: Node, given: _Operands) -> _Opened:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = given
    operands = _dequantized(x, x_scale, x_zero, 1), _dequantized(w, w_scale, w_zero, 0), _bias(bias, x_scale, w_scale)
    return op.Conv(*operands, **with_one_padding(**{key: node.attribute(key) for key in _GEOMETRY})), y_scale, y_zero


def _product(node: Node, given: _Operands) -> _Opened:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, _ = given
    return _dequantized(a, a_scale, a_zero, -2) @ _dequantized(b, b_scale, b_zero, -1), y_scale, y_zero


def _gemm(node: Node, given: _Operands) -> _Opened:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = given
    flags = {key: node.attribute(key) or 0 for key in ("transA", "transB")}
    alpha = 1.0 if node.attribute("alpha") is None else node.attribute("alpha")
    factors = _dequantized(a, a_scale, a_zero, 0), _dequantized(b, b_scale, b_zero, 1 - flags["transB"])
    return op.Gemm(*factors, _bias(bias, a_scale, b_scale), alpha=alpha, beta=alpha, **flags), y_scale, y_zero


_PRODUCTS: Mapping[str, Callable[[Node, _Operands], _Opened]] = {
    "QLinearConv": _convolution,
    "QLinearMatMul": _product,
    f"{MICROSOFT}.QGemm": _gemm,
}


@dataclass(frozen=True)
class OpenQuantizedProducts(Pass[None], name="open-quantized-products"):
    """Write QLinearConv, QLinearMatMul and QGemm in the QDQ format, from which runtimes fuse them again."""

    def apply(self, program: Program) -> None:
        if products := [node for node in program.walk() if str(node.operator) in _PRODUCTS]:
            analyze(program)
        for node in products:
            try:
                _open(node)
            except Refusal:
                continue  # it is refused by name if a gradient reaches it


def _open(node: Node) -> None:
    with formula_at(node, folds=False) as x:
        given = [None if value is None else x(value) for value in (*node.inputs, None, None, None)[:9]]
        real, scale, zero = _PRODUCTS[str(node.operator)](node, given)  # type: ignore[arg-type]
        if zero is None:
            result = real if scale is None else real / scale
        else:
            step = constant(1, FLOAT32) if scale is None else scalar(scale).cast(FLOAT32)
            result = op.QuantizeLinear(real, step, scalar(zero))
        (value,) = x.write([result])
    product = node.program.producer(value)
    while product and not product.is_a("Conv", "Gemm", "MatMul"):
        product = node.program.producer(product.operands[0])
    name = node.name
    node.supersede(value)
    if product:
        product.name = name  # globs find a layer by it


def picks_codes(node: Node, varied: Collection[Value]) -> bool:
    """Whether it only selects among quantised values, so that it gives the same numbers in floats."""
    tensor = node.program.tensor_type(node.results[0])
    is_coded = tensor is not None and tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 2
    is_picking = node.is_a(*_PICKING) and not (node.is_a("Resize") and node.attribute("mode") != "nearest")
    return is_coded and is_picking and any(value in varied for value in node.operands)


def pick_in_floats(node: Node) -> None:
    program = node.program
    types = {value: program.tensor_type(value) for value in (*node.operands, *node.results)}
    dtype = types[node.results[0]].dtype  # type: ignore[union-attr]
    coded = {value: tensor for value, tensor in types.items() if tensor and tensor.dtype == dtype}
    read = [value for value in coded if value in node.operands]
    with formula_at(node) as x:
        floats = dict(zip(read, x.write([x(value).cast(FLOAT32) for value in read]), strict=True))
    copy = Builder(node).copy(node, {value: floats.get(value, value) for value in node.operands})
    copy.source = None
    for old, new in zip(node.results, copy.results, strict=True):
        program.names.pop(new, None)
        if old in coded:
            program.set_type(new, str(TensorType(FLOAT32, coded[old].shape)))
    with formula_at(node) as x:
        results = [
            op.QuantizeLinear(x(new), constant(1, FLOAT32), constant(0, dtype)) if old in coded else x(new)
            for old, new in zip(node.results, copy.results, strict=True)
        ]
        node.replace_with(x.write(results))
