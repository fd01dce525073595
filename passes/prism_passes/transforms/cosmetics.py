"""Passes that change how a program is written, and not what it computes."""

import itertools

from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Program


def name_nodes(program: Program) -> None:
    nodes = [node for node in program.walk() if not node.is_a("Constant")]
    taken, seen, numbers = {node.name for node in nodes}, {""}, itertools.count()
    for node in nodes:
        if node.name in seen:
            fresh = (f"{node.name or node.dialect_name}_{number}" for number in numbers)
            node.name = next(name for name in fresh if name not in taken)
        seen.add(node.name)


def use_standard_returns(program: Program) -> None:
    for function in program.functions:
        if old := function.body.terminator:
            Builder(old).terminate("func.return", old.operands)
            old.erase()
