"""The decomposition pass: prepare the program, find a route for each node that needs one, and write the routes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prism_passes.analysis.as_runtimes_do import check_as_runtimes_do
from prism_passes.analysis.propagation import ShapeAnalysis, analyze, check_shapes
from prism_passes.dialect import operators
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.operators import LOSSES, ML, ROOMY_OPSET, Operator
from prism_passes.dialect.program import Node, Program, Weight
from prism_passes.dialect.types import FLOAT32, TensorType
from prism_passes.dialect.verifier import verify, verify_types
from prism_passes.errors import Diagnostic, ModelError, Refusal
from prism_passes.rewrite import MICROSOFT
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.fusion import Occurrence
from prism_passes.rewrite.planner import MISREAD, Planner
from prism_passes.rewrite.target import Target, Without
from prism_passes.rules.loss.decompositions import LOSS_FORMS
from prism_passes.targets.target import TargetFile
from prism_passes.transforms.control_flow import FlattenControlFlow
from prism_passes.transforms.conversions import cancel_conversions
from prism_passes.transforms.flex_attention import OpenFlexAttention
from prism_passes.transforms.fuse import first_opset, fuse, fused_call, occurrences, onnx_fusions
from prism_passes.transforms.legalize import Finding, Legalizer, runnable_routes
from prism_passes.transforms.local_functions import InlineFunctions, SpecializeFunctions
from prism_passes.transforms.masks import DensifyMasks
from prism_passes.transforms.outcome import Outcome
from prism_passes.transforms.passes import Pass, Pipeline
from prism_passes.transforms.ports import ComputeConstantOutputs, DropZipMaps
from prism_passes.transforms.request import Request
from prism_passes.transforms.sequences import ResolveSequences
from prism_passes.transforms.shapes import FoldConstants, dynamic_sizes, take_known_branches
from prism_passes.transforms.spellings import Respell
from prism_passes.transforms.standardize import Standardize
from prism_passes.transforms.training_operators import ACCUMULATOR, ExposeAccumulators, note_aten_options

_FIRST_OPSET_WITH_SEQUENCES, _FIRST_OPSET_WITH_CARRIED_SEQUENCES = 11, 13
_RESTRUCTURING = (
    (FlattenControlFlow, "If, Loop or Scan"),
    (DensifyMasks, "indexing by a mask"),
    (DropZipMaps, "ZipMap"),
    (Respell, "formula in another spelling"),
)


@dataclass(frozen=True)
class Decompose(Request, Pipeline[Outcome], name="decompose-onnx"):
    """Rewrite operators in simpler ones, as `onnx-prism decompose` does."""

    dry_run: bool = False
    """Prepare the program and find the routes, but write none."""

    def passes(self, program: Program) -> Iterator[Pass[Any]]:
        if not program.is_model:
            yield Standardize()
        if not self.keeps_functions:
            yield InlineFunctions()
        names, own_opset = self.names_to_remove(program), program.opsets.get("", ROOMY_OPSET)
        target, opset, library = Without(names, self.file), self.opset_for(own_opset), program.library()

        def is_suspect(node: Node) -> bool:
            return (opset != own_opset or target.may_object(node.operator)) and not library.callee(node)

        def takes_sequence(node: Node) -> bool:
            since = _FIRST_OPSET_WITH_CARRIED_SEQUENCES if node.regions else _FIRST_OPSET_WITH_SEQUENCES
            return opset >= since and target.lists(node.operator)

        def is_on_chip(operator: Operator) -> bool:
            return target.lists(operator) and (self.file is None or self.file.lists(operator, on_chip=True))

        if not target.lists(program.operator(ACCUMULATOR, MICROSOFT)):
            yield ExposeAccumulators()
        note_aten_options(program)
        if self.specialization:
            yield self.specialization
        if library.functions:
            yield SpecializeFunctions(is_suspect)
        if not target.lists(program.operator("ZipMap", ML)):
            yield DropZipMaps()
        yield from (OpenFlexAttention(target), FlattenControlFlow(lambda node: is_on_chip(node.operator)))
        yield ResolveSequences(takes_sequence)
        if not is_on_chip(program.operator("NonZero")) or (self.file and self.file.static_shapes):
            yield DensifyMasks()
        if self.file and self.file.spelled:
            yield Respell(target)
        yield Legalize(self, frozenset(names))


@dataclass(frozen=True)
class Legalize(Pass[Outcome]):
    """Find a route for each node that needs one, and write the routes."""

    request: Decompose
    names: frozenset[str]
    name = "legalize"

    def apply(self, program: Program) -> Outcome:
        request = self.request
        outcome, legalizer = self._survey(program)
        is_provisional = any(finding.plan and finding.plan.is_provisional for finding in outcome.findings)
        if request.dry_run and not (is_provisional and outcome.is_reachable):
            return outcome
        if not request.partial:
            outcome.raise_if_blocked()
        is_moved = bool(request.opset) or outcome.opset != outcome.first_opset or outcome.lowers_ir_version
        program.is_retargeted |= is_moved
        program.keeps_value_info &= request.file is None or request.file.value_info
        was_valid = legalizer is not None and not legalizer.analysis.faults and not legalizer.analysis.conflicts
        if legalizer is not None:
            legalizer.apply([legalizer.left_as_it_is(each) if each.blocker else each for each in outcome.findings])
            if legalizer.planner.narrows and any(each.plan for each in outcome.findings):
                cancel_conversions(program, legalizer.planner)
            settled = set(program.walk())
            if request.file and not request.file.constant_outputs:
                ComputeConstantOutputs().run(program)  # only now, since a route may give one
            added = set(program.walk()) - settled
            if is_provisional or added:
                self._settle(program, outcome, added)
        if request.file and not request.file.lists(program.operator("Constant")):
            for node in program.walk():
                node.is_initializer |= node.is_a("Constant") and "sparse_value" not in node.attributes
        if legalizer is not None and (request.fixes_inputs or not outcome.changes_nothing):
            _check_result(program, is_moved=is_moved, was_valid=was_valid)
        return outcome

    def _settle(self, program: Program, outcome: Outcome, added: Collection[Node]) -> None:
        """Route the conversions that did not cancel, and nodes that came after the others were routed."""
        request = self.request
        planner = Planner(Without(self.names, request.file), outcome.opset, approximate=request.approximate)
        legalizer = Legalizer(planner, analyze(program))
        left = [each for each in legalizer.survey() if each.node.is_a("Cast", "Reshape") or each.node in added]
        counted = {each.node for each in outcome.findings if each.stays}
        outcome.findings += [each for each in left if each.blocker or (each.stays and each.node not in counted)]
        if not (request.partial or request.dry_run):
            outcome.raise_if_blocked()
        legalizer.apply([each for each in left if not each.blocker])

    def _survey(self, program: Program) -> tuple[Outcome, Legalizer | None]:
        """There is no legalizer if no node can need one."""
        request, file, own_opset = self.request, self.request.file, program.opsets.get("", ROOMY_OPSET)
        outcome, target = Outcome(own_opset, request.opset_for(own_opset)), Without(self.names, file)
        outcome.lowers_ir_version = file is not None and program.is_too_new_for(file.opsets[-1])
        outcome.inlined_functions = program.statistics.pop(InlineFunctions.name, 0)
        outcome.resolved_sequence_reads = program.statistics.pop(ResolveSequences.name, 0)
        outcome.restructured = {
            what: program.statistics.pop(x.name) for x, what in _RESTRUCTURING if program.statistics[x.name]
        }
        is_moved, callee = outcome.opset != own_opset, program.library().callee
        suspects = [x for x in program.walk() if (is_moved or target.may_object(x.operator)) and not callee(x)]
        if not (suspects or is_moved or request.fixes_inputs or file):
            if request.ops is None and program.is_model:  # text states its types
                check_shapes(program)
            return outcome, None
        # To remove some operators is no reason to touch the rest; and the losses need only types.
        is_whole = bool(file or request.opset or request.fixes_inputs)
        needs_values = is_whole or not all(x.operator.kind in LOSSES for x in suspects)
        analysis = take_known_branches(program, only_for_ranks=not is_whole) if needs_values else analyze(program)
        verify_types(node for node in suspects if not node.erased)
        if program.is_model:
            check_shapes(program)
        if request.fixes_inputs:
            FoldConstants().run(program)
            analysis = analyze(program)
        legalizer = _find_routes(outcome, request, self.names, analysis if needs_values else analysis.without_values())
        rest = replace(outcome, findings=[finding for finding in outcome.findings if finding.objection != MISREAD])
        if rest.changes_nothing and not request.fixes_inputs:  # such nodes do harm only beside sizes that we write
            outcome.findings = []
        _warn_of_unchecked(program, legalizer.unchecked)
        if file:
            outcome.obstacles = list(_possible_faults(file, legalizer.unchecked, outcome.opset))
        if file and file.static_shapes:
            outcome.obstacles += dynamic_sizes(program, file.name)
        return outcome, legalizer


def _check_result(program: Program, *, is_moved: bool, was_valid: bool) -> None:
    try:
        if is_moved:
            verify(program)
        for function in program.functions if was_valid else ():
            if not function.defines:
                check_as_runtimes_do(function)
    except ModelError as error:
        why = f"the result would not be valid in opset {program.opsets['']}"
        faults = (replace(each, message=f"{each.message}; {why}, so try another --opset") for each in error.diagnostics)
        raise ModelError(*faults) from None


def _find_routes(outcome: Outcome, request: Request, names: frozenset[str], analysis: ShapeAnalysis) -> Legalizer:
    """Fills in the outcome's findings, and may move its opset. Returns what can apply them."""
    file = request.file
    loss_form = request.loss_form or (None if file else LOSS_FORMS[0])

    def legalizer_at(opset: int) -> Legalizer:
        def planner_for(base: Target | None) -> Planner:
            options = {"approximate": request.approximate, "narrows": file is not None, "may_defer": file is not None}
            return Planner(Without(names, base), opset, loss_form, **options)

        planner, is_free = planner_for(file), file is None and (request.ops is None or opset < outcome.first_opset)
        return Legalizer(planner, analysis, runnable_routes(planner, planner_for) if is_free else None)

    def survey_at(opset: int) -> Legalizer:
        legalizer = legalizer_at(opset)
        outcome.opset, outcome.findings = opset, legalizer.survey()
        return legalizer

    legalizer = survey_at(outcome.opset)
    if widen_narrow_weights(outcome.blocked):
        legalizer = survey_at(outcome.opset)
    if file is None:
        return legalizer
    newest = request.opset or file.opsets[-1]
    opset, outcome.fused = _fuse_to_unblock(outcome.findings, range(outcome.opset, newest + 1), analysis, legalizer_at)
    if outcome.fused:
        legalizer = survey_at(opset)
    # An old opset may lack what the routes need; if the user has not asked for it, a newer one is tried.
    if outcome.blocked and not request.opset and opset < (newer := min(ROOMY_OPSET, newest)):
        findings = (second := legalizer_at(newer)).survey()
        if not any(finding.blocker for finding in findings):
            outcome.opset, outcome.findings, legalizer = newer, findings, second
    return legalizer if request.opset else _before_faults(outcome, file, legalizer_at) or legalizer


