"""Finding the nodes that a target does not take, and replacing each by the planner's route."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnx import NodeProto

from prism_passes import limits
from prism_passes.analysis.propagation import ShapeAnalysis
from prism_passes.analysis.ranges import Ranges
from prism_passes.dialect import operators, types
from prism_passes.dialect.annotations import Provenance, is_annotated
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.operators import LOSSES, ML, Operator
from prism_passes.dialect.program import Node, Value
from prism_passes.errors import ModelError, Place, Refusal
from prism_passes.rewrite.call import Call, may_be_misread
from prism_passes.rewrite.fallbacks import Restatement
from prism_passes.rewrite.plan import Plan, emit_plan
from prism_passes.rewrite.planner import Planner, not_in_opset
from prism_passes.rewrite.target import EVERYTHING, Target
from prism_passes.rewrite.versions import keeps_meaning
from prism_passes.targets.files import load_target

_FLATTENING = {
    "If": Refusal("its branches differ in shape", "fix its condition with --input-value or --input-shape"),
    **dict.fromkeys(
        ("Loop", "Scan"),
        Refusal("its number of turns is unknown or too large", "fix that with --input-value or --input-shape"),
    ),
}


@dataclass
class Finding:
    """A node that cannot stay as it is. With neither a plan nor a blocker, folding constants is enough."""

    node: Node
    operator: Operator
    objection: str
    plan: Plan | None = None
    blocker: Refusal | None = None
    is_folded: bool = False
    label: str = field(init=False)
    title: str = field(init=False)
    place: Place = field(init=False)

    def __post_init__(self) -> None:
        """These outlast the node."""
        node = self.node
        self.label = node.name or node.program.names.get(node.results[0], "") if node.results else ""
        self.title, self.place = (str(node), node.place) if self.blocker else ("", Place(node.program.file))

    @property
    def stays(self) -> bool:
        """As it is, though off the chip."""
        return bool(self.plan and self.plan.fallbacks and self.is_respelled)

    def route(self) -> list[str]:
        if self.stays:
            return ["stay on the CPU"]
        if self.plan is None:
            return [] if self.blocker else ["fold constants"]
        return self.plan.rule_names

    @property
    def is_respelled(self) -> bool:
        """Whether it stays the same operator, written for another opset."""
        plan = self.plan
        while plan and isinstance(plan.rule, Restatement) and not plan.rule.retyping:
            if not plan.subplans:
                return True
            plan = next(iter(plan.subplans.values()))
        return False


class Legalizer:
    def __init__(self, planner: Planner, analysis: ShapeAnalysis, plan: Callable[[Call], Plan] | None = None) -> None:
        """`plan` chooses the routes in the planner's place."""
        self.planner = planner
        self._route = plan or planner.plan
        self.opset = planner.opset
        self._target = planner.target
        self.analysis = analysis
        self._program = program = analysis.program
        self._callee = program.library().callee
        self._is_harmless = Memo(self._always_stays)
        self.unchecked: list[Node] = []
        """Nodes that the target takes under conditions, which cannot be tried for want of their operands' types."""

    def survey(self) -> list[Finding]:
        """Changes nothing. Nodes that only feed what will be folded are not looked at, since they will be gone."""
        findings, needless, read_by_needless = [], set[Node](), set[Value]()
        for node in reversed(list(self._program.walk())):
            is_needless = bool(needless) and self._feeds_only(needless, read_by_needless, node)
            if not is_needless and not self._is_harmless[node.operator] and (finding := self._examine(node)):
                findings.append(finding)
                is_needless = finding.is_folded
            if is_needless:
                needless.add(node)
                read_by_needless.update(node.operands)
        return _within_limit(findings[::-1])

    def _feeds_only(self, readers: set[Node], their_operands: set[Value], node: Node) -> bool:
        if their_operands.isdisjoint(node.results):
            return False
        return all(readers.issuperset(self._program.users(value)) for value in node.results)

    def apply(self, findings: Sequence[Finding]) -> None:
        analysis = self.analysis
        moves_opset = self._program.opsets.get("") != self.opset
        self._program.opsets[""] = self.opset
        for finding in findings:
            node = finding.node
            stays = not node.erased and finding.plan is not None and _changes_nothing(finding.plan, node)
            # The target may take it only because its operands are known, so they have to become constants.
            if node.erased or (stays and not self._target.may_object(self._in_opset(node.operator))):
                continue
            if finding.is_folded:
                analysis.materialize_results(node)
                analysis.erase_if_dead(node)
                continue
            for index in range(len(node.operands)) if analysis.values else ():
                analysis.materialize(node.operands[index])
            if finding.plan and not stays:
                replace_node(node, finding.plan, keeps_name=finding.is_respelled, analysis=analysis)
        if moves_opset:
            for node in list(self._program.walk()):
                _restamp(node)

    def _always_stays(self, operator: Operator) -> bool:
        moved = self._in_opset(operator)
        is_suspect = str(operator) == "Constant" or self._target.may_object(moved) or may_be_misread(moved)
        return moved.schema is operator.schema and not is_suspect

    def _examine(self, node: Node) -> Finding | None:
        operator = node.operator
        moved = self._in_opset(operator)
        if node.is_a("Constant"):
            return self._examine_constant(node, moved)
        if self._callee(node):
            return None
        if node in self._program.fused_by_target:  # what such formulas are made of means the same in every opset
            return None
        try:
            objection = self.planner.objection(call := Call.of_node(node))
        except Refusal as refusal:
            return self._examine_untyped(node, moved, refusal)
        if objection is None:
            return None
        if not self.analysis.values.keys().isdisjoint(node.operands):
            call = self.analysis.call(node)
        try:
            plan = self._plan(node, call) if self.planner.objection(call) else None
        except Refusal as refusal:
            if not operator.schema and self._target.fallback_cost(call):  # no plan can hold a node of unknown results
                return None
            finding = Finding(node, operator, objection, blocker=refusal)
        else:
            finding = Finding(node, operator, objection, plan)
        is_known = all(result is None or result in self.analysis.values for result in node.outputs)
        if is_known and not (
            finding.is_respelled and finding.plan and finding.plan.is_ideal and not finding.plan.is_provisional
        ):
            return Finding(node, operator, objection, is_folded=True)
        return finding

    def _plan(self, node: Node, call: Call) -> Plan:
        if node.is_a("Identity") and is_annotated(node) and call.operator.opset != self.opset:
            restatement = Restatement(self.opset)  # the cheapest route is to drop it, and its annotation with it
            return self.planner.follow(restatement, restatement.trace(call, self.opset))
        if node.operator.domain == ML and node.is_used:  # a classifier's labels may be strings
            call = replace(call, unused=tuple(i for i, x in enumerate(node.results) if not self._program.is_used(x)))
        has_integers = any(x and x.type.dtype.kind in "iu" for x in call.operands) or node.is_a("Cast")
        return self._route(self._ranges.of(node, call) if self.planner.narrows and has_integers else call)

    @cached_property
    def _ranges(self) -> Ranges:
        return Ranges(self.analysis)

    def left_as_it_is(self, finding: Finding) -> Finding:
        """What has no route must still be written in the new opset."""
        if self._in_opset(finding.operator).schema is finding.operator.schema or finding.node.regions:
            return replace(finding, plan=None)
        try:
            return replace(finding, plan=Planner(EVERYTHING, self.opset).plan(self.analysis.call(finding.node)))
        except Refusal as refusal:
            raise ModelError(finding.node.diagnostic(f"cannot stay in opset {self.opset}: {refusal}")) from None

    def _examine_constant(self, node: Node, moved: Operator) -> Finding | None:
        """Every target has constants. Older opsets have fewer ways to write them."""
        if node.attributes.keys() <= moved.attribute_schemas.keys() or node.is_initializer:
            return None
        objection = not_in_opset(moved)
        if node.constant is None:
            return Finding(node, node.operator, objection, blocker=Refusal("it is sparse"))
        self.analysis.values[node.results[0]] = node.constant
        return Finding(node, node.operator, objection, is_folded=True)

    def _examine_untyped(self, node: Node, moved: Operator, reason: Refusal) -> Finding | None:
        """No rule applies to a node with subgraphs, or with operands that are not typed tensors. It may still fit."""
        operator = node.operator
        if moved.schema is not operator.schema and not _means_the_same(node, moved):
            return Finding(node, operator, not_in_opset(moved), blocker=reason)
        if not self._target.lists(moved):
            return Finding(node, operator, "is not supported", blocker=_FLATTENING.get(str(operator), reason))
        if self._target.may_object(moved) and types.UNKNOWN in map(self._program.spelling, node.operands):
            self.unchecked.append(node)
        return None

    def _in_opset(self, operator: Operator) -> Operator:
        return operator if operator.domain else operators.operator(operator.kind, "", self.opset)


