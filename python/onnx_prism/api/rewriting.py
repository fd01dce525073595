"""`decompose` and `check`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from onnx import ModelProto

from onnx_prism.api.results import Shapes, Verification, open_for, standalone
from onnx_prism.io import saving
from onnx_prism.io.model import Model
from onnx_prism.io.model_files import ModelLike, Source
from onnx_prism.progress import Listener, progress
from onnx_prism.verification.original import Inputs
from onnx_prism.verification.verifier import Candidate
from prism_passes.autodiff.blocked_loss import BlockLogits
from prism_passes.autodiff.rewrites import noting_changes
from prism_passes.dialect.caching import fewer_collections
from prism_passes.errors import UsageError
from prism_passes.reading import PathLike
from prism_passes.transforms.decompose import Decompose
from prism_passes.transforms.legalize import Finding, Outcome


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
    """Blocked rows come first. Call this before the nodes are replaced."""
    groups: dict[object, list[Finding]] = {}
    for finding in outcome.findings:
        if finding.is_respelled:  # the change of opset says it all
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
        first_node=first.node.name or first.node.program.names.get(first.node.results[0], ""),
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
    obstacles: list[str]
    unsupported: list[Row]

    @classmethod
    def of(cls, file: str, target: str | None, outcome: Outcome) -> "Fit":
        obstacles, whole = [obstacle.message for obstacle in outcome.obstacles], _whole_model_json(outcome)
        return cls(
            file,
            target,
            outcome.changes_nothing,
            outcome.is_reachable,
            **whole,
            obstacles=obstacles,
            unsupported=_rows(outcome),
        )


def replaced_and_folded(outcome: Outcome) -> tuple[Counter[str], int]:
    replaced = Counter(str(f.operator) for f in outcome.findings if f.plan and not f.is_respelled)
    return replaced, sum(finding.plan is None for finding in outcome.findings)


def changes_as_json(outcome: Outcome) -> dict[str, Any]:
    replaced, folded = replaced_and_folded(outcome)
    return {"decomposed": dict(replaced), "folded": folded, **_whole_model_json(outcome), "caveats": outcome.notes()}


def _whole_model_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "opset": {"from": outcome.first_opset, "to": outcome.opset},
        "inlined_functions": outcome.inlined_functions,
        "resolved_sequence_reads": outcome.resolved_sequence_reads,
        "fused": dict(outcome.fused),
    }


def decompose(
    model: ModelLike,
    *,
    target: PathLike | None = None,
    ops: Iterable[str] | None = None,
    opset: int | None = None,
    loss_form: str | None = None,
    input_shapes: Shapes | None = None,
    approximate: bool = False,
    block_logits: int | None = None,
    output: PathLike | None = None,
    verify: bool = False,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> ModelProto:
    """A copy of the model without what does not fit `target` (a name or a file) or `opset`, and without `ops`.

    With none of those, it loses the two losses and onnxruntime's private operators. `loss_form` is "onehot" or
    "gather". `block_logits` is the most rows of a language model's logits that may exist at once. With `verify`, it
    raises unless the result computes the same. Given a path, the result holds the model's external data.
    """
    request, listener = Decompose(target, ops, opset, loss_form, input_shapes or {}, approximate), Listener()
    result, outcome = decomposed(
        model, request, block_logits, output, Verification(verify, inputs, rtol, atol), listener
    )
    listener.warn(outcome.notes())
    return standalone(result, output)


@fewer_collections()
def decomposed(
    model: ModelLike,
    request: Decompose,
    block_logits: int | None,
    output: PathLike | None,
    verification: Verification,
    listener: Listener,
) -> tuple[Model, Outcome]:
    source = open_for(output, model, verification.file, *(request.file.files if request.file else ()), in_place=True)
    with progress(f"decomposing {source.file}"), noting_changes(program := source.program()):
        if block_logits is not None:
            BlockLogits(block_logits).run(program)
            request = replace(request, loss_form=request.loss_form or "gather")  # one-hot is as large as the logits
        outcome = request.run(program)
    listener.record(model=source.file, **changes_as_json(outcome))
    listener.warn(program.warnings)
    result = source.export(program)
    if verification.verify:
        before = source.with_input_shapes(request.input_shapes)
        verification.report(before, Candidate(result, source.file), listener).raise_unless_passed()
    if output is not None:
        saving.save(result, output)
    return result, outcome


def check(
    model: ModelLike,
    *,
    target: PathLike | None = None,
    ops: Iterable[str] | None = None,
    opset: int | None = None,
    loss_form: str | None = None,
    input_shapes: Shapes | None = None,
    approximate: bool = False,
) -> Fit:
    """What `decompose` would have to replace with these options, and whether it can."""
    return checked(model, Decompose(target, ops, opset, loss_form, input_shapes or {}, approximate), Listener())[0]


@fewer_collections()
def checked(model: ModelLike, request: Decompose, listener: Listener) -> tuple[Fit, Outcome]:
    if request.is_plain and request.opset is None:
        raise UsageError("check needs --target, --opset or --ops")
    outcome = replace(request, dry_run=True).run(program := Source.open(model, in_place=True).program())
    listener.warn(program.warnings)
    return Fit.of(program.file, request.file.name if request.file else None, outcome), outcome
