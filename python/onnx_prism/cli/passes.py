"""Making passes from the words of a command line. Their options are their fields."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import prism_passes.autodiff.differentiate  # these register their passes
import prism_passes.backend.pipeline  # noqa: F401
from onnx_prism.cli import parsing
from prism_passes.dialect.program import Program
from prism_passes.errors import UsageError, suggestion
from prism_passes.transforms.canonicalize import Canonicalize
from prism_passes.transforms.decompose import Decompose
from prism_passes.transforms.passes import PASSES, Pass, Pipeline
from prism_passes.transforms.recompose import Recompose
from prism_passes.transforms.shapes import FoldConstants, InferShapes
from prism_passes.transforms.standardize import Standardize

ALIASES = {"decompose": "decompose-onnx", "simplify-shape-related-ops-onnx": "constprop-onnx"}
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_READERS: dict[str, Callable[[str], Any]] = {
    r"bool": parsing.truth,
    r"int": parsing.count,
    r"Mapping\[str, Sequence": parsing.shapes,
    r"Mapping\[str, Mapping": parsing.group,
    r"Mapping\[str, int": parsing.rows,
    r"Mapping\[str, Any": parsing.setting,
    r"(Iterable|Sequence)\[str": parsing.names,
    r"str": str,
}
"""By the start of a field's type. A field of any other type is no option."""


@dataclass(frozen=True)
class PropagateConstants(Pipeline[None], name="constprop-onnx"):
    """Standardize, and fold constants."""

    def passes(self, program: Program) -> Sequence[Pass[Any]]:
        return Standardize(), FoldConstants()


@dataclass(frozen=True)
class HybridTransform(Pipeline[None], name="onnx-hybrid-transform"):
    """Infer, decompose, recompose, fold and canonicalize."""

    shape_inference: bool = True
    decomposition: bool = True
    recomposition: bool = True
    constant_propagation: bool = True
    canonicalization: bool = True
    further_ops: Sequence[str] = ()

    def passes(self, program: Program) -> Iterator[Pass[Any]]:
        stages: Sequence[Pass[Any]] = (
            InferShapes(),
            Decompose(further_ops=self.further_ops),
            Recompose(),
            PropagateConstants(),
            Canonicalize(),
        )
        return (stage for stage, switch in zip(stages, fields(self), strict=False) if getattr(self, switch.name))


def options_of(kind: Any) -> dict[str, tuple[str, Callable[[str], Any]]]:
    """For each option its field and its reader. That of a dict gives one item, and may be repeated."""
    options = {}
    for each in fields(kind):
        spelled = re.sub(r"<class '|[\w.]+\.", "", str(each.type))
        if read := next((reader for start, reader in _READERS.items() if re.match(start, spelled)), None):
            name = each.name.removesuffix("s") if spelled.startswith("Mapping") else each.name
            options[name.replace("_", "-")] = each.name, read
    return options


def make_pass(name: str, text: str, further_ops: Sequence[str]) -> Pass[Any]:
    known = options_of(PASSES[name])
    keywords: dict[str, Any] = {"further_ops": further_ops} if "further-ops" in known else {}
    for option in _WORD.findall(text[1:-1] if text.startswith("{") and text.endswith("}") else text):
        key, _, value = option.partition("=")
        value = value[1:-1] if value[:1] + value[-1:] in ('""', "''", "{}") else value
        if key not in known:
            takes = f"; it takes {' '.join(f'{each}=...' for each in known) or 'none'}"
            raise UsageError(f"--{name} has no option {option!r}{suggestion(key, known) or takes}")
        keyword, read = known[key]
        if not value and read is not parsing.truth:
            raise UsageError(f"--{name}'s {key} needs a value, as in {key}=...")
        try:
            is_item = read in (parsing.group, parsing.shapes, parsing.rows, parsing.setting)
            keywords[keyword] = keywords.get(keyword, {}) | dict(read(value)) if is_item else read(value)
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"--{name}'s {key}: {error}") from None
    return PASSES[name](**keywords)
