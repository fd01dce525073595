"""Passes that change how a program is written, and not what it computes. MLIR's own skip unregistered operations."""

import itertools
from collections import ChainMap
from collections.abc import Hashable
from dataclasses import dataclass

from prism_passes.dialect import operators, types
from prism_passes.dialect.annotations import is_annotated
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Graph, Node, Program
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class Canonicalize(Pass[None], name="canonicalize"):
    """Remove common subexpressions, dead code, Identity and needless Casts."""

    test_convergence: bool = False
    """MLIR's option. One round is always enough here."""

    def apply(self, program: Program) -> None:
        for node in program.walk():
            if _does_nothing(node):
                program.replace(node.results[0], node.operands[0])
        EliminateCommonSubexpressions().apply(program)


def _does_nothing(node: Node) -> bool:
    if node.is_a("Cast"):
        source = node.program.tensor_type(node.operands[0])
        return source is not None and types.code_of(source.dtype) == node.attribute("to")
    return node.is_a("Identity") and not is_annotated(node)


@dataclass(frozen=True)
class EliminateCommonSubexpressions(Pass[None], name="cse"):
    """Remove common subexpressions and dead code."""

    def apply(self, program: Program) -> None:
        for function in program.functions:
            _merge_equal_nodes(function.body, ChainMap())
            for node in reversed(list(function.body.walk(structural=True))):
                if node.is_dead:
                    node.erase()


def _merge_equal_nodes(graph: Graph, seen: ChainMap[Hashable, Node]) -> None:
    for node in graph.nodes(structural=True):
        for region in node.regions.values():
            _merge_equal_nodes(region, seen.new_child())
        results = node.results
        is_known = node.is_structural or node.operator.is_standard or node.operator.domain == operators.KERNELS
        is_deterministic = is_known and (node.is_structural or not node.is_a(*operators.RANDOM))
        if node.regions or not results or not is_deterministic or node.is_initializer or is_annotated(node):
            continue
        present = tuple(result is not None for result in node.outputs)
        key = node.dialect_name, tuple(node.operands), tuple(node.mlir_attributes.items()), present, len(results)
        first = seen.setdefault(key, node)
        if first is not node:
            node.replace_with(first.results)


@dataclass(frozen=True)
class NameNodes(Pass[None], name="set-onnx-node-name"):
    """Give each node a name of its own."""

    def apply(self, program: Program) -> None:
        nodes = [node for node in program.walk() if not node.is_a("Constant")]
        taken, seen, numbers = {node.name for node in nodes}, {""}, itertools.count()
        for node in nodes:
            if node.name in seen:
                fresh = (f"{node.name or node.dialect_name}_{number}" for number in numbers)
                node.name = next(name for name in fresh if name not in taken)
            seen.add(node.name)


@dataclass(frozen=True)
class UseStandardReturns(Pass[None], name="standard-func-return"):
    """End functions in return, and not onnx.Return."""

    def apply(self, program: Program) -> None:
        for function in program.functions:
            if old := function.body.terminator:
                Builder(old).terminate("func.return", old.operands)
                old.erase()
