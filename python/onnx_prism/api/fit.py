"""What `check` and `decompose` report."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from prism_passes.targets.target import TargetFile
from prism_passes.transforms.legalize import Finding
from prism_passes.transforms.outcome import Outcome


@dataclass(frozen=True)
class Row:
    """The nodes of one operator that cannot stay for one reason, and take one route."""

    operator: str
    nodes: int
    first_node: str
    why: str
    route: list[str]
    emits: dict[str, int]
    cost: float | None
    caveats: list[str]
    blocked_by: str | None


def _rows(outcome: Outcome) -> list[Row]:
    """Blocked rows come first."""
    groups: dict[object, list[Finding]] = {}
    for finding in outcome.findings:
        if finding.is_respelled and not finding.stays:  # the change of opset says it all
            continue
        key = str(finding.operator), finding.objection, str(finding.blocker), tuple(finding.route())
        groups.setdefault(key, []).append(finding)
    return sorted(map(_row, groups.values()), key=lambda row: (row.blocked_by is None, row.operator))


def _row(findings: list[Finding]) -> Row:
    first, plans = findings[0], [finding.plan for finding in findings if finding.plan]
    emitted = Counter(step.call.operator.kind for plan in plans for step in plan.final_steps() if step.inputs)
    return Row(
        operator=str(first.operator),
        nodes=len(findings),
        first_node=first.label,
        why=f"it {first.objection}",
        route=first.route(),
        emits=dict(emitted.most_common()),
        cost=None if first.blocker else round(sum(plan.cost for plan in plans), 1),
        caveats=list(dict.fromkeys(caveat for plan in plans for caveat in plan.caveats)),
        blocked_by=str(first.blocker) if first.blocker else None,
    )


@dataclass(frozen=True)
class Fit:
    """The fields of `onnx-prism check --json`."""

    model: str
    target: str | None
    supported: bool
    """It fits as it is."""
    reachable: bool
    """It can be made to fit."""
    opset: dict[str, int]
    inlined_functions: int
    resolved_sequence_reads: int
    fused: dict[str, int]
    restructured: dict[str, int]
    fallbacks: dict[str, int]
    """What is left to the CPU."""
    checked: str | None
    """Whether the target's file was "run" against its toolchain, or only "read"."""
    obstacles: list[str]
    unsupported: list[Row]

    @classmethod
    def of(cls, file: str, target: TargetFile | None, outcome: Outcome) -> "Fit":
        obstacles, whole = [obstacle.message for obstacle in outcome.obstacles], _whole_model_json(outcome)
        return cls(
            file,
            target.name if target else None,
            outcome.changes_nothing,
            outcome.is_reachable,
            **whole,
            checked=target.checked if target else None,
            obstacles=obstacles,
            unsupported=_rows(outcome),
        )


def replaced_and_folded(outcome: Outcome) -> tuple[Counter[str], int]:
    replaced = Counter(str(f.operator) for f in outcome.findings if f.plan and not f.is_respelled)
    return replaced, sum(not (each.plan or each.blocker) for each in outcome.findings)


def changes_as_json(outcome: Outcome) -> dict[str, Any]:
    replaced, folded = replaced_and_folded(outcome)
    remaining = [each.message for each in outcome.blockers()]
    changes = {"decomposed": dict(replaced), "folded": folded, **_whole_model_json(outcome)}
    return changes | {"caveats": outcome.notes(), "remaining": remaining}


def _whole_model_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "opset": {"from": outcome.first_opset, "to": outcome.opset},
        "inlined_functions": outcome.inlined_functions,
        "resolved_sequence_reads": outcome.resolved_sequence_reads,
        "fused": dict(outcome.fused),
        "restructured": outcome.restructured,
        "fallbacks": dict(outcome.fallbacks),
    }
