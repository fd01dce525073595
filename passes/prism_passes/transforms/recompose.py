"""The recomposition pass: put back the composite operators that a rule or an exporter took apart."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import without_trailing_none
from prism_passes.dialect.program import Program
from prism_passes.errors import Diagnostic, ModelError, UsageError, suggestion
from prism_passes.matching.formula import FORMULAS
from prism_passes.matching.fusion import FUSIONS, Fusion, Match
from prism_passes.matching.spelling import Reader
from prism_passes.transforms.canonicalize import erase_with_dead_producers
from prism_passes.transforms.decompose import decompose
from prism_passes.transforms.fuse import first_opset, fuse, fused_name, occurrences
from prism_passes.transforms.propagation import Knowledge, refine_types
from prism_passes.transforms.request import Request
from prism_passes.transforms.shape_inference import infer_shapes


def recompose(program: Program, kinds: Iterable[str] | None = None, *, explain: bool = False) -> None:
    """Rebuild the operators named in `kinds`, or all. With `explain`, each near miss gets a remark."""
    chosen = _checked_kinds(kinds)
    fusions = [fusion for fusion in FUSIONS if fusion.kind in chosen]
    infer_shapes(program)
    if any(formula.kind in chosen for formula in FORMULAS):
        _fuse_formulas(program, chosen)
    while _sweep(program, fusions):
        pass
    if explain:
        program.warnings += reversed(list(_near_misses(program, chosen)))


def _checked_kinds(kinds: Iterable[str] | None) -> set[str]:
    known = {formula.kind for formula in FORMULAS} | {fusion.kind for fusion in FUSIONS}
    chosen = known if kinds is None else set(kinds)
    if unknown := sorted(chosen - known):
        hint = suggestion(unknown[0], known) or f"; there is one for {', '.join(sorted(known))}"
        raise UsageError(f"there is no fusion for '{unknown[0]}'{hint}")
    return chosen


def _fuse_formulas(program: Program, kinds: Collection[str]) -> None:
    if not all(node.operator.is_standard for node in program.walk()):
        refine_types(program)
    found = occurrences(program, kinds)
    for opset in sorted(set(map(first_opset, found))):
        if opset > program.opsets.get("", 1):
            _raise_opset(program, opset, {each.fused.kind for each in found if first_opset(each) == opset})
            found = occurrences(program, kinds)
    opset = program.opsets.get("", 1)
    fuse([each for each in found if first_opset(each) <= opset], opset, Knowledge(program))


def _raise_opset(program: Program, opset: int, kinds: Collection[str]) -> None:
    try:
        decompose(program, Request(opset=opset, ops=frozenset()))
    except ModelError as error:
        first = error.diagnostics[0]
        why = f"{' and '.join(sorted(kinds))} is not rebuilt, since the model cannot move to opset {opset}"
        program.warnings.append(Diagnostic(first.place, f"{why}: {first.message}", "warning"))


def _near_misses(program: Program, kinds: Collection[str]) -> Iterator[Diagnostic]:
    """From the last node to the first. A part of a formula that has a remark gets none of its own."""
    reader, explained = Reader(program), set[Node]()
    for node in reversed(list(program.walk())):
        if node in explained:
            continue
        misses = [miss for each in FORMULAS if each.kind in kinds for miss in each.misses(node, reader)]
        misses += [miss for each in FUSIONS if each.kind in kinds for miss in each.misses(node)]
        if nearest := min(misses, key=lambda miss: (len(miss.reasons), -len(set(miss.nodes))), default=None):
            explained.update(nearest.nodes)
            yield node.diagnostic(f"not fused into {nearest.kind}: {', and '.join(nearest.reasons)}", "remark")


def _sweep(program: Program, fusions: Sequence[Fusion]) -> bool:
    changed = False
    # Backwards, so that a mean is fused before the sum inside it is taken for a loss of its own.
    for node in reversed(list(program.walk())):
        for fusion in fusions:
            if not node.erased and (match := fusion.match(node)):
                _fuse(node, match)
                changed = True
    return changed


def _fuse(root: Node, match: Match) -> None:
    program = root.program

    def can_take_over(value: Value | None) -> bool:
        users = [] if value is None else [user for user in program.users(value) if user not in inside]
        return bool(users) and all(root.precedes(user) for user in users)

    # A further output is taken over only if all its users come later; otherwise they keep the old operators.
    inside = _dead_without(root, match)
    others = [value if can_take_over(value) else None for value in match.outputs[1:]]
    outputs = without_trailing_none([match.outputs[0], *others])
    result_types = [types.NONE if value is None else program.spelling(value) for value in outputs]
    fused = Builder(root).add(
        match.call.operator, match.inputs, result_types, match.call.attributes.values(), name=fused_name(root)
    )

    program.replace(outputs[0], fused.results[0])
    erase_with_dead_producers(root)
    for old, new in zip(outputs[1:], fused.results[1:], strict=False):
        if old is not None and (producer := program.producer(old)):
            program.replace(old, new)
            erase_with_dead_producers(producer)


def _dead_without(root: Node, match: Match) -> set[Node]:
    """The nodes between the match's inputs and its root that nothing else needs."""
    program, inputs, dead, pending = root.program, set(match.inputs), {root}, [root]
    while pending:
        for operand in pending.pop().operands:
            producer = None if operand in inputs else program.producer(operand)
            users = [user for result in producer.results for user in program.users(result)] if producer else []
            if producer and producer not in dead and dead.issuperset(users):
                dead.add(producer)
                pending.append(producer)
    return dead
