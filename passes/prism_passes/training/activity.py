"""Which nodes lie between the parameters and the result, and bringing those down to operators with gradients."""

import functools
from collections.abc import Collection
from dataclasses import replace

from prism_passes.dialect import types
from prism_passes.dialect.annotations import is_stop
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import with_outputs
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import NEWEST_OPSET, Operator
from prism_passes.dialect.program import Program
from prism_passes.dialect.provenance import replaced_operator
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.gradient import Use, gradient_for
from prism_passes.rewrite.planner import Planner
from prism_passes.rules.loss import CROSS_ENTROPY
from prism_passes.transforms.propagation import Knowledge
from prism_passes.transforms.replacement import replace_node

# Their integers stand for real numbers, so the gradient does not simply end there.
_ENCODING = ("BitCast", "DynamicQuantizeLinear", "QuantizeLinear")
_READING_ONLY_THE_SHAPE = ("EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size")
# Rules feed these with sizes and settings. One that a gradient does reach is refused by name.
_FED_WITH_SETTINGS = ("OneHot", "Range")


def _is_discrete(program: Program, value: Value) -> bool:
    tensor = program.tensor_type(value)
    return tensor is not None and "float" not in tensor.dtype.name and tensor.dtype.kind != "c"


def _is_encoding(node: Node) -> bool:
    return node.is_a(*_ENCODING) or replaced_operator(node) == "QuantizeLinear"


def varied_values(program: Program, parameters: Collection[Value]) -> set[Value]:
    """The values that change smoothly with the parameters."""
    varied = set(parameters)
    for node in program.main.body.nodes():
        sources = [value for value in node.values_read() if value in varied]
        if sources and not is_stop(node) and not node.is_a(*_READING_ONLY_THE_SHAPE):
            is_encoded = _is_encoding(node) or any(_is_discrete(program, value) for value in sources)
            varied.update(x for x in node.outputs if x is not None and (is_encoded or not _is_discrete(program, x)))
    return varied


def active_nodes(program: Program, parameters: Collection[Value], result: Value) -> list[Node]:
    varied, needed, active = varied_values(program, parameters), {result}, []
    for node in reversed(program.main.body.nodes()):
        if any(value in needed and value in varied for value in node.results):
            sources = [value for value in node.values_read() if value in varied]
            needed.update(sources)
            if sources:
                active.append(node)
    return active[::-1]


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


class _Differentiable:
    """The target of the calls that have a gradient rule, or need none."""

    def lists(self, operator: Operator) -> bool:
        return True

    def may_object(self, operator: Operator) -> bool:
        return True

    def objection(self, call: Call) -> str | None:
        if _has_rule(call) or call.operator.kind in (*_READING_ONLY_THE_SHAPE, *_FED_WITH_SETTINGS):
            return None
        if call.operator.kind == "Loop":  # its body may read what varies, whatever its operands
            return "has no gradient rule"
        may_vary = any(x and x.type.dtype in types.FLOATS and not x.is_constant for x in call.operands)
        is_float = not call.operator.schema or any(x and x.dtype in types.FLOATS for x in call.result_types())
        return "has no gradient rule" if may_vary and (is_float or call.operator.kind in _ENCODING) else None

    def cost(self, call: Call) -> float:
        return 1


def make_differentiable(
    program: Program, nodes: Collection[Node], varied: Collection[Value], knowledge: Knowledge
) -> dict[Node, str]:
    """Decompose the nodes that have no gradient rule. Returns why, for those that have to stay."""
    planner, blockers = Planner(_Differentiable(), program.opsets[""], "gather"), {}
    for node in nodes:
        if node.erased:
            continue
        try:
            if node.is_a(*_ENCODING) or any(_is_discrete(program, x) for x in node.operands if x in varied):
                raise Refusal("it works on quantized values; differentiate the model before it is quantized")
            if not _has_rule(call := varying_call(node, varied, knowledge)):
                replace_node(node, planner.plan(call), knowledge=knowledge)
        except Refusal as refusal:
            blockers[node] = str(refusal)
    return blockers


def varying_call(node: Node, varied: Collection[Value], knowledge: Knowledge) -> Call:
    """A parameter is a constant in the model, but a rule must not fold it away."""
    call = knowledge.call(node)
    pairs = zip(call.operands, node.inputs, strict=True)
    operands = tuple(Operand(x.type) if x and value in varied else x for x, value in pairs)
    return replace(call, operands=operands)


def add_log_prob(program: Program) -> None:
    """Give each cross-entropy the log_prob output, which its gradient reads."""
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
