"""Which values of a graph change with some parameters, and which nodes lie between those and its results."""

from collections.abc import Collection

from prism_passes.dialect.annotations import is_stop, replaced_operator
from prism_passes.dialect.program import Graph, Node, Program, Value

# Their integers stand for real numbers, so the gradient does not simply end there.
ENCODING = ("BitCast", "DynamicQuantizeLinear", "QuantizeLinear")
READING_ONLY_THE_SHAPE = ("EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size")


def is_discrete(program: Program, value: Value) -> bool:
    tensor = program.tensor_type(value)
    return tensor is not None and "float" not in tensor.dtype.name and tensor.dtype.kind != "c"


def _is_encoding(node: Node) -> bool:
    return node.is_a(*ENCODING) or replaced_operator(node) == "QuantizeLinear"


def varied_values(graph: Graph, parameters: Collection[Value]) -> set[Value]:
    """The values that change smoothly with the parameters."""
    program, varied = graph.program, set(parameters)
    for node in graph.nodes():
        read = node.operands[:1] if node.is_a("Resize", "Upsample") else node.values_read()  # the rest are settings
        sources = [value for value in read if value in varied]
        if sources and not is_stop(node) and not node.is_a(*READING_ONLY_THE_SHAPE):
            is_encoded = _is_encoding(node) or any(is_discrete(program, value) for value in sources)
            outputs = node.outputs[:1] if node.is_a("DynamicQuantizeLinear") else node.outputs  # its range is fixed
            varied.update(x for x in outputs if x is not None and (is_encoded or not is_discrete(program, x)))
    return varied


def active_nodes(graph: Graph, varied: Collection[Value], results: Collection[Value]) -> list[Node]:
    needed, active = set(results), []
    for node in reversed(graph.nodes()):
        if any(value in needed and value in varied for value in node.results):
            sources = [value for value in node.values_read() if value in varied]
            needed.update(sources)
            if sources:
                active.append(node)
    return active[::-1]
