"""What the operators of onnxruntime-training do besides computing their results."""

from dataclasses import dataclass

from prism_passes.dialect.annotations import PADDING_IDX, SCALE_GRAD_BY_FREQ, UPDATED, annotate
from prism_passes.dialect.builder import with_outputs
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import BOOL, TensorType
from prism_passes.errors import ModelError
from prism_passes.rewrite.rule import ATEN, MICROSOFT
from prism_passes.transforms.passes import Pass

ACCUMULATOR = "InPlaceAccumulatorV2"


@dataclass(frozen=True)
class ExposeAccumulators(Pass[None], name="expose-accumulators"):
    """Return as `BUFFER.updated` what onnxruntime's InPlaceAccumulatorV2 changes in place."""

    def apply(self, program: Program) -> None:
        operator = program.operator(ACCUMULATOR, MICROSOFT)
        nodes = [node for node in program.walk() if node.operator == operator]
        for node in nodes:
            main, buffer = program.main, node.operands[0] if node.operands else None
            if node not in main.body.nodes() or buffer is None or buffer not in program.names:
                raise ModelError(node.diagnostic("its buffer cannot be returned; accumulate in the main graph"))
            name = program.names[buffer] + UPDATED
            if name in main.result_names:
                raise ModelError(node.diagnostic(f"'{name}' is an output already; accumulate into each buffer once"))
            main.add_result(
                with_outputs(node, [str(TensorType(BOOL, (1,))), program.spelling(buffer)]).results[1], name
            )


_UNSET = {PADDING_IDX: -1, SCALE_GRAD_BY_FREQ: 0}


def note_aten_options(program: Program) -> None:
    """onnxruntime's ATen embedding has them as inputs, which the Gather that replaces it lacks."""
    for node in program.walk() if ATEN in program.opsets else ():
        if node.operator.domain != ATEN or node.attribute("operator") not in ("embedding", "aten::embedding"):
            continue
        for key, value in zip(_UNSET, node.inputs[2:], strict=False):
            array = None if value is None else program.constant(value)
            if value is not None and (array is None or array.size != 1):
                annotate(node, key, "given at run time")
            elif array is not None and array.item() > _UNSET[key]:
                annotate(node, key, str(int(array.item())))