def _before_faults(outcome: Outcome, file: TargetFile, legalizer_at: Callable[[int], Legalizer]) -> Legalizer | None:
    """Move to an opset before the one in which a fault of the target begins, if fewer nodes are then added."""

    def growth(findings: Sequence[Finding]) -> tuple[bool, int, int]:
        plans = [each.plan for each in findings if each.plan and not each.is_respelled]
        return any(each.blocker for each in findings), len(_without_exact_route(findings)), sum(x.size for x in plans)

    best = None
    opsets = {each for x in outcome.findings for each in file.opsets_before_faults(x.operator) if each < outcome.opset}
    for opset in sorted(opsets, reverse=True):
        if growth(findings := (older := legalizer_at(opset)).survey()) < growth(outcome.findings):
            outcome.opset, outcome.findings, best = opset, findings, older
    return best


def _possible_faults(file: TargetFile, unchecked: Sequence[Node], opset: int) -> Iterator[Diagnostic]:
    """A refusal by the target will show. A wrong result will not, so it has to be ruled out."""
    for node in unchecked:
        operator = node.operator if node.operator.domain else operators.operator(node.operator.kind, "", opset)
        operands = [
            None if x is None else Operand(node.program.tensor_type(x) or TensorType(FLOAT32)) for x in node.inputs
        ]
        call = Call.of(operator, node.attributes.values(), operands, [y is not None for y in node.outputs])
        if fault := file.possible_fault(call):
            yield node.diagnostic(f"for some inputs it {fault}; declare their types in the graph's value_info")


