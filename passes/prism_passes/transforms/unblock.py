"""Fusing in order to reach a target that lacks a part of a formula, but has the whole."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import Refusal
from prism_passes.matching.formula import Occurrence
from prism_passes.rewrite.planner import Planner
from prism_passes.transforms.fuse import first_opset, fuse, fused_call, occurrences
from prism_passes.transforms.legalize import Finding
from prism_passes.transforms.propagation import Knowledge


def fuse_to_unblock(
    program: Program,
    findings: Sequence[Finding],
    opsets: range,
    knowledge: Knowledge,
    planner_for: Callable[[int], Planner],
    survey_at: Callable[[int], Sequence[Finding]],
) -> tuple[int, Counter[str]]:
    """Returns the opset to move to, and what was fused. `findings` are for the first of `opsets`."""
    stuck = _without_exact_route(findings)
    wanted = [each for each in occurrences(program) if not stuck.isdisjoint(each.found.nodes)] if stuck else []
    opset, chosen = opsets[0], list[Occurrence]()
    for candidate in sorted({max(first_opset(each), opsets[0]) for each in wanted}.intersection(opsets)):
        planner = planner_for(candidate)
        fitting = [each for each in wanted if _has_exact_route(each, planner, candidate)]
        # A newer opset must not block what had a route.
        if len(fitting) > len(chosen) and _without_exact_route(survey_at(candidate)) <= stuck:
            opset, chosen = candidate, fitting
    fuse(chosen, opset, knowledge)
    return opset, Counter(each.fused.kind for each in chosen)


def _without_exact_route(findings: Collection[Finding]) -> set[Node]:
    return {each.node for each in findings if each.blocker or (each.plan and _approximates(each.plan.caveats))}


def _approximates(caveats: Collection[str]) -> bool:
    return any(caveat.startswith("approximates") for caveat in caveats)


def _has_exact_route(occurrence: Occurrence, planner: Planner, opset: int) -> bool:
    if first_opset(occurrence) > opset:
        return False
    call = fused_call(occurrence, opset)
    try:
        return planner.objection(call) is None or not _approximates(planner.plan(call).caveats)
    except Refusal:
        return False
