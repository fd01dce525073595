"""What each node has to do, as formulas of the inputs' sizes. A module keeps this for `profile`."""

import json
from collections.abc import Sequence
from typing import Any

from prism_passes.analysis import Dim, Shaped, dims
from prism_passes.analysis.polynomials import Atom
from prism_passes.dialect.operators import KERNELS
from prism_passes.dialect.program import Node

_LOOK_UPS = "Gather", "GatherElements", "GatherND", "Slice"


class Ledger:
    """A formula is a number, or a list of terms: each a coefficient, and then the numbers of its factors."""

    def __init__(self) -> None:
        self._nodes: list[dict[str, Any]] = []
        self._numbers: dict[Atom, int] = {}
        self._factors: list[list[Any]] = []
        """Each is a function's name and its arguments. One without any is known only at run time."""

    def add_input(self, size: Dim, name: str, axis: int) -> None:
        self._factors[self._number(size.atoms[0])] = ["size", name, axis]

    def open(self, node: Node) -> int:
        """The node's number."""
        names = [node.name, *(node.program.names.get(value) for value in node.results)]
        kind = node.operator.kind if node.operator.domain == KERNELS else str(node.operator)
        operator = "+".join([kind, *((node.attribute("epilogue") or []) if "epilogue" in node.attributes else [])])
        self._nodes.append({"name": next(filter(None, names), ""), "operator": operator})
        return len(self._nodes) - 1

    def close(self, number: int, work: Dim, inputs: Sequence[Shaped], results: Sequence[Shaped]) -> None:
        entry = self._nodes[number]
        read, written = (
            sum(x.count * x.dtype.itemsize for x in side)
            for side in (results if entry["operator"] in _LOOK_UPS else inputs, results)
        )
        entry |= {"work": self._formula(work), "read": self._formula(read), "written": self._formula(written)}

    def _formula(self, dim: Dim) -> Any:
        if dims.is_static(dim):
            return int(dim)
        return [[coefficient, *map(self._number, factors)] for factors, coefficient in dim.terms]

    def _number(self, atom: Atom) -> int:
        if atom not in self._numbers:
            self._factors.append([atom.name, *map(self._formula, atom.arguments)])
            self._numbers[atom] = len(self._factors) - 1
        return self._numbers[atom]

    def to_json(self) -> str:
        return json.dumps({"nodes": self._nodes, "factors": self._factors}, separators=(",", ":"))
