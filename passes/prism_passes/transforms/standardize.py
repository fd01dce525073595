"""Between ONNX and onnx-mlir's text, which has operators of its own, mixes opsets, and types every value."""

from collections.abc import Callable, Sequence
from typing import Any

from prism_passes.dialect import operators, types
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import Diagnostic, Refusal
from prism_passes.rewrite.binding import PrivateBinding
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.rule import Rule, try_rule
from prism_passes.rewrite.target import Without
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.onnxruntime.normalization import standard_rms_norm
from prism_passes.transforms.legalize import Legalizer, replace_node
from prism_passes.transforms.local_functions import inline_functions
from prism_passes.transforms.propagation import Knowledge
from prism_passes.transforms.shape_inference import infer_shapes

_FIRST_OPSET_WITH_BOOL_MASKS = 10
_DEPRECATED = ("Scatter", "Upsample")
_WITHOUT_EFFECT = ("onnx.DimGroup", "onnx.PrintSignature")


def _dim(x: Tensor, *, axis: int = 0) -> Tensor:
    return op.Gather(op.Shape(x), [axis])


def _concat_shape_transpose(
    *parts: Tensor, axis: int, start: int = 0, end: int | None = None, perm: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    whole = op.Concat(*parts, axis=axis)
    return op.Shape(whole, start=start, end=end), op.Transpose(whole, perm=perm)


def _rms_layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor | None]:
    y, inverse = standard_rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type, wanted=wanted)
    return y if bias is None else y + bias, inverse


_MEANINGS: dict[str, Callable[..., Any]] = {
    "onnx.ConcatShapeTranspose": _concat_shape_transpose,
    "onnx.Dim": _dim,
    "onnx.RMSLayerNormalization": _rms_layer_norm,
}


def _rule(node: Node) -> Rule:
    """These are not registered: no ONNX model holds them."""
    if node.dialect_name not in _MEANINGS:
        raise Refusal("this operator is internal to onnx-mlir; take its text from --EmitONNXBasic")
    return Rule(node.operator.kind, ("",), PrivateBinding(_MEANINGS[node.dialect_name]), False, None, None)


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
        end = function.body.terminator
        if (
            end
            and types.NONE in map(program.spelling, (*function.body.arguments, *end.operands))
            and not function.defines
        ):
            obstacles.append(end.diagnostic("a model cannot take or return a value of type none"))
    deprecated = [kind for kind in _DEPRECATED if (schema := program.operator(kind).schema) and schema.deprecated]
    if not extras and not is_mixed and not any(node.is_a(*deprecated) for node in program.walk()):
        return obstacles
    infer_shapes_past_extras(program)
    opset, target = program.opsets[""], Without(deprecated)
    planner = Planner(target, opset)
    for node in (node for node in extras if not node.erased):
        try:
            rule = _rule(node)
            replace_node(node, planner.follow(rule, try_rule(rule, Call.of_node(node), opset)))
        except Refusal as refusal:
            obstacles.append(node.diagnostic(f"cannot be written in ONNX: {refusal}"))
    legalizer = Legalizer(program, target, planner, opset, Knowledge(program))
    findings = legalizer.survey()
    problem = f"cannot be written in opset {opset}, which other operators need"
    obstacles += [finding.node.diagnostic(f"{problem}: {finding.blocker}") for finding in findings if finding.blocker]
    legalizer.apply([finding for finding in findings if not finding.blocker])
    return obstacles


def prepare_for_text(program: Program) -> None:
    """As onnx-mlir's importer does: it has no local functions, and no values of unknown type."""
    inline_functions(program)

    def has_unknown_types() -> bool:
        return any(program.spelling(value) == types.UNKNOWN for node in program.walk() for value in node.results)

    if has_unknown_types():
        infer_shapes(program)
    if has_unknown_types():
        _learn_types(program)
    for node in program.walk() if program.opsets.get("", 1) < _FIRST_OPSET_WITH_BOOL_MASKS else ():
        if node.is_a("Dropout") and not program.is_used(node.results[-1]):
            program.set_type(node.results[-1], types.NONE)


def infer_shapes_past_extras(program: Program, *, strict: bool = False) -> None:
    """ONNX's inference knows nothing of onnx-mlir's own operators."""
    infer_shapes(program, strict=strict)
    if any(node.dialect_name in _MEANINGS for node in program.walk()):
        _learn_types(program)


def _learn_types(program: Program) -> None:
    knowledge = Knowledge(program)
    for node in program.walk():
        if node.dialect_name not in _MEANINGS:
            knowledge.learn(node)
            continue
        try:
            outputs = try_rule(_rule(node), Call.of_node(node), operators.NEWEST_OPSET).outputs
        except Refusal:
            continue
        for result, output in zip(node.results, outputs, strict=False):
            knowledge.refine(result, None if output is None else output.type)
