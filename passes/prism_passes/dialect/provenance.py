"""The last node of each rewrite says in its doc string what it replaces, and by which rules, for `verify` to read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from prism_passes.dialect.node import Node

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
