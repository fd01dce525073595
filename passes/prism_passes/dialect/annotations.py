"""What training needs and ONNX's operators cannot say. It is kept in metadata, which runtimes ignore."""

from onnx import NodeProto

from prism_passes.dialect.node import Node

PREFIX = "onnx_prism."
PADDING_IDX = f"{PREFIX}padding_idx"
"""On a Gather: the row that gets no gradient."""
SCALE_GRAD_BY_FREQ = f"{PREFIX}scale_grad_by_freq"
"""On a Gather: "1" if a row's gradient is divided by how often it is looked up."""
STOP_GRADIENT = f"{PREFIX}stop_gradient"
"""On an Identity: "1" if no gradient passes."""
FROZEN = f"{PREFIX}frozen"
"""On the model: a JSON list of the initializers that are not trained."""
UPDATED = ".updated"
"""Not metadata, but the end of an output's name: it is the next value of the input or initializer so named."""


def annotation(node: Node, key: str) -> str | None:
    entries = node.origin.metadata_props if node.origin else ()
    return next((entry.value for entry in entries if entry.key == key), None)


def is_annotated(node: Node) -> bool:
    return node.origin is not None and any(entry.key.startswith(PREFIX) for entry in node.origin.metadata_props)


def annotate(node: Node, key: str, value: str) -> None:
    """It reaches the file if the node is rewritten, as every new node gets its origin's metadata."""
    kept = [entry for entry in (node.origin.metadata_props if node.origin else ()) if entry.key != key]
    node.origin = NodeProto(metadata_props=kept)
    node.origin.metadata_props.add(key=key, value=value)