def _within_limit(findings: list[Finding]) -> list[Finding]:
    """If the routes write too much in all, the longest is blocked."""
    sizes = [finding.plan.size if finding.plan else 0 for finding in findings]
    if sum(sizes) > limits.MOST_NODES:
        longest = sizes.index(max(sizes))
        blocker = Refusal(
            f"the routes take {sum(sizes):,} nodes, past the limit of {limits.MOST_NODES:,}", "split the model"
        )
        findings[longest] = replace(findings[longest], plan=None, blocker=blocker)
    return findings


def _means_the_same(node: Node, moved: Operator) -> bool:
    """In the opset of `moved`, whatever its operands."""
    old, new = node.operator.schema, moved.schema
    if old is None or new is None or len(old.inputs) != len(new.inputs):
        return False
    has_its_attributes = node.attributes.keys() <= moved.attribute_schemas.keys()
    return has_its_attributes and keeps_meaning(moved.kind, node.operator.opset, moved.opset)


def _changes_nothing(plan: Plan, node: Node) -> bool:
    if not isinstance(plan.rule, Restatement) or plan.subplans or len(plan.steps) != 1:
        return False
    step = plan.steps[0]
    return list(step.inputs) == plan.trace.inputs and step.call.attributes == node.attributes


def _without_omitted(source: NodeProto, operator: Operator) -> NodeProto:
    """An input or output that is written as "" at the end may be one that this opset does not have."""
    if operator.schema is None or "" not in (*source.input[-1:], *source.output[-1:]):
        return source
    proto = NodeProto.FromString(source.SerializeToString())
    for names, least in (proto.input, operator.schema.min_input), (proto.output, operator.schema.min_output):
        while len(names) > least and not names[-1]:
            names.pop()
    return proto


