"""onnxruntime's gradients of Softmax and LogSoftmax."""

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.matching.formula import Fused, formula
from prism_passes.matching.pattern import Found, Operand, apply, either
from prism_passes.rewrite.rule import MICROSOFT

dy, y = Operand("dY"), Operand("Y")


@formula("SoftmaxGrad", either(y * dy - y * (y * dy).sum(), y * (dy - (y * dy).sum())), domain=MICROSOFT)
def softmax_gradient(found: Found) -> Fused:
    return _along_one_axis("SoftmaxGrad", found)


@formula("LogSoftmaxGrad", dy - apply("Exp", y) * dy.sum(), domain=MICROSOFT)
def log_softmax_gradient(found: Found) -> Fused:
    if {found.reader.float_type(copies[-1]) for copies in found.values.values()} == {types.BFLOAT16}:
        raise Refusal("onnxruntime does not define it for bfloat16")
    return _along_one_axis("LogSoftmaxGrad", found)


def _along_one_axis(kind: str, found: Found) -> Fused:
    """The plain operator sums over its axis and every later one, which is the same only for the last."""
    axes, first, second = found.axes or (), found.shape(dy), found.shape(y)
    if len(axes) != 1:
        raise Refusal(f"it sums over {len(axes)} axes, not one")
    if first is not None and second is not None and [n == 1 for n in first] != [n == 1 for n in second]:
        raise Refusal("dY and Y differ in shape, and would broadcast")
    axis = axes[0] % len(second) if second else axes[0]
    return Fused(kind if axes == (-1,) else f"{kind}_13", [dy, y], {"axis": axis})
