"""Two models that draw random numbers agree only if they draw the same ones."""

from collections import Counter

from onnx import NodeProto, helper

from onnx_prism.model import Model, nodes_in
from prism_passes.dialect.operators import RANDOM, canonical_domain


def draws(model: Model) -> Counter[str]:
    return Counter(node.op_type for node in nodes_in(model.proto) if _draws(node))


def seeded(model: Model) -> Model:
    """A copy in which every node that draws has a seed."""
    copy = model.copy()
    for node in filter(_draws, nodes_in(copy.proto)):
        if not any(attribute.name == "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", 1 if node.op_type == "Dropout" else 1.0))
    return copy


def _draws(node: NodeProto) -> bool:
    if node.op_type not in RANDOM or canonical_domain(node.domain):
        return False
    return node.op_type != "Dropout" or any(node.input[2:])  # its training_mode
