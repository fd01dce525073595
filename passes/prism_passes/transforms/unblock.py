"""Fusing in order to reach a target that lacks a part of a formula, but has the whole."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from prism_passes.dialect.node import Node
from prism_passes.errors import Refusal
from prism_passes.matching.formula import Occurrence
from prism_passes.rewrite.planner import Planner
from prism_passes.transforms.fuse import first_opset, fuse, fused_call, occurrences
from prism_passes.transforms.legalize import Finding, Legalizer
from prism_passes.transforms.propagation import Knowledge


def fuse_to_unblock(
    findings: Sequence[Finding], opsets: range, knowledge: Knowledge, legalizer_at: Callable[[int], Legalizer]
) -> tuple[int, Counter[str]]:
    """Returns the opset to move to, and what was fused. `findings` are for the first of `opsets`."""
    stuck = _without_exact_route(findings)
    found = occurrences(knowledge.program) if stuck else []
    wanted = [each for each in found if not stuck.isdisjoint(each.found.nodes)]
    opset, chosen = opsets[0], list[Occurrence]()
    for candidate in sorted({max(first_opset(each), opsets[0]) for each in wanted}.intersection(opsets)):
        legalizer = legalizer_at(candidate)
        fitting = [each for each in wanted if _has_exact_route(each, legalizer.planner)]
        # A newer opset must not block what had a route.
        if len(fitting) > len(chosen) and _without_exact_route(legalizer.survey()) <= stuck:
            opset, chosen = candidate, fitting
    fuse(chosen, opset, knowledge)
    return opset, Counter(each.fused.kind for each in chosen)


def _without_exact_route(findings: Collection[Finding]) -> set[Node]:
    return {each.node for each in findings if each.blocker or (each.plan and each.plan.caveats)}


def _has_exact_route(occurrence: Occurrence, planner: Planner) -> bool:
    if first_opset(occurrence) > planner.opset:
        return False
    call = fused_call(occurrence, planner.opset)
    try:
        return planner.objection(call) is None or not planner.plan(call).caveats
    except Refusal:
        return False
