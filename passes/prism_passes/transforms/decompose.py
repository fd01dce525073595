"""The decomposition pass: prepare the program, find a route for each node that needs one, and write the routes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from prism_passes.dialect import operators
from prism_passes.dialect.graph import Function, Inference
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import ROOMY_OPSET
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import FLOAT32, TensorType
from prism_passes.dialect.verifier import verify, verify_types
from prism_passes.errors import Diagnostic, ModelError
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.planner import MISREAD, Planner, can_decompose
from prism_passes.rewrite.rule import ATEN
from prism_passes.rewrite.target import Target, Without
from prism_passes.rules.loss import LOSS_FORMS, LOSSES
from prism_passes.targets.target import TargetFile
from prism_passes.transforms import input_shapes
from prism_passes.transforms.accumulators import expose_accumulators
from prism_passes.transforms.aten_options import note_aten_options
from prism_passes.transforms.flex_attention import open_flex_attention
from prism_passes.transforms.legalize import Finding, Legalizer
from prism_passes.transforms.local_functions import inline_functions, specialize_functions
from prism_passes.transforms.narrow_weights import widen_narrow_weights
from prism_passes.transforms.outcome import Outcome, meant
from prism_passes.transforms.propagation import Knowledge, fold_constants, propagate
from prism_passes.transforms.request import Request
from prism_passes.transforms.runnable import runnable_routes
from prism_passes.transforms.sequences import resolve_sequences
from prism_passes.transforms.shape_inference import check_as_runtimes_do, check_shapes, infer_shapes
from prism_passes.transforms.unblock import fuse_to_unblock

_FIRST_OPSET_WITH_SEQUENCES, _FIRST_OPSET_WITH_CARRIED_SEQUENCES = 11, 13


def decompose(program: Program, request: Request) -> Outcome:
    outcome, legalizer = survey(program, request)
    outcome.raise_if_blocked()
    is_moved = bool(request.opset) or outcome.opset != outcome.first_opset or outcome.lowers_ir_version
    program.is_retargeted |= is_moved
    if legalizer is not None:
        # A function with conflicts was not valid before. Where inference was complete, each call has been checked.
        watched = [each for each in program.functions if each.inference is Inference.CONSISTENT and not each.defines]
        legalizer.apply(outcome.findings)
        if request.input_shapes or not outcome.changes_nothing:
            _check_result(program, watched, is_moved=is_moved)
    if request.target and not request.target.lists(program.operator("Constant")):
        for node in program.walk():
            node.is_initializer |= node.is_a("Constant") and "sparse_value" not in node.attributes
    return outcome


def _check_result(program: Program, functions: Sequence[Function], *, is_moved: bool) -> None:
    try:
        if is_moved:
            verify(program)
        for function in functions:
            check_as_runtimes_do(function)
    except ModelError as error:
        why = f"the result would not be valid in opset {program.opsets['']}"
        faults = (replace(each, message=f"{each.message}; {why}, so try another --opset") for each in error.diagnostics)
        raise ModelError(*faults) from None


def survey(program: Program, request: Request) -> tuple[Outcome, Legalizer | None]:
    """Prepare the program, and find a route for each node that needs one. There is no legalizer if none can."""
    file, first_opset = request.target, program.opsets.get("", ROOMY_OPSET)  # ai.onnx.ml needs no such import
    opset = request.opset_for(first_opset)
    outcome = Outcome(first_opset, opset)
    outcome.lowers_ir_version = file is not None and program.is_too_new_for(file.opsets[-1])
    if not request.keeps_functions:
        outcome.inlined_functions = len(program.library().functions)
        inline_functions(program)
    names = _names_to_remove(program, request)
    target = Without(names, file)
    expose_accumulators(program, target)
    note_aten_options(program)
    callee = program.library().callee

    def is_suspect(node: Node) -> bool:
        return (opset != first_opset or target.may_object(node.operator)) and not callee(node)

    def takes_sequence(node: Node) -> bool:
        since = _FIRST_OPSET_WITH_CARRIED_SEQUENCES if node.regions else _FIRST_OPSET_WITH_SEQUENCES
        return opset >= since and target.lists(node.operator)

    suspects = list(filter(is_suspect, program.walk()))
    if not suspects and opset == first_opset and not request.input_shapes and not file:
        if request.ops is None:
            _check_shapes(program)
        return outcome, None
    input_shapes.fix(program, request.input_shapes)
    infer_shapes(program)
    specialize_functions(program, is_suspect)
    open_flex_attention(program, target)
    outcome.resolved_sequence_reads = resolve_sequences(program, takes_sequence)
    knowledge = _knowledge(program, request, suspects)
    verify_types(filter(is_suspect, program.walk()))
    _check_shapes(program)
    if request.input_shapes:
        fold_constants(knowledge)
    legalizer = _find_routes(outcome, request, names, knowledge)
    rest = replace(outcome, findings=[finding for finding in outcome.findings if finding.objection != MISREAD])
    if rest.changes_nothing and not request.input_shapes:  # such nodes do harm only beside sizes that we write
        outcome.findings = []
    _warn_of_unchecked(program, legalizer.unchecked)
    if file:
        outcome.obstacles = list(_possible_faults(file, legalizer.unchecked, outcome.opset))
    if file and file.static_shapes:
        outcome.obstacles += input_shapes.dynamic_sizes(program, file.name)
    return outcome, legalizer


def _knowledge(program: Program, request: Request, suspects: Sequence[Node]) -> Knowledge:
    """To remove some operators is no reason to touch the rest; and the losses need only types."""
    if request.target or request.opset or request.input_shapes:
        return propagate(program)
    if all(x.operator.kind in LOSSES for x in suspects) and all(x.operator.is_standard for x in program.walk()):
        return Knowledge(program)
    return propagate(program, spares_ifs=True)


def _find_routes(outcome: Outcome, request: Request, names: set[str], knowledge: Knowledge) -> Legalizer:
    """Fills in the outcome's findings, and may move its opset. Returns what can apply them."""
    file = request.target
    loss_form = request.loss_form or (None if file else LOSS_FORMS[0])

    def legalizer_at(opset: int) -> Legalizer:
        def planner_for(base: Target | None) -> Planner:
            return Planner(Without(names, base), opset, loss_form, approximate=request.approximate)

        planner, is_free = planner_for(file), file is None and (request.ops is None or opset < outcome.first_opset)
        return Legalizer(planner, knowledge, runnable_routes(planner, planner_for) if is_free else None)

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
    opset, outcome.fused = fuse_to_unblock(outcome.findings, range(outcome.opset, newest + 1), knowledge, legalizer_at)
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

    def growth(findings: Sequence[Finding]) -> tuple[bool, bool, int]:
        plans = [each.plan for each in findings if each.plan and not each.is_respelled]
        return any(each.blocker for each in findings), any(x.caveats for x in plans), sum(x.size for x in plans)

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
    callee, names, without_rule = program.library().callee, set(), dict[str, Node]()
    for node in program.walk():
        operator = node.operator
        is_private = operator.domain in ("", ATEN) or operator.domain.startswith("com.microsoft")
        if is_private and not operator.is_standard and not callee(node) and node.dialect_name not in operators.EXTRAS:
            if can_decompose(operator.standardized):
                names.add(str(operator))
            else:
                without_rule.setdefault(str(operator), node)
    stays = "this operator is not in the standard and has no rule, so it stays"
    program.warnings += [node.diagnostic(stays + meant(node.operator), "warning") for node in without_rule.values()]
    return names
