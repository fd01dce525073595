"""Putting one operator in the place of several, where a kernel computes them together."""

from onnx import helper

from prism_passes.dialect import operators, types
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.kernels.matmul import MOST_ROWS_PER_WORKGROUP
from prism_passes.lowering.registry import FUSED_DOMAIN
from prism_passes.rules.loss import LOSSES
from prism_passes.training.blocked_loss import block_logits
from prism_passes.training.softmax_error import softmax_errors
from prism_passes.transforms.canonicalize import erase_with_dead_producers

_FEWEST_CLASSES_WORTH_BLOCKS = 8192


def reads_scores(node: Node) -> bool:
    """Whether a kernel alone reads the node's first input, which then needs no alignment."""
    return node.is_a(*LOSSES) or node.operator.domain == FUSED_DOMAIN


def fuse_for_kernels(program: Program, *, blocks_logits: bool) -> None:
    if blocks_logits:
        block_logits(program, MOST_ROWS_PER_WORKGROUP, _FEWEST_CLASSES_WORTH_BLOCKS)
    for error in softmax_errors(program):
        (old,) = error.root.results
        result = program.tensor_type(old)
        assert result is not None
        options = {"to": types.code_of(result.dtype), "is_one_hot": int(error.is_one_hot)}
        fused = Builder(error.root).add(
            operators.operator("SoftmaxError", FUSED_DOMAIN, 1),
            [error.scores, error.index, error.scale, error.ignored],
            [str(result)],
            map(helper.make_attribute, options, options.values()),
            name=error.root.name,
        )
        program.replace(old, fused.results[0])
        erase_with_dead_producers(error.root)
