"""Two models that draw random numbers agree only if they draw the same ones."""

from collections import Counter

import numpy as np
from onnx import NodeProto, helper

from onnx_prism.io.model import Model, nodes_in
from prism_passes.dialect.operators import RANDOM, canonical_domain

_SEEDS = 2**24  # which an attribute in float32 holds


def draws(model: Model) -> list[NodeProto]:
    return [node for node in nodes_in(model.proto) if _draws(node)]


def draw_alike(before: Model, after: Model) -> bool:
    """Whether each draw has a counterpart of its kind, by its name or by being the only other."""
    old, new = ({(node.op_type, node.output[0]) for node in draws(model)} for model in (before, after))
    left_over = [Counter(kind for kind, _ in each) for each in (old - new, new - old)]
    return left_over[0] == left_over[1] and set(left_over[0].values()) <= {1}


def seeded(model: Model, counterpart: Model, stream: int = 0) -> Model:
    """A copy in which each draw has a seed of its own, which is that of its like in the other model."""
    if not draws(model):
        return model
    copy, shared = model.copy(), {node.output[0] for node in draws(model)} & {x.output[0] for x in draws(counterpart)}
    seen = Counter[tuple[str, str]]()
    for node in draws(copy):
        identity = node.op_type, node.output[0] if node.output[0] in shared else ""
        seen[identity] += 1
        if not any(attribute.name == "seed" for attribute in node.attribute):
            seed = int(np.random.default_rng([stream, seen[identity], *repr(identity).encode()]).integers(1, _SEEDS))
            node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
    return copy


def _draws(node: NodeProto) -> bool:
    if node.op_type not in RANDOM or canonical_domain(node.domain):
        return False
    return node.op_type != "Dropout" or any(node.input[2:])  # its training_mode
