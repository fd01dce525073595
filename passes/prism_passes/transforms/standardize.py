"""Between ONNX and onnx-mlir's text, which has operators of its own, mixes opsets, and types every value."""

from dataclasses import dataclass, replace

from prism_passes.analysis.propagation import ShapeAnalysis, analyze
from prism_passes.dialect import operators, types
from prism_passes.dialect.program import Program
from prism_passes.errors import Diagnostic, Refusal
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.rule import require, try_rule
from prism_passes.rewrite.target import Without
from prism_passes.rules.onnx_mlir import rules_for_extra
from prism_passes.transforms.legalize import Legalizer, replace_node
from prism_passes.transforms.local_functions import InlineFunctions
from prism_passes.transforms.passes import Pass

_FIRST_OPSET_WITH_BOOL_MASKS = 10
_DEPRECATED = ("Scatter", "Upsample")
_WITHOUT_EFFECT = ("onnx.DimGroup", "onnx.PrintSignature")


@dataclass(frozen=True)
class Standardize(Pass[None], name="standardize"):
    """Write onnx-mlir's own operators, and those of other opsets, as the standard does."""

    def apply(self, program: Program) -> None:
        program.warnings += [replace(obstacle, severity="warning") for obstacle in standardize(program)]


def standardize(program: Program) -> list[Diagnostic]:
    """Returns what has to stay as it is, and so keeps the program from being ONNX."""
    obstacles, extras, is_mixed = [], [], False
    for node in list(program.walk()):
        if node.dialect_name in _WITHOUT_EFFECT and not node.results:
            node.erase()
        elif node.dialect_name in operators.EXTRAS:
            extras.append(node)
        elif any(types.without_layout(x) != x for x in map(program.spelling, (*node.operands, *node.results))):
            obstacles.append(node.diagnostic("ONNX has no layouts; take onnx-mlir's text from --EmitONNXBasic"))
        else:
            is_mixed |= node.operator.schema is not program.operator(node.operator.kind, node.operator.domain).schema
    for function in program.functions:
        ports = map(program.spelling, (*function.body.arguments, *function.body.results))
        if (end := function.body.terminator) and types.NONE in ports and not function.defines:
            obstacles.append(end.diagnostic("a model cannot take or return a value of type none"))
    deprecated = [kind for kind in _DEPRECATED if (schema := program.operator(kind).schema) and schema.deprecated]
    if not extras and not is_mixed and not any(node.is_a(*deprecated) for node in program.walk()):
        return obstacles
    analyze(program)
    opset = program.opsets[""]
    planner = Planner(Without(deprecated), opset)
    for node in (node for node in extras if not node.erased):
        try:
            require(
                rules := rules_for_extra(node),
                "this operator is internal to onnx-mlir",
                "take its text from --EmitONNXBasic",
            )
            (rule,) = rules
            replace_node(node, planner.follow(rule, try_rule(rule, Call.of_node(node), opset)))
        except Refusal as refusal:
            obstacles.append(node.diagnostic(f"cannot be written in ONNX: {refusal}"))
    legalizer = Legalizer(planner, ShapeAnalysis(program))
    findings = legalizer.survey()
    problem = f"cannot be written in opset {opset}, which other operators need"
    obstacles += [finding.node.diagnostic(f"{problem}: {finding.blocker}") for finding in findings if finding.blocker]
    legalizer.apply([finding for finding in findings if not finding.blocker])
    return obstacles


def prepare_for_text(program: Program) -> None:
    """As onnx-mlir's importer does: it has no local functions, and no values of unknown type."""
    InlineFunctions().apply(program)
    if any(program.spelling(value) == types.UNKNOWN for node in program.walk() for value in node.results):
        analyze(program)
    for node in program.walk() if program.opsets.get("", 1) < _FIRST_OPSET_WITH_BOOL_MASKS else ():
        if node.is_a("Dropout") and not program.is_used(node.results[-1]):
            program.set_type(node.results[-1], types.NONE)
