"""Formulas in the spelling that a toolchain wants: it may fuse only one, or get another wrong."""

from dataclasses import dataclass

from prism_passes.analysis.propagation import analyze
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.rewrite import Tensor
from prism_passes.rewrite.plan import emit_plan
from prism_passes.rewrite.planner import Planner, spelled
from prism_passes.rewrite.target import EVERYTHING, Target
from prism_passes.transforms.fuse import first_opset, fused_call, occurrences, onnx_fusions
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class Respell(Pass[None]):
    """Write each formula that the target has spellings for in the first of them, unless it is in one already."""

    target: Target
    name = "respell"

    def apply(self, program: Program) -> None:
        opset = program.opsets.get("", 1)
        fusions = [each for each in onnx_fusions() if not each.is_literal and self.target.spellings(each.kind)]
        for occurrence in reversed(occurrences(analyze(program), fusions)) if fusions else ():
            root, call = occurrence.root, fused_call(occurrence, max(opset, first_opset(occurrence)))
            traces = [trace for _, trace in spelled(call, self.target, opset)]
            types = {program.tensor_type(x) for x in (*occurrence.inputs, root.results[0])}
            if not traces or len(types) > 1:
                continue
            if not any(nodes := [_nodes_of(trace.outputs[0], root.results[0], program) for trace in traces]):
                plan = Planner(EVERYTHING, opset).route(traces[0])
                (result,) = emit_plan(plan, occurrence.inputs, Builder(root), root.name)
                assert result is not None
                root.supersede(result)
                nodes = [_nodes_of(traces[0].outputs[0], result, program)]
                program.statistics[self.name] += 1
            program.fused_by_target.update(next(filter(None, nodes), ()))


def _nodes_of(tensor: Tensor | None, value: Value, program: Program) -> list[Node] | None:
    """Those that compute the value as a trace does the tensor, operand for operand. A fusion has checked the rest."""
    if tensor is None or tensor.step is None or tensor.constant is not None:
        is_constant = program.constant(value) is not None
        return [] if tensor is None or is_constant == (tensor.constant is not None) else None
    node = program.producer(value)
    if node is None or not node.is_a(tensor.step.call.operator.kind) or len(node.operands) != len(tensor.step.inputs):
        return None
    parts = [_nodes_of(x, operand, program) for x, operand in zip(tensor.step.inputs, node.operands, strict=True)]
    return None if None in parts else [node, *(each for part in parts for each in part or ())]