def _restamp(node: Node) -> None:
    """Give a node that means the same in the program's new opset that opset's operator, and its name in the dialect."""
    program = node.program
    operator = program.operator(node.operator.kind, node.operator.domain)
    if node.source is not None and operator.schema is not node.operator.schema:
        node.source = _without_omitted(node.source, operator)
    if operator.dialect_name(len(node.results)) == node.dialect_name or not node.operator.is_standard:
        node.operator = operator
        return
    result_types = [types.NONE if value is None else program.spelling(value) for value in node.outputs]
    new = Builder(node).add(operator, node.inputs, result_types, node.attributes.values(), name=node.name)
    new.source = node.source
    node.replace_with(new.results)


def replace_node(node: Node, plan: Plan, *, keeps_name: bool = False, analysis: ShapeAnalysis | None = None) -> None:
    """With `keeps_name`, the node stays the same operator under the same name."""
    program, analysis = node.program, analysis or ShapeAnalysis(node.program)
    unnamed = "" if keeps_name or not node.origin else program.names.get(node.results[0], "")
    kept = node.operator.kind if keeps_name else ""
    doc_string = Provenance(str(node), plan.rule_names).doc_string
    results = emit_plan(plan, node.inputs, Builder(node), node.name or unnamed, kept)
    for old, new in zip(node.outputs, results, strict=True):
        if old is not None and new is not None:
            analysis.replace(old, new)
            if new not in node.operands and (producer := program.producer(new)):
                producer.doc_string = doc_string
    analysis.erase_if_dead(node)


def runnable_routes(planner: Planner, planner_for: Callable[[Target], Planner]) -> Callable[[Call], Plan]:
    """The planner's route, unless only another one runs: opset 11 allows a Clip in float64, which has no kernel."""
    planners = Memo(planner_for)

    def route(call: Call) -> Plan:
        plan = planner.plan(call)
        if call.operator.kind in LOSSES:  # their forms are fixed
            return plan
        runtime = load_target("onnxruntime")
        ran = not call.operator.is_standard or runtime.objection(call) is None
        if ran and planner.opset in runtime.opsets and any(runtime.objection(x.call) for x in plan.final_steps()):
            with suppress(Refusal):
                if (other := planners[runtime].plan(call)).caveats == plan.caveats:
                    return other
        return plan

    return Memo(route).__getitem__
