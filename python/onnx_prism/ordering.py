"""Sorting the nodes of a graph so that each comes after those that it reads from."""

from collections.abc import Iterator, Sequence

from onnx import NodeProto

from onnx_prism.model import subgraphs
from prism_passes.errors import Refusal

_MOST_NAMES_SHOWN = 6


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """A node moves only to get in front of its first reader. Refuses a cycle."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    placed: dict[int, NodeProto] = {}
    for root in range(len(nodes)):
        waiting = {root: read_by(nodes[root])}  # a stack, in which each node waits for the next
        stack = [root]
        while stack:
            needed = (producers[name] for name in waiting[stack[-1]] if name in producers)
            if (first := next((index for index in needed if index not in placed), None)) is None:
                del waiting[stack[-1]]
                placed.setdefault(stack[-1], nodes[stack.pop()])
            elif first in waiting:
                raise _cycle([nodes[index] for index in stack[stack.index(first) :]])
            else:
                waiting[first] = read_by(nodes[first])
                stack.append(first)
    return list(placed.values())


def read_by(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from outside."""
    yield from node.input
    for graph in subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own |= {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own |= {sparse.values.name for sparse in graph.sparse_initializer}
        read = [*(name for inner in graph.node for name in read_by(inner)), *(info.name for info in graph.output)]
        yield from (name for name in read if name not in own)


def _cycle(nodes: Sequence[NodeProto]) -> Refusal:
    names = [f"'{node.name or next(filter(None, node.output))}' ({node.op_type})" for node in nodes]
    if len(names) > _MOST_NAMES_SHOWN:
        names[_MOST_NAMES_SHOWN:] = ["..."]
    return Refusal(f"its nodes form a cycle: {' needs '.join([*names, names[0]])}; break it, or write it as a Loop")
