"""Common subexpressions, dead code, and operators that do nothing. MLIR's own passes skip unregistered operations."""

from collections import ChainMap
from collections.abc import Hashable

from prism_passes.dialect import operators, types
from prism_passes.dialect.annotations import is_annotated
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.graph import Graph
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program


def canonicalize(program: Program) -> None:
    for node in program.walk():
        if _does_nothing(node):
            program.replace(node.results[0], node.operands[0])
    eliminate_common_subexpressions(program)
    remove_dead_code(program)


def _does_nothing(node: Node) -> bool:
    if node.is_a("Cast"):
        source = node.program.tensor_type(node.operands[0])
        return source is not None and types.code_of(source.dtype) == node.attribute("to")
    return node.is_a("Identity") and not is_annotated(node)


def eliminate_common_subexpressions(program: Program) -> None:
    for function in program.functions:
        _merge_equal_nodes(function.body, ChainMap())


def _merge_equal_nodes(graph: Graph, seen: ChainMap[Hashable, Node]) -> None:
    for node in graph.nodes(structural=True):
        for region in node.regions.values():
            _merge_equal_nodes(region, seen.new_child())
        results = node.results
        is_deterministic = node.is_structural or (node.operator.is_standard and not node.is_a(*operators.RANDOM))
        if node.regions or not results or not is_deterministic or node.is_initializer or is_annotated(node):
            continue
        present = tuple(result is not None for result in node.outputs)
        key = node.dialect_name, tuple(node.operands), tuple(node.mlir_attributes.items()), present, len(results)
        first = seen.setdefault(key, node)
        if first is not node:
            node.replace_with(first.results)


def remove_dead_code(program: Program) -> None:
    for function in program.functions:
        for node in reversed(list(function.body.walk(structural=True))):
            if _is_dead(node):
                node.erase()


def erase_with_dead_producers(node: Node) -> list[Value]:
    """Returns the values that are gone, which are good only for comparing."""
    pending, gone = [node], []
    while pending:
        node = pending.pop()
        if _is_dead(node):
            pending += filter(None, map(node.program.producer, node.operands))
            gone += node.results
            node.erase()
    return gone


def _is_dead(node: Node) -> bool:
    return not node.erased and bool(node.results) and not node.is_used
