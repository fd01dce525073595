"""A model's local functions, and which of them a node calls."""

from collections.abc import Iterable

from prism_passes.dialect.graph import Function
from prism_passes.dialect.node import Node

OVERLOAD = "prism.overload"


class Library:
    def __init__(self, functions: Iterable[Function]) -> None:
        self._by_name = {(d.domain, d.name, d.overload): f for f in functions if (d := f.defines) is not None}
        self.functions = list(self._by_name.values())
        self.names = {name for _, name, _ in self._by_name}

    def callee(self, node: Node) -> Function | None:
        if not self._by_name or node.operator.is_standard:
            return None
        return self._by_name.get((node.operator.domain, node.operator.kind, node.text(OVERLOAD)))
