"""FlexAttention with subgraphs, which no rule can see, is opened up before the rules run."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder, inline_region
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.emission import emit_plan
from prism_passes.rewrite.planner import Plan, Planner
from prism_passes.rewrite.target import Target
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rewrite.trace import Trace
from prism_passes.rules.layers.flex_attention import probabilities_of, scores_of, weighted_values
from prism_passes.transforms.canonicalize import erase_with_dead_producers


@dataclass(frozen=True)
class _Stage:
    function: Callable[..., Tensor]

    def trace(self, call: Call, opset: int) -> Trace:
        with Trace(opset, call.operands).active() as trace:
            trace.outputs = [self.function(*trace.inputs)]
        return trace


def open_flex_attention(program: Program, target: Target, planner: Planner) -> None:
    """The planner is one that takes every operator of the program's opset."""
    for node in list(program.walk()):
        if node.operator.kind == "FlexAttention" and node.regions and not target.lists(node.operator):
            with contextlib.suppress(Refusal):  # it stays, and is reported with whatever else has no route
                _open(node, planner)


def _open(node: Node, planner: Planner) -> None:
    program, builder = node.program, Builder(node)
    known = [program.tensor_type(value) for value in node.operands]
    query_type, key_type, value_type = (Operand(each) if each else None for each in known)
    if None in known:
        raise Refusal("the types of its inputs are unknown")

    def planned(function: Callable[..., Tensor], *operands: Operand | None) -> Plan:
        stage, call = _Stage(function), Call.of(node.operator, [], operands, [True])
        return planner.follow(stage, stage.trace(call, program.opsets[""]))

    def modified(plan: Plan, region: str, *inputs: Value | None) -> Value:
        (result,) = emit_plan(plan, inputs, builder, node.name)
        assert result is not None
        return inline_region(node.regions[region], [result], builder)[0] if region in node.regions else result

    settings = node.attribute("scale"), node.attribute("softmax_precision")
    first = planned(lambda query, key: scores_of(query, key, *settings), query_type, key_type)
    (scores_type,) = (Operand(x.type) for x in first.trace.outputs if x is not None)
    second, third = planned(probabilities_of, scores_type), planned(weighted_values, scores_type, value_type)
    query, key, value = node.operands
    probabilities = modified(second, "prob_mod", modified(first, "score_mod", query, key))
    program.replace(node.results[0], modified(third, "", probabilities, value))
    erase_with_dead_producers(node)
