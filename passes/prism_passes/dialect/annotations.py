"""What training needs and ONNX's operators cannot say. It is kept in metadata, which runtimes ignore."""

import base64
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from onnx import ModelProto, NodeProto

from prism_passes.dialect.operators import RANDOM
from prism_passes.dialect.program import Node

PREFIX = "onnx_prism."
PADDING_IDX = f"{PREFIX}padding_idx"
"""On a Gather: the row that gets no gradient."""
SCALE_GRAD_BY_FREQ = f"{PREFIX}scale_grad_by_freq"
"""On a Gather: "1" if a row's gradient is divided by how often it is looked up."""
STOP_GRADIENT = f"{PREFIX}stop_gradient"
"""On an Identity: "1" if no gradient passes."""
FROZEN = f"{PREFIX}frozen"
"""On the model: a JSON list of the initializers that are not trained."""
GRADIENTS = f"{PREFIX}changed_gradients"
"""On any one node: JSON that names the inputs and initializers whose gradients `decompose` has changed."""
EVALUATION = f"{PREFIX}eval"
"""On a model in training mode: the `packed` model for evaluation, less the weights, or "" if that is the same."""
NO_EVALUATION = "failed"
"""In place of that model, if the module cannot be exported in evaluation mode."""
TRAINING = f"{PREFIX}training"
"""On a training step: JSON with the options of `grad` that added a loss, adapters or a head to the model."""
UPDATED = ".updated"
"""Not metadata, but the end of an output's name: it is the next value of the input or initializer so named."""


def may_be_in_training(model: ModelProto) -> bool:
    """Whether it draws random numbers or changes its own state, in a way that no operator's mode switches off."""
    is_random = any(node.op_type in RANDOM and node.op_type != "Dropout" for node in model.graph.node)
    return is_random or any(info.name.endswith(UPDATED) for info in model.graph.output)


def packed(model: ModelProto) -> str:
    return base64.b64encode(zlib.compress(model.SerializeToString())).decode()


def unpacked(text: str) -> ModelProto:
    return ModelProto.FromString(zlib.decompress(base64.b64decode(text)))


def annotation(node: Node, key: str) -> str | None:
    entries = node.origin.metadata_props if node.origin else ()
    return next((entry.value for entry in entries if entry.key == key), None)


def is_annotated(node: Node) -> bool:
    return is_stop(node) or any(annotation(node, key) for key in (PADDING_IDX, SCALE_GRAD_BY_FREQ, GRADIENTS))


def is_stop(node: Node) -> bool:
    return node.is_a("Identity") and annotation(node, STOP_GRADIENT) == "1"


def annotate(node: Node, key: str, value: str | None) -> None:
    """Every node that is put in this one's place gets the same."""
    if annotation(node, key) == value:
        return
    old, new = node.source or node.origin or NodeProto(), NodeProto()
    new.CopyFrom(old)
    del new.metadata_props[:]
    new.metadata_props.extend(entry for entry in old.metadata_props if entry.key != key)
    if value is not None:
        new.metadata_props.add(key=key, value=value)
    node.origin, node.source = new, node.source and new


_DOC_STRING = re.compile(r"onnx-prism: replaces (.*), by (.*)", re.DOTALL)


@dataclass(frozen=True)
class Provenance:
    replaced: str
    rules: Sequence[str]

    @classmethod
    def read(cls, doc_string: str | bytes) -> "Provenance | None":
        match = _DOC_STRING.fullmatch(doc_string) if isinstance(doc_string, str) else None
        return cls(match[1], match[2].split(", ")) if match else None

    @property
    def doc_string(self) -> str:
        return f"onnx-prism: replaces {self}"

    def __str__(self) -> str:
        return f"{self.replaced}, by {', '.join(self.rules)}"


def replaced_operator(node: Node) -> str | None:
    """The operator whose rule ends in this node."""
    found = Provenance.read(node.doc_string or (node.source.doc_string if node.source else ""))
    return found.rules[0].partition(".")[0] if found else None
