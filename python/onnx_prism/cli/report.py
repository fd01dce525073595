"""What the commands found and changed, for people and for scripts."""

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from onnx_prism.api.fit import Fit, Row, replaced_and_folded
from prism_passes.autodiff import differentiate
from prism_passes.autodiff.optimizers import LEARNING_RATE
from prism_passes.dialect.program import Program
from prism_passes.errors import counted, printable
from prism_passes.targets.target import TargetFile
from prism_passes.transforms.outcome import Outcome

_WIDTH = 120


def as_table(fit: Fit, goal: str, outcome: Outcome) -> str:
    table = [*_table(fit.unsupported), ""] if fit.unsupported else []
    notes = [*_whole_model_changes(outcome), *(f"blocked: {obstacle.message}" for obstacle in outcome.obstacles)]
    notes += [f"note: {_tally(fit.fallbacks)} will be left to the CPU"] * bool(fit.fallbacks)
    unrun = f"note: {goal} was only read from documents, and never run; `verify --on` asks the toolchain itself"
    notes += [unrun] * (fit.checked == "read")
    return "\n".join([*table, *map(printable, [*notes, f"{fit.model} {_verdict(goal, outcome)}"])])


def _table(listed: Sequence[Row]) -> Iterator[str]:
    cells = [("Operator", "Nodes", "Cost", "Why, and the route")]
    for row in listed:
        cost = "-" if row.cost is None else f"{row.cost:.0f}"
        cells.append((printable(row.operator), str(row.nodes), cost, row.why))
        cells += [("", "", "", line) for line in _explanation(row)]
    widths = [max(len(cell[column]) for cell in cells) for column in range(3)]
    for operator, nodes, cost, text in cells:
        head = f"{operator:{widths[0]}}  {nodes:>{widths[1]}}  {cost:>{widths[2]}}  "
        width = max(_WIDTH, len(head) + 40)
        yield from textwrap.wrap(printable(text), width, initial_indent=head, subsequent_indent=" " * (len(head) + 2))


def _explanation(row: Row) -> Iterator[str]:
    if row.blocked_by:
        yield f"BLOCKED at '{row.first_node}': {row.blocked_by}"
        return
    yield f"route: {', '.join(row.route)}"
    if row.emits:
        yield f"gives: {_tally(row.emits)}"
    yield from row.caveats


def _verdict(goal: str, outcome: Outcome) -> str:
    if outcome.blocked:
        return f"cannot reach {goal}: {counted(len(outcome.blocked), 'node')} blocked"
    if outcome.obstacles:
        return f"cannot reach {goal}"
    return f"fits {goal} as it is" if outcome.changes_nothing else f"can reach {goal} with `onnx-prism decompose`"


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())


def summary(outcome: Outcome, fixed_inputs: Collection[str], fixed_values: Collection[str]) -> str:
    replaced, folded = replaced_and_folded(outcome)
    changes = [f"decomposed {_tally(replaced) or 'nothing'}"]
    if fixed_inputs:
        changes.append(f"fixed the sizes of {', '.join(fixed_inputs)}")
    if fixed_values:
        changes.append(f"fixed the values of {', '.join(fixed_values)}")
    if outcome.blocked:
        changes.append(f"left {counted(len(outcome.blocked), 'node')} without a route")
    if folded:
        changes.append(f"folded constants at {counted(folded, 'node')}")
    return "; ".join([*changes, *_whole_model_changes(outcome)])


def gradient_summary(
    program: Program, outcome: differentiate.Differentiated, file: str, *, has_optimizer: bool
) -> list[str]:
    inputs = {program.names[value]: program.described_type(value) for value in program.main.body.arguments}
    pairs = zip(outcome.parameters, outcome.gradients, strict=True)
    spelled = " or ".join(sorted({f"NAME{output.removeprefix(name)}" for name, output in pairs}))
    added = f"added {counted(len(outcome.parameters), 'gradient')} of '{outcome.of}', each as the output {spelled}"
    new_inputs = [f"new input '{name}': {inputs[name]}" for name in outcome.new_inputs]
    if outcome.of + differentiate.GRAD in outcome.new_inputs:
        new_inputs.append(f"note: '{outcome.of}' is no scalar, so its gradient is an input; --loss would attach a loss")
    if has_optimizer:
        state = "the weights and the optimizer's state, which each step returns as NAME.updated"
        new_inputs.append(f"further inputs: '{LEARNING_RATE}', and {state}")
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


def _whole_model_changes(outcome: Outcome) -> Iterator[str]:
    if outcome.opset != outcome.first_opset:
        yield f"opset {outcome.first_opset} becomes {outcome.opset}"
    elif outcome.lowers_ir_version:
        yield "the IR version, too new for the target, becomes the oldest that has the opset"
    for kind, count in outcome.fused.items():
        yield f"{count} {kind} fused from parts that the target lacks"
    for what, count in outcome.restructured.items():
        yield f"{count} {what} rewritten"
    if outcome.resolved_sequence_reads:
        yield f"{counted(outcome.resolved_sequence_reads, 'read')} of a sequence replaced by tensors"
    if outcome.inlined_functions:
        yield f"{counted(outcome.inlined_functions, 'local function')} inlined"
