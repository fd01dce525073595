"""What training needs and ONNX's operators cannot say. It is kept in metadata, which runtimes ignore."""

from onnx import NodeProto

from prism_passes.dialect.program import Node, Program
from prism_passes.rewrite.rule import ATEN

PREFIX = "onnx_prism."
PADDING_IDX = f"{PREFIX}padding_idx"
"""On a Gather: the row that gets no gradient."""
SCALE_GRAD_BY_FREQ = f"{PREFIX}scale_grad_by_freq"
"""On a Gather: "1" if a row's gradient is divided by how often it is looked up."""
STOP_GRADIENT = f"{PREFIX}stop_gradient"
"""On an Identity: "1" if no gradient passes."""
FROZEN = f"{PREFIX}frozen"
"""On the model: a JSON list of the initializers that are not trained."""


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


def note_aten_options(program: Program) -> None:
    """onnxruntime's ATen embedding has them as inputs, which the Gather that replaces it lacks."""
    for node in program.walk() if ATEN in program.opsets else ():
        if node.operator.domain != ATEN or node.attribute("operator") not in ("embedding", "aten::embedding"):
            continue
        for key, value in zip((PADDING_IDX, SCALE_GRAD_BY_FREQ), node.inputs[2:], strict=False):
            array = None if value is None else program.constant(value)
            if value is not None and (array is None or array.size != 1):
                annotate(node, key, "given at run time")
            elif array is not None and array.item() >= (key == SCALE_GRAD_BY_FREQ):  # ATen's -1 is no padding row
                annotate(node, key, str(int(array.item())))
