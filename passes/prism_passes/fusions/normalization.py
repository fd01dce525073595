"""LayerNormalization and RMSNormalization."""

import math
from typing import Any

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.node import Node
from prism_passes.dialect.types import Array
from prism_passes.errors import Refusal
from prism_passes.matching.formula import Fused, formula
from prism_passes.matching.pattern import Found, Operand, Setting, either, sqrt
from prism_passes.matching.spelling import Reader

x, scale, bias, epsilon = Operand("x"), Operand("the scale"), Operand("the bias"), Setting("epsilon")

_centered = x - x.mean()
_variance = either((_centered * _centered).mean(), (x * x).mean() - x.mean() * x.mean())
# PyTorch's default exporter takes a tiny epsilon for zero, and drops it.
_standardized = _centered / sqrt(either(_variance + epsilon, _variance))
_normalized = x / sqrt(either((x * x).mean() + epsilon, (x * x).mean()))


@formula("LayerNormalization", either(_standardized * scale + bias, _standardized * scale, _standardized))
def layer_normalization(found: Found) -> Fused:
    attributes = _attributes(found)
    biases = [_fitting(bias, found)] if bias.name in found.values else []
    return Fused("LayerNormalization", [x, _scale(found), *biases], attributes)


@formula("RMSNormalization", either(_normalized * scale, _normalized))
def root_mean_square_normalization(found: Found) -> Fused:
    if any((Operand("a") - Operand("b").mean()).match(found.values[x.name][-1], Found(found.reader))):
        raise Refusal("its input is centred, as inside a LayerNormalization")
    attributes = _attributes(found)
    return Fused("RMSNormalization", [x, _scale(found)], attributes)


def _attributes(found: Found) -> dict[str, Any]:
    axes, small = found.axes or (), found.settings.get(epsilon.name, 0.0)
    if not axes or axes != tuple(range(-len(axes), 0)):
        raise Refusal(f"it normalises the axes {list(axes)}, which are not known to be the last ones")
    if not (small == 0 or np.finfo(np.float32).tiny <= small <= float(np.finfo(np.float32).max)):
        raise Refusal(f"epsilon is {small:g}")
    # The TorchScript exporter takes the statistics of half precision in float64, without meaning to.
    is_double = any(found.reader.float_type(node.results[0]) == types.FLOAT64 for node in found.nodes)
    is_meant = is_double and found.reader.float_type(found.values[x.name][-1]) not in types.HALVES
    return {"axis": axes[0], "epsilon": small} | ({"stash_type": types.code_of(types.FLOAT64)} if is_meant else {})


def _normalized_sizes(found: Found) -> tuple[int | None, ...]:
    count = len(found.axes or ())
    return (found.shape(x) or (None,) * count)[-count:]


def _scale(found: Found) -> Operand | Array:
    if scale.name in found.values:
        return _fitting(scale, found)
    if _is_only_multiplied(found.nodes[0], found.reader):
        raise Refusal("what multiplies it is not a scale of the normalised axes")
    sizes = [size or 0 for size in _normalized_sizes(found)]
    if not math.prod(sizes):
        raise Refusal("it has no scale, and the sizes for a scale of ones are not static")
    return np.ones(sizes)


def _is_only_multiplied(node: Node, reader: Reader) -> bool:
    users = reader.program.users(node.results[0])
    if len(users) != 1:
        return False
    return _is_only_multiplied(users[0], reader) if reader.is_conversion(users[0]) else users[0].is_a("Mul")


def _fitting(operand: Operand, found: Found) -> Operand:
    """It has one element for each position in the normalised axes."""
    shape, sizes = found.shape(operand), _normalized_sizes(found)
    if shape is None:
        raise Refusal(f"the shape of {operand.name} is unknown")
    padded = (1,) * (len(shape) - len(sizes)) + sizes
    has_room = len(sizes) <= len(shape) <= len(found.shape(x) or sizes)
    if not has_room or [n == 1 for n in shape] != [n == 1 for n in padded]:
        written = ", ".join("?" if size is None else str(size) for size in shape)
        raise Refusal(f"{operand.name} has the shape [{written}], which is not that of the normalised axes")
    return operand
