"""The decomposition pass: what the options ask for, in which opset, and what came of it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike

import prism_passes.rules  # noqa: F401  (registers the rules)
from prism_passes.dialect import operators
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.operators import NEWEST_OPSET, Operator
from prism_passes.dialect.program import Node, Program
from prism_passes.dialect.verifier import verify, verify_types
from prism_passes.errors import Diagnostic, ModelError, UsageError, suggestion
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.planner import Planner, Target, can_decompose
from prism_passes.rewrite.rule import ATEN, all_rules
from prism_passes.rules.loss import LOSS_FORMS, LOSSES
from prism_passes.targets.files import load_target
from prism_passes.targets.target import TargetFile
from prism_passes.transforms import input_shapes
from prism_passes.transforms.accumulators import expose_accumulators
from prism_passes.transforms.aten_options import note_aten_options
from prism_passes.transforms.flex_attention import open_flex_attention
from prism_passes.transforms.legalize import Finding, Legalizer
from prism_passes.transforms.local_functions import called_functions, inline_functions, specialize_functions
from prism_passes.transforms.narrow_weights import widen_narrow_weights
from prism_passes.transforms.propagation import Knowledge, propagate
from prism_passes.transforms.sequences import resolve_sequences
from prism_passes.transforms.shape_inference import check_shapes, infer_shapes
from prism_passes.transforms.unblock import fuse_to_unblock

OLDEST_TARGET_OPSET = 10
_FIRST_OPSET_WITH_SEQUENCES = 11
_FIRST_OPSET_WITH_FUNCTIONS = 15
ROOMY_OPSET = 18


class Without:
    """The target that takes what another takes, or else everything, except for some operators."""

    def __init__(self, names: Collection[str], base: Target | None = None) -> None:
        self._names = names
        self._base = base
        self._suspects = Memo(self._is_suspect)

    def _removes(self, operator: Operator) -> bool:
        return str(operator) in self._names or (operator.is_standard and operator.kind in self._names)

    def lists(self, operator: Operator) -> bool:
        return not self._removes(operator) and (self._base is None or self._base.lists(operator))

    def may_object(self, operator: Operator) -> bool:
        return self._suspects[operator]

    def _is_suspect(self, operator: Operator) -> bool:
        return self._removes(operator) or (self._base is not None and self._base.may_object(operator))

    def objection(self, call: Call) -> str | None:
        if self._removes(call.operator):
            return "is to be removed"
        return self._base.objection(call) if self._base else None

    def cost(self, call: Call) -> float:
        return self._base.cost(call) if self._base else 1


@dataclass(frozen=True)
class Request:
    """The options of `decompose`, checked."""

    target: TargetFile | None = None
    ops: frozenset[str] | None = None
    opset: int | None = None
    loss_form: str | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    approximate: bool = False
    further_ops: frozenset[str] = frozenset()
    """To remove besides whatever the other options do."""

    @classmethod
    def of(
        cls,
        *,
        target: str | PathLike[str] | None = None,
        ops: Iterable[str] | None = None,
        opset: int | str | None = None,
        loss_form: str | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        approximate: bool = False,
    ) -> "Request":
        if loss_form not in (None, *LOSS_FORMS):
            raise UsageError(f"the loss form is '{loss_form}', but must be {' or '.join(map(repr, LOSS_FORMS))}")
        file = None if target is None else load_target(target)
        names = None if ops is None else _checked_names(ops)
        return cls(file, names, _checked_opset(opset, file), loss_form, input_shapes or {}, approximate)


@dataclass
class Outcome:
    first_opset: int
    opset: int
    findings: list[Finding] = field(default_factory=list)
    obstacles: list[Diagnostic] = field(default_factory=list)
    """What blocks the model as a whole, rather than one node."""
    inlined_functions: int = 0
    resolved_sequence_reads: int = 0
    fused: Counter[str] = field(default_factory=Counter)
    """The operators that were rebuilt, because the target lacks a part of each."""

    @property
    def blocked(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.blocker]

    def raise_if_blocked(self, verb: str = "decomposed") -> None:
        """Nodes from text are named one by one, at their lines. Others are counted, for each reason."""
        groups: dict[object, list[Finding]] = {}
        for finding in self.blocked:
            groups.setdefault((finding.operator, finding.blocker, finding.node.place), []).append(finding)
        diagnostics = list(self.obstacles)
        for first, *others in groups.values():
            why = "" if first.objection == "is to be removed" else f"it {first.objection}, and "
            more = f" (and {len(others)} more like it)" if others else ""
            hint = _meant(first.operator)
            diagnostics.append(first.node.diagnostic(f"cannot be {verb}: {why}{first.blocker}{more}{hint}"))
        if diagnostics:
            raise ModelError(*diagnostics)

    def caveats(self) -> Counter[str]:
        return Counter(caveat for finding in self.findings if finding.plan for caveat in finding.plan.caveats)


def decompose(program: Program, request: Request) -> Outcome:
    outcome, legalizer = survey(program, request)
    outcome.raise_if_blocked()
    if legalizer is not None:
        legalizer.apply(outcome.findings)
    if request.opset or outcome.opset != outcome.first_opset:
        program.is_retargeted = True
        verify(program)
    if request.target and not request.target.lists(program.operator("Constant")):
        for node in program.walk():
            node.is_initializer |= node.is_a("Constant") and "sparse_value" not in node.attributes
    return outcome


def survey(program: Program, request: Request) -> tuple[Outcome, Legalizer | None]:
    """Prepare the program, and find a route for each node that needs one."""
    file, first_opset = request.target, program.opsets.get("", ROOMY_OPSET)  # ai.onnx.ml needs no such import
    opset = request.opset or (min(max(first_opset, file.opsets[0]), file.opsets[-1]) if file else first_opset)
    outcome = Outcome(first_opset, opset)
    loses_functions = bool(request.opset) and opset < _FIRST_OPSET_WITH_FUNCTIONS
    if loses_functions or request.input_shapes or (file and not file.local_functions):
        outcome.inlined_functions = sum(function.defines is not None for function in program.functions)
        inline_functions(program)
    target = Without(_names_to_remove(program, request), file)
    expose_accumulators(program, target)
    note_aten_options(program)
    callee = called_functions(program)

    def is_suspect(node: Node) -> bool:
        return (opset != first_opset or target.may_object(node.operator)) and not callee(node)

    suspects = list(filter(is_suspect, program.walk()))
    if not suspects and opset == first_opset and not request.input_shapes and not file:
        if request.ops is None:
            _check_shapes(program)
        return outcome, None
    input_shapes.fix(program, request.input_shapes)
    infer_shapes(program)
    specialize_functions(program, is_suspect)
    open_flex_attention(program, target, Planner(Without([]), first_opset))
    outcome.resolved_sequence_reads = resolve_sequences(
        program,
        lambda each: opset >= _FIRST_OPSET_WITH_SEQUENCES and target.lists(each),
        Planner(Without([]), first_opset),
    )
    is_surgical = not (file or request.opset or request.input_shapes)
    needs_only_types = is_surgical and all(n.operator.kind in LOSSES for n in suspects)
    is_quick = needs_only_types and all(n.operator.is_standard for n in program.walk())
    knowledge = Knowledge(program) if is_quick else propagate(program, spares_ifs=is_surgical)
    verify_types(filter(is_suspect, program.walk()))
    _check_shapes(program)
    if request.input_shapes:
        input_shapes.fold(program, knowledge)

    def planner_for(opset: int) -> Planner:
        loss_form = request.loss_form or (None if file else LOSS_FORMS[0])
        return Planner(target, opset, loss_form, approximate=request.approximate)

    def attempt(opset: int) -> tuple[list[Finding], Legalizer]:
        legalizer = Legalizer(program, target, planner_for(opset), opset, knowledge)
        return legalizer.survey(), legalizer

    outcome.findings, legalizer = attempt(opset)
    if widen_narrow_weights(outcome.blocked):
        outcome.findings, legalizer = attempt(opset)
    if file:
        allowed = range(opset, (request.opset or file.opsets[-1]) + 1)
        opset, outcome.fused = fuse_to_unblock(
            program, outcome.findings, allowed, knowledge, planner_for, lambda other: attempt(other)[0]
        )
        if outcome.fused:
            outcome.opset, (outcome.findings, legalizer) = opset, attempt(opset)
    # An old opset may lack what the routes need; if the user has not asked for it, a newer one is tried.
    if outcome.blocked and file and not request.opset and opset < (newer := min(ROOMY_OPSET, file.opsets[-1])):
        findings, second = attempt(newer)
        if not any(finding.blocker for finding in findings):
            outcome.opset, outcome.findings, legalizer = newer, findings, second
    if file and file.static_shapes:
        outcome.obstacles = input_shapes.dynamic_sizes(program, file.name)
    return outcome, legalizer


def _check_shapes(program: Program) -> None:
    """Of a model that was read as ONNX. Text states its types, which --shape-inference checks."""
    for function in program.functions:
        if function.body.source is not None:
            check_shapes(function)


def _names_to_remove(program: Program, request: Request) -> set[str]:
    names = {*(request.ops or ()), *request.further_ops}
    is_plain = request.ops is None and request.target is None
    if request.ops is None and (request.loss_form or (is_plain and request.opset is None)):
        names |= set(LOSSES)
    return names | private_operators(program) if is_plain else names


def private_operators(program: Program) -> set[str]:
    """Those of onnxruntime's that have a rule. Warns of the others."""
    callee, names, without_rule = called_functions(program), set(), dict[str, Node]()
    for node in program.walk():
        operator = node.operator
        is_private = operator.domain in ("", ATEN) or operator.domain.startswith("com.microsoft")
        if is_private and not operator.is_standard and not callee(node) and node.dialect_name not in operators.EXTRAS:
            if can_decompose(operator.standardized):
                names.add(str(operator))
            else:
                without_rule.setdefault(str(operator), node)
    stays = "this operator is not in the standard and has no rule, so it stays"
    program.warnings += [node.diagnostic(stays + _meant(node.operator), "warning") for node in without_rule.values()]
    return names


