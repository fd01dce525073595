"""Reverse-mode differentiation: bring the nodes down to those with gradient rules, and add those in one sweep."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from prism_passes.analysis.activity import ENCODING, READING_ONLY_THE_SHAPE, active_nodes, is_discrete, varied_values
from prism_passes.analysis.propagation import ShapeAnalysis, analyze, check_shapes
from prism_passes.autodiff.codes import pick_in_floats, picks_codes
from prism_passes.autodiff.control_flow import Regions, Tape, as_loop, with_tape
from prism_passes.autodiff.embeddings import gradient_of_node
from prism_passes.autodiff.emission import Emitter
from prism_passes.dialect import types
from prism_passes.dialect.builder import with_outputs
from prism_passes.dialect.operators import CROSS_ENTROPY, NEWEST_OPSET, Operator
from prism_passes.dialect.program import Graph, Node, Program, Value
from prism_passes.errors import ModelError, NoRule, Refusal
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.plan import Plan
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.rule import Gradient, Use, gradient_for
from prism_passes.rewrite.target import Target
from prism_passes.transforms.legalize import replace_node
from prism_passes.transforms.passes import Pass

# Rules feed these with sizes and settings. One that a gradient does reach is refused by name.
_FED_WITH_SETTINGS = ("OneHot", "Range")
_TAKING_CODES = (
    *("Cast", "ConvInteger", "DequantizeLinear", "MatMulInteger"),
    *("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"),
)


@functools.lru_cache(maxsize=4096)
def _has_rule(call: Call) -> bool:
    """Whether the operator has a gradient rule that takes this call."""
    if (rule := gradient_for(call.operator)) is None:
        return False
    try:
        whole = replace(call, wanted=(True,) * max(rule.outputs or 0, len(call.wanted)))
        seeded = tuple(index == 0 for index in range(len(whole.wanted)))
        rule.trace(Use(whole, tuple(whole.result_types()), seeded, (True,) * len(call.operands)), NEWEST_OPSET)
    except Refusal:
        return False
    return True


class _Differentiable(Target):
    """The target of the calls that have a gradient rule, or need none."""

    def lists(self, operator: Operator) -> bool:
        return True

    def may_object(self, operator: Operator) -> bool:
        return True

    def objection(self, call: Call) -> str | None:
        if _has_rule(call) or call.operator.kind in (*READING_ONLY_THE_SHAPE, *_FED_WITH_SETTINGS, "Loop"):
            return None
        may_vary = any(x and x.type.dtype in types.FLOATS and not x.is_constant for x in call.operands)
        is_float = not call.operator.schema or any(x and x.dtype in types.FLOATS for x in call.result_types())
        return "has no gradient rule" if may_vary and (is_float or call.operator.kind in ENCODING) else None

    def cost(self, call: Call) -> float:
        return 1


@dataclass(frozen=True)
class Prepared:
    blockers: dict[Node, Refusal] = field(default_factory=dict)
    """Why a node could not be made differentiable."""
    tapes: dict[Node, Tape] = field(default_factory=dict)


def prepare(
    graph: Graph, ends: Callable[[], tuple[Collection[Value], Collection[Value]]], emitter: Emitter
) -> Prepared:
    """Decompose what has no gradient rule between the parameters and the results, which `ends` gives afresh."""
    program, prepared = graph.program, Prepared()
    planner = Planner(_Differentiable(), program.opsets[""], "gather")

    def decode(node: Node, varied: Collection[Value], analysis: ShapeAnalysis) -> None:
        if picks_codes(node, varied):
            pick_in_floats(node)

    def decompose(node: Node, varied: Collection[Value], analysis: ShapeAnalysis) -> None:
        if node.is_a("Scan"):
            as_loop(node, emitter)
        elif not node.region_count:
            _require_plain_numbers(node, varied)
            if not _has_rule(call := varying_call(node, varied, analysis)):
                replace_node(node, planner.plan(call), analysis=analysis)

    def complete(node: Node, varied: Collection[Value], analysis: ShapeAnalysis) -> None:
        if node.is_a("Loop"):
            prepared.tapes.update([with_tape(node, analysis, emitter)])
        else:
            complete_outputs([node])

    is_quantized = any(node.is_a(*ENCODING) for node in program.walk())
    for step in (decode, decompose, complete) if is_quantized else (decompose, complete):
        (parameters, results), analysis = ends(), analyze(program)
        varied = varied_values(graph, parameters)
        nodes = active_nodes(graph, varied, results)
        for node in nodes[::-1] if step is complete else nodes:
            try:
                if not node.erased:
                    step(node, varied, analysis)
            except Refusal as refusal:
                prepared.blockers[node] = refusal
    return prepared


def _require_plain_numbers(node: Node, varied: Collection[Value]) -> None:
    program = node.program
    coded = [x for x in node.operands if x in varied and (t := program.tensor_type(x)) and t.dtype not in types.FLOATS]
    is_rounded = node.is_a("BitCast") or (node.is_a("Cast") and is_discrete(program, node.results[0]))
    if is_rounded or (coded and not node.is_a(*_TAKING_CODES)):
        raise Refusal("it works on quantized values", "quantize the model in the QDQ format, or after training it")


def varying_call(node: Node, varied: Collection[Value], analysis: ShapeAnalysis) -> Call:
    """A parameter is a constant in the model, but a rule must not fold it away."""
    call = analysis.call(node)
    pairs = zip(call.operands, node.inputs, strict=True)
    operands = tuple(Operand(x.type) if x and value in varied else x for x, value in pairs)
    return replace(call, operands=operands)


@dataclass(frozen=True)
class AddLogProb(Pass[None], name="add-log-prob"):
    """Give each cross-entropy its log_prob output, which its gradient reads."""

    def apply(self, program: Program) -> None:
        check_shapes(program)
        complete_outputs([node for node in program.walk() if node.is_a(CROSS_ENTROPY)])


def complete_outputs(nodes: Collection[Node]) -> None:
    """Add the optional outputs that the nodes' gradient rules read."""
    for node in nodes:
        if (rule := gradient_for(node.operator)) and rule.outputs:
            _complete_outputs(node, rule.outputs)