def _warn_of_unchecked(program: Program, unchecked: Sequence[Node]) -> None:
    if unchecked:
        *others, first = unchecked
        more = f" (as do {len(others)} more nodes)" if others else ""
        problem = f"it stays unchecked{more}: the target has conditions for it, and the type of an input is unknown"
        program.warnings.append(first.diagnostic(f"{problem}; declare that in the graph's value_info", "warning"))


def _fuse_to_unblock(
    findings: Sequence[Finding], opsets: range, analysis: ShapeAnalysis, legalizer_at: Callable[[int], Legalizer]
) -> tuple[int, Counter[str]]:
    """Where the target has a formula but not its parts. Returns the opset to move to, and what was fused."""
    stuck = _without_exact_route(findings)
    found = occurrences(analysis, [each for each in onnx_fusions() if not each.is_literal]) if stuck else []
    wanted = [each for each in found if not stuck.isdisjoint(each.found.nodes)]
    opset, chosen = opsets[0], list[Occurrence]()
    for candidate in sorted({max(first_opset(each), opsets[0]) for each in wanted}.intersection(opsets)):
        legalizer = legalizer_at(candidate)
        fitting = [each for each in wanted if _has_exact_route(each, legalizer.planner)]
        # A newer opset must not block what had a route.
        if len(fitting) > len(chosen) and _without_exact_route(legalizer.survey()) <= stuck:
            opset, chosen = candidate, fitting
    fuse(chosen, opset, analysis)
    return opset, Counter(each.fused.kind for each in chosen)


