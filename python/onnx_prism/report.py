"""What the commands found and changed, for people and for scripts."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from prism_passes.errors import printable
from prism_passes.targets.target import TargetFile
from prism_passes.training import differentiate
from prism_passes.transforms.legalize import Finding
from prism_passes.transforms.outcome import Outcome

_WIDTH = 120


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


def rows(outcome: Outcome) -> list[Row]:
    """Blocked rows come first. Call this before the nodes are replaced."""
    groups: dict[object, list[Finding]] = {}
    for finding in outcome.findings:
        if finding.is_respelled:  # the change of opset says it all
            continue
        key = str(finding.operator), finding.objection, finding.blocker, tuple(finding.route())
        groups.setdefault(key, []).append(finding)
    return sorted(map(_row, groups.values()), key=lambda row: (row.blocked_by is None, row.operator))


def _row(findings: list[Finding]) -> Row:
    first, plans = findings[0], [finding.plan for finding in findings if finding.plan]
    emitted = Counter(step.call.operator.kind for plan in plans for step in plan.final_steps() if step.inputs)
    return Row(
        operator=str(first.operator),
        nodes=len(findings),
        first_node=first.node.name or first.node.program.names.get(first.node.results[0], ""),
        why=f"it {first.objection}",
        route=first.route(),
        emits=dict(emitted.most_common()),
        cost=None if first.blocker else round(sum(plan.cost for plan in plans), 1),
        caveats=list(dict.fromkeys(caveat for plan in plans for caveat in plan.caveats)),
        blocked_by=first.blocker,
    )


def as_json(file: str, target: str | None, outcome: Outcome) -> dict[str, Any]:
    return {
        "model": file,
        "target": target,
        "supported": is_supported(outcome),
        "reachable": not outcome.blocked and not outcome.obstacles,
        **_whole_model_json(outcome),
        "obstacles": [obstacle.message for obstacle in outcome.obstacles],
        "unsupported": [asdict(row) for row in rows(outcome)],
    }


def is_supported(outcome: Outcome) -> bool:
    has_work = outcome.findings or outcome.obstacles or outcome.inlined_functions or outcome.fused
    return not (has_work or outcome.resolved_sequence_reads) and outcome.opset == outcome.first_opset


def as_table(file: str, goal: str, outcome: Outcome) -> str:
    lines, listed = [], rows(outcome)
    if listed:
        cells = [("Operator", "Nodes", "Cost", "Why, and the route")]
        for row in listed:
            cost = "-" if row.cost is None else f"{row.cost:.0f}"
            first, *rest = _explanation(row)
            cells += [(printable(row.operator), str(row.nodes), cost, first), *(("", "", "", line) for line in rest)]
        widths = [max(len(cell[column]) for cell in cells) for column in range(3)]
        for operator, nodes, cost, text in cells:
            head = f"{operator:{widths[0]}}  {nodes:>{widths[1]}}  {cost:>{widths[2]}}  "
            width = max(_WIDTH, len(head) + 40)
            lines += textwrap.wrap(printable(text), width, initial_indent=head, subsequent_indent=" " * (len(head) + 2))
        lines.append("")
    notes = [*_whole_model_changes(outcome), *(f"blocked: {obstacle.message}" for obstacle in outcome.obstacles)]
    if outcome.blocked or outcome.obstacles:
        verdict = f"cannot reach {goal}" + f": {_count(len(outcome.blocked), 'node')} blocked" * bool(outcome.blocked)
    else:
        verdict = f"fits {goal} as it is" if is_supported(outcome) else f"can reach {goal} with `onnx-prism decompose`"
    return "\n".join([*lines, *map(printable, [*notes, f"{file} {verdict}"])])


def _explanation(row: Row) -> list[str]:
    if row.blocked_by:
        return [row.why, f"BLOCKED at '{row.first_node}': {row.blocked_by}"]
    emits = ", ".join(f"{count} {kind}" for kind, count in row.emits.items())
    return [row.why, f"route: {', '.join(row.route)}", *[f"gives: {emits}"] * bool(emits), *row.caveats]


def _replaced_and_folded(outcome: Outcome) -> tuple[Counter[str], int]:
    replaced = Counter(str(f.operator) for f in outcome.findings if f.plan and not f.is_respelled)
    return replaced, sum(finding.plan is None for finding in outcome.findings)


def changes_as_json(outcome: Outcome) -> dict[str, Any]:
    replaced, folded = _replaced_and_folded(outcome)
    return {"decomposed": dict(replaced), "folded": folded, **_whole_model_json(outcome), "caveats": notes(outcome)}


def _whole_model_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "opset": {"from": outcome.first_opset, "to": outcome.opset},
        "inlined_functions": outcome.inlined_functions,
        "resolved_sequence_reads": outcome.resolved_sequence_reads,
        "fused": dict(outcome.fused),
    }


def summary(outcome: Outcome) -> list[str]:
    """What changed, and then a line for each caveat."""
    replaced, folded = _replaced_and_folded(outcome)
    changes = [f"decomposed {', '.join(f'{count} {kind}' for kind, count in replaced.items()) or 'nothing'}"]
    changes += [f"folded constants at {_count(folded, 'node')}"] * bool(folded) + _whole_model_changes(outcome)
    return ["; ".join(changes), *notes(outcome)]


def notes(outcome: Outcome) -> list[str]:
    return [f"the result {caveat} ({_count(count, 'node')})" for caveat, count in outcome.caveats().items()]


def gradient_summary(outcome: differentiate.Differentiated, file: str) -> list[str]:
    program = outcome.program
    inputs = {program.names[value]: program.spelling(value) for value in program.main.body.arguments}
    added = f"added {_count(len(outcome.parameters), 'gradient')} of '{outcome.of}', each as the output NAME_grad"
    new_inputs = [f"new input '{name}': {inputs[name]}" for name in outcome.new_inputs]
    return [f"{added}; wrote {file}", *new_inputs, *(f"note: {note}" for note in outcome.notes)]


def target_as_json(target: TargetFile) -> dict[str, Any]:
    return {
        "name": target.name,
        "description": target.description,
        "opsets": {"from": target.opsets[0], "to": target.opsets[-1]},
        "checked": target.checked,
        "operators": sorted(target.accepted),
    }


def targets_table(targets: Sequence[TargetFile]) -> str:
    cells = [("Target", "Opsets", "Operators", "Checked", "Description")]
    for each in targets:
        opsets = f"{each.opsets[0]}..{each.opsets[-1]}"
        cells.append((each.name, opsets, str(len(each.accepted)), each.checked, each.description))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _whole_model_changes(outcome: Outcome) -> list[str]:
    changes = [f"opset {outcome.first_opset} becomes {outcome.opset}"] * (outcome.opset != outcome.first_opset)
    changes += [f"{count} {kind} fused from parts that the target lacks" for kind, count in outcome.fused.items()]
    if reads := outcome.resolved_sequence_reads:
        changes.append(f"{_count(reads, 'read')} of a sequence replaced by tensors")
    return changes + [f"{_count(outcome.inlined_functions, 'local function')} inlined"] * bool(
        outcome.inlined_functions
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
