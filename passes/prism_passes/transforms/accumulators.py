"""onnxruntime's InPlaceAccumulatorV2 changes an input in place. A pure graph has to return the new value instead."""

from prism_passes.dialect.annotations import UPDATED
from prism_passes.dialect.builder import with_outputs
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import BOOL, TensorType
from prism_passes.errors import ModelError
from prism_passes.rewrite.rule import MICROSOFT
from prism_passes.rewrite.target import Target

_ACCUMULATOR = "InPlaceAccumulatorV2"


def expose_accumulators(program: Program, target: Target) -> None:
    """Add the output `BUFFER.updated` for each accumulator that is to be decomposed."""
    operator = program.operator(_ACCUMULATOR, MICROSOFT)
    nodes = [node for node in program.walk() if node.operator == operator] if not target.lists(operator) else []
    for node in nodes:
        main, buffer = program.main, node.operands[0] if node.operands else None
        if node not in main.body.nodes() or buffer is None or buffer not in program.names:
            raise ModelError(node.diagnostic("its buffer cannot be returned; accumulate in the main graph"))
        name = program.names[buffer] + UPDATED
        if name in main.result_names:
            raise ModelError(node.diagnostic(f"'{name}' is an output already; accumulate into each buffer once"))
        main.add_result(with_outputs(node, [str(TensorType(BOOL, (1,))), program.spelling(buffer)]).results[1], name)