def _without_exact_route(findings: Sequence[Finding]) -> set[Node]:
    return {each.node for each in findings if each.blocker or (each.plan and not each.plan.is_ideal)}


def _has_exact_route(occurrence: Occurrence, planner: Planner) -> bool:
    if first_opset(occurrence) > planner.opset:
        return False
    call = fused_call(occurrence, planner.opset)
    try:
        return planner.objection(call) is None or planner.plan(call).is_ideal
    except Refusal:
        return False


_READERS = ("DequantizeLinear", "GatherBlockQuantized")
_NARROW = ("int2", "uint2", "int4", "uint4")
_BYTE = np.dtype(np.int8)


def widen_narrow_weights(blocked: Iterable[Finding]) -> bool:
    """Whether any were widened: they must all be constants that only the blocked nodes read."""
    readers = dict.fromkeys(finding.node for finding in blocked if finding.operator.kind in _READERS)

    def is_free(producer: Node | None) -> bool:
        if producer is None or not producer.is_a("Constant") or (producer.weight is None and producer.constant is None):
            return False
        return set(producer.program.users(producer.results[0])) <= readers.keys()

    producers = [producer for node in readers for producer in _narrow_producers(node)]
    if not all(map(is_free, producers)):
        return False
    for producer in filter(None, dict.fromkeys(producers)):
        _store_as_bytes(producer)
    return bool(producers)


def _narrow_producers(node: Node) -> list[Node | None]:
    program = node.program
    return [
        program.producer(x) for x in node.operands if (each := program.tensor_type(x)) and each.dtype.name in _NARROW
    ]


def _store_as_bytes(old: Node) -> None:
    program, builder, weight = old.program, Builder(old), old.weight
    if weight is not None:
        new = builder.weight(Weight(TensorType(_BYTE, weight.type.shape), lambda: weight.load().astype(_BYTE)))
    else:
        new = builder.constant(np.asarray(old.constant).astype(_BYTE))
    new.is_initializer = old.is_initializer
    program.names.pop(old.results[0], None)  # the model's declaration of that name has the old type
    old.replace_with(new.results)