def _meant(operator: Operator) -> str:
    """A suggestion for a standard operator's name in the wrong case."""
    if operator.is_standard or operator.domain:
        return ""
    return suggestion(operator.kind, [x for x in operators.standard_domains() if x.lower() == operator.kind.lower()])


def _checked_names(ops: Iterable[str]) -> frozenset[str]:
    """A private operator may be named with its domain or without."""
    spellings = {kind: {kind} for kind in operators.standard_domains()}
    for rule in all_rules():
        for domain in rule.domains or ():
            name = str(operators.operator(rule.kind, domain, 1))
            spellings.setdefault(name, set()).add(name)
            spellings.setdefault(rule.kind, set()).add(name)
    given = [name.strip() for name in (ops.split(",") if isinstance(ops, str) else ops)]
    if unknown := [name for name in given if name not in spellings]:
        raise UsageError(f"'{unknown[0]}' is not an ONNX operator{suggestion(unknown[0], spellings)}")
    names = frozenset().union(*(spellings[name] for name in given))
    # Whoever lacks the cross-entropy is not helped by the likelihood loss that it steps down to.
    return names | set(LOSSES[1:]) if LOSSES[0] in names else names


def _checked_opset(opset: int | str | None, file: TargetFile | None) -> int | None:
    if opset is None:
        return None
    if not str(opset).isdecimal() or not OLDEST_TARGET_OPSET <= int(opset) <= NEWEST_OPSET:
        raise UsageError(f"the opset is {opset!r}, but must be from {OLDEST_TARGET_OPSET} to {NEWEST_OPSET}")
    if file and int(opset) not in file.opsets:
        raise UsageError(f"the opset is {opset}, but {file.name} takes {file.opsets[0]} to {file.opsets[-1]}")
    return int(opset)
