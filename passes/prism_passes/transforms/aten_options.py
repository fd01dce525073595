"""Keeping the options of ATen operators that matter only to training."""

from prism_passes.dialect.annotations import PADDING_IDX, SCALE_GRAD_BY_FREQ, annotate
from prism_passes.dialect.program import Program
from prism_passes.rewrite.rule import ATEN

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
