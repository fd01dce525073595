"""Putting a planned route in the place of a node."""

from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node
from prism_passes.dialect.provenance import Provenance
from prism_passes.rewrite.emission import emit_plan
from prism_passes.rewrite.plan import Plan
from prism_passes.transforms.propagation import Knowledge


def replace_node(node: Node, plan: Plan, *, keeps_name: bool = False, knowledge: Knowledge | None = None) -> None:
    """With `keeps_name`, the node stays the same operator under the same name."""
    program, knowledge = node.program, knowledge or Knowledge(node.program)
    unnamed = "" if keeps_name or not node.origin else program.names.get(node.results[0], "")
    kept = node.operator.kind if keeps_name else ""
    doc_string = Provenance(str(node), plan.rule_names).doc_string
    results = emit_plan(plan, node.inputs, Builder(node), node.name or unnamed, kept)
    for old, new in zip(node.outputs, results, strict=True):
        if old is not None:
            knowledge.replace(old, new)
            if new not in node.operands and (producer := program.producer(new)):
                producer.doc_string = doc_string
    knowledge.forget_with_dead_producers(node)
