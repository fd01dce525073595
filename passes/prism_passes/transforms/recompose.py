"""The recomposition pass: put back the composite operators that a rule or an exporter took apart."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from prism_passes.analysis.propagation import analyze
from prism_passes.dialect.program import Node, Program
from prism_passes.errors import Diagnostic, ModelError, UsageError, suggestion
from prism_passes.rewrite.fusion import Fusion
from prism_passes.transforms.decompose import Decompose
from prism_passes.transforms.fuse import first_opset, fuse_all, occurrences, onnx_fusions, reader_of
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class Recompose(Pass[None], name="recompose-onnx"):
    """Rebuild losses, normalisations, Gelu and softmax gradients."""

    ops: Sequence[str] | None = None
    explain: bool = False
    """Give each near miss a remark."""

    def __post_init__(self) -> None:
        known = {fusion.kind for fusion in onnx_fusions()}
        if unknown := sorted(set(self.ops or ()) - known):
            hint = suggestion(unknown[0], known) or f"; there is one for {', '.join(sorted(known))}"
            raise UsageError(f"there is no fusion for '{unknown[0]}'{hint}")

    def apply(self, program: Program) -> None:
        fusions = [fusion for fusion in onnx_fusions() if self.ops is None or fusion.kind in self.ops]
        fuse_all(program, [fusion for fusion in fusions if fusion.is_literal])  # another opset has other traces
        formulas, needs = [fusion for fusion in fusions if not fusion.is_literal], dict[int, set[str]]()
        for each in occurrences(analyze(program), formulas) if formulas else ():
            needs.setdefault(first_opset(each), set()).add(each.fused.kind)
        for opset, kinds in sorted(needs.items()):
            if opset > program.opsets.get("", 1):
                _raise_opset(program, opset, kinds)
        if needs:
            fuse_all(program, formulas)
        if self.explain:
            program.warnings += reversed(list(_near_misses(program, fusions)))


def _raise_opset(program: Program, opset: int, kinds: Collection[str]) -> None:
    try:
        Decompose(opset=opset, ops=()).run(program)
    except ModelError as error:
        first = error.diagnostics[0]
        why = f"{' and '.join(sorted(kinds))} is not rebuilt, since the model cannot move to opset {opset}"
        program.warnings.append(Diagnostic(first.place, f"{why}: {first.message}", "warning"))


def _near_misses(program: Program, fusions: Sequence[Fusion]) -> Iterator[Diagnostic]:
    """From the last node to the first. A part of a formula that has a remark gets none of its own."""
    reader, explained = reader_of(analyze(program)), set[Node]()
    for node in reversed(list(program.walk())):
        misses = [] if node in explained else [(each, miss) for each in fusions for miss in each.misses(node, reader)]
        if misses:
            fusion, nearest = min(misses, key=lambda each: (len(each[1].reasons), -len(set(each[1].nodes))))
            explained.update(nearest.nodes)
            yield node.diagnostic(f"not fused into {fusion.kind}: {nearest}", "remark")
