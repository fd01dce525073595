"""Putting one operator in the place of several, where a kernel computes them together."""

from collections.abc import Sequence

from onnx import helper

from prism_passes.dialect import operators, types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.program import Program
from prism_passes.kernels.matmul import MOST_ROWS_PER_WORKGROUP
from prism_passes.lowering.registry import FUSED_DOMAIN
from prism_passes.rules.loss import LOSSES
from prism_passes.training.blocked_loss import block_logits
from prism_passes.training.softmax_error import softmax_errors
from prism_passes.transforms.canonicalize import erase_with_dead_producers

_FEWEST_CLASSES_WORTH_BLOCKS = 8192
_SOFTMAX_ERROR = operators.operator("SoftmaxError", FUSED_DOMAIN, 1)
_ADD_AND_CLIP = operators.operator("AddAndClip", FUSED_DOMAIN, 1)


def reads_scores(node: Node) -> bool:
    """Whether a kernel alone reads the node's first input, which then needs no alignment."""
    return node.is_a(*LOSSES) or node.operator == _SOFTMAX_ERROR


def fuse_for_kernels(program: Program, *, blocks_logits: bool) -> None:
    if blocks_logits:
        block_logits(program, MOST_ROWS_PER_WORKGROUP, _FEWEST_CLASSES_WORTH_BLOCKS)
    for error in softmax_errors(program):
        result = program.tensor_type(error.root.results[0])
        assert result is not None
        inputs = [error.scores, error.index, error.scale, error.ignored]
        _replace(error.root, _SOFTMAX_ERROR, inputs, to=types.code_of(result.dtype), is_one_hot=int(error.is_one_hot))
    for conv in [node for node in program.main.body.nodes() if node.is_a("Conv", "ConvTranspose")]:
        _fuse_epilogue(conv)


def _fuse_epilogue(conv: Node) -> None:
    """A residual Add, a Relu or a Clip, or the Add and then one of the others."""
    (total,), addend, last = conv.results, None, conv
    if add := _only_reader(conv, "Add"):
        first, second = add.operands
        addend, last = second if first == total else first, add
    if (clip := _only_reader(last, "Relu", "Clip")) and _clips(clip, last):
        low, high = [*clip.inputs, None, None][1:3]
        _replace(clip, _ADD_AND_CLIP, [total, addend, low, high], is_relu=int(clip.is_a("Relu")))
    elif add:
        _replace(add, _ADD_AND_CLIP, [total, addend], is_relu=0)


def _clips(clip: Node, source: Node) -> bool:
    """Before opset 11 the bounds are attributes, which have defaults."""
    return clip.operands[0] == source.results[0] and not clip.operator.attribute_schemas


def _only_reader(node: Node, *kinds: str) -> Node | None:
    match node.program.users(node.results[0]):
        case [reader] if reader.is_a(*kinds) and reader.operation.parent == node.operation.parent:
            return reader
    return None


def _replace(root: Node, operator: Operator, inputs: Sequence[Value | None], **options: int) -> None:
    (old,) = root.results
    attributes = map(helper.make_attribute, options, options.values())
    fused = Builder(root).add(operator, inputs, [root.program.spelling(old)], attributes, name=root.name)
    root.program.replace(old, fused.results[0])
    erase_with_dead_producers(root)
