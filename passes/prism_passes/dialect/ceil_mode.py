"""Before opset 22, onnx's inference counts a pool's last window even if it starts in the padding. Runtimes drop it."""

from onnx import NodeProto, helper

from prism_passes.dialect.operators import Operator
from prism_passes.dialect.program import Node

CORRECTED_IN = 22
_POOLS = ("AveragePool", "LpPool", "MaxPool")


def is_miscounted(operator: Operator) -> bool:
    return operator.kind in _POOLS and not operator.domain and operator.opset < CORRECTED_IN


def spell_as_padding(pool: NodeProto) -> None:
    """For inference alone: replace ceil_mode by the padding that gives the sizes that runtimes compute."""
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in pool.attribute}
    if not given.pop("ceil_mode", 0) or b"SAME" in (auto_pad := given.pop("auto_pad", b"NOTSET")):
        return
    rank = len(kernel := given.get("kernel_shape", []))
    strides, dilations = given.get("strides") or [1] * rank, given.get("dilations") or [1] * rank
    pads = given["pads"] if given.get("pads") and auto_pad == b"NOTSET" else [0] * 2 * rank
    if not rank or {len(strides), len(dilations), len(pads) / 2} != {rank}:
        return  # inference says what is wrong with it
    sides = zip(pads[rank:], kernel, strides, dilations, strict=True)
    after = [min(pad + stride - 1, max((size - 1) * dilation, pad - 1)) for pad, size, stride, dilation in sides]
    del pool.attribute[:]
    pool.attribute.extend(
        helper.make_attribute(*item) for item in (given | {"pads": pads[:rank] + after}).items() if item[1] != []
    )


def drops_a_window(pool: Node) -> bool:
    """Whether it is a miscounted pool whose static sizes leave the end of a padded axis outside every window."""
    if not is_miscounted(pool.operator) or not pool.attribute("ceil_mode"):
        return False
    x, y = (pool.program.tensor_type(value) for value in (pool.operands[0], pool.results[0]))
    given = {name: helper.get_attribute_value(attribute) for name, attribute in pool.attributes.items()}
    if not (x and x.shape and y and y.shape):
        return False
    rank = len(x.shape) - 2
    strides, dilations = (given.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = given.get("pads") or [0] * 2 * rank
    axes = zip(
        x.shape[2:], y.shape[2:], given.get("kernel_shape", ()), strides, dilations, pads, pads[rank:], strict=False
    )
    return any(
        size and count and (count - 1) * stride + (taps - 1) * dilation + 1 < before + size + after
        for size, count, taps, stride, dilation, before, after in axes
    )