def _complete_outputs(node: Node, count: int) -> None:
    if len(node.outputs) >= count:
        return
    try:
        spellings = list(map(str, replace(Call.of_node(node), wanted=(True,) * count).result_types()))
    except Refusal:
        return
    with_outputs(node, [node.program.spelling(node.results[0]), *spellings[1:]])


def vjp(
    graph: Graph,
    parameters: Collection[Value],
    seeds: Mapping[Value, Value],
    emitter: Emitter,
    prepared: Prepared | None = None,
) -> dict[Value, Value]:
    """The vector-Jacobian product of any region: from the gradients of some values, those of all that they reach.

    The parameters may lie outside the region.
    """
    return _Sweep(graph, parameters, emitter, prepared or Prepared()).run(seeds)


def _region_vjp(
    graph: Graph, parameters: Collection[Value], seeds: Mapping[Value, Value], emitter: Emitter
) -> dict[Value, Value]:
    return vjp(graph, parameters, seeds, emitter, prepare(graph, lambda: (parameters, seeds), emitter))


class _Sweep:
    def __init__(self, graph: Graph, parameters: Collection[Value], emitter: Emitter, prepared: Prepared) -> None:
        self._emitter, self._program = emitter, graph.program
        self._prepared = prepared
        self._analysis = analyze(self._program)
        self._varied = varied_values(graph, parameters)
        self._nodes = dict.fromkeys(graph.nodes())
        self._plans: dict[tuple[Gradient, Use], Plan] = {}
        self._gradients: dict[Value, Value] = {}

    def run(self, seeds: Mapping[Value, Value]) -> dict[Value, Value]:
        self._gradients = dict(seeds)
        for node in reversed(self._nodes):
            is_reached = any(value in self._gradients and value in self._varied for value in node.results)
            if is_reached and any(value in self._varied for value in node.values_read()):
                try:
                    self._step(node)
                except Refusal as refusal:
                    remedy = refusal.remedy or "leave out what lies before it with --wrt or --frozen"
                    raise ModelError(node.diagnostic(f"cannot be differentiated: {refusal.reason}; {remedy}")) from None
        return self._gradients

    def _step(self, node: Node) -> None:
        if node.is_a("If") or node in self._prepared.tapes:
            seeds = [self._gradients.get(value) for value in node.results]
            regions = Regions(node, seeds, self._varied, self._emitter, _region_vjp)
            for value, gradient in regions.of_if() if node.is_a("If") else regions.of_loop(self._prepared.tapes[node]):
                self._accumulate(value, gradient, f"{node.name or node.operator.kind}_grad")
            return
        _require_plain_numbers(node, self._varied)
        if (rule := gradient_of_node(node)) is None:
            if (blocker := self._prepared.blockers.get(node)) is None or isinstance(blocker, NoRule):
                raise Refusal("it has no gradient rule")
            raise Refusal(f"it has no gradient rule, and {blocker.reason}", blocker.remedy)
        outputs, inputs = self._outputs_to_read(node), node.inputs
        seeds = [None if value is None else self._gradients.get(value) for value in node.outputs]
        use = Use(
            varying_call(node, self._varied, self._analysis),
            tuple(None if value is None else self._program.tensor_type(value) for value in outputs),
            tuple(seed is not None for seed in seeds),
            tuple(value is not None and value in self._varied for value in inputs),
            self._numbered_sizes([*node.outputs, *inputs]),
        )
        if (rule, use) not in self._plans:
            self._plans[rule, use] = self._emitter.plan(rule.trace(use, self._emitter.opset))
        name = f"{node.name or node.operator.kind}_grad"
        gradients = self._emitter.write(self._plans[rule, use], [*seeds, *outputs, *inputs], name)
        for value, gradient in zip(inputs, gradients, strict=True):
            if value is not None and gradient is not None:
                self._accumulate(value, gradient, name)

    def _accumulate(self, value: Value, gradient: Value, name: str) -> None:
        if value in self._gradients:
            (gradient,) = self._emitter.apply(operator.add, [self._gradients[value], gradient], name)
        self._gradients[value] = gradient

    def _numbered_sizes(self, values: Sequence[Value | None]) -> tuple[tuple[int, ...], ...]:
        """Numbered afresh for each node, so that equal layers share a plan."""
        numbers: dict[object, int] = {}
        named = [x.shape if x else () for x in map(self._analysis.shaped, values)]
        return tuple(tuple(numbers.setdefault(name, len(numbers)) for name in names) for names in named)

    def _outputs_to_read(self, node: Node) -> list[Value | None]:
        """Attention turns the NaN of a fully masked row into 0. The softmax's gradient has to read that 0."""
        y = node.results[0]
        for user in self._program.users(y) if node.is_a("Softmax") else ():
            if user.is_a("Where") and _is_zero_for_nan(self._program, user, y):
                others = [x for x in self._program.users(y) if x in self._nodes and x is not user]
                if all(other.is_a("IsNaN", "Shape") for other in others):
                    return [user.results[0]]
        return node.outputs


def _is_zero_for_nan(program: Program, where: Node, y: Value) -> bool:
    condition, zero, kept = where.operands
    test, constant = program.producer(condition), program.constant(zero)
    if test is None or constant is None or constant.size != 1 or constant.any():
        return False
    return test.is_a("IsNaN") and test.operands[0] == kept == y and where.results[0].type == y.type
