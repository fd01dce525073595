"""FlexAttention with subgraphs, which no rule can see, is opened up before the rules run."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from prism_passes.analysis.propagation import analyze
from prism_passes.dialect.builder import Builder, inline_region
from prism_passes.dialect.operators import ROOMY_OPSET
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.errors import Refusal
from prism_passes.rewrite import Tensor
from prism_passes.rewrite.call import Operand
from prism_passes.rewrite.plan import Plan, emit_plan
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.target import EVERYTHING, Target
from prism_passes.rewrite.trace import Trace
from prism_passes.rules.layers.attention import probabilities_of, scores_of, weighted_values
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class OpenFlexAttention(Pass[None], name="open-flex-attention"):
    """Write out each FlexAttention that has subgraphs, which no rule can see."""

    target: Target | None = None
    """It may keep them."""

    def apply(self, program: Program) -> None:
        planner = Planner(EVERYTHING, program.opsets.get("", ROOMY_OPSET))
        for node in list(program.walk()):
            if (
                node.operator.kind == "FlexAttention"
                and node.regions
                and not (self.target and self.target.lists(node.operator))
            ):
                analyze(program)
                with contextlib.suppress(Refusal):  # it stays, and is reported with whatever else has no route
                    _open(node, planner)


def _open(node: Node, planner: Planner) -> None:
    program, builder = node.program, Builder(node)
    known = [program.tensor_type(value) for value in node.operands]
    query_type, key_type, value_type = (Operand(each) if each else None for each in known)
    if None in known:
        raise Refusal("the types of its inputs are unknown")

    def planned(function: Callable[..., Tensor], *operands: Operand | None) -> Plan:
        return planner.route(Trace.of_formula(function, operands, planner.opset))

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
    node.supersede(modified(third, "", probabilities, value))
