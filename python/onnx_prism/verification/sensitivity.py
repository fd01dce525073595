"""Some models magnify rounding so much that no rewrite can match them. A phase or a long recurrence can do that."""

from collections.abc import Mapping

import numpy as np

from onnx_prism.model import Model
from onnx_prism.verification.comparison import Difference, Tolerance, compare
from onnx_prism.verification.evaluators import EvaluationError, evaluators_for
from onnx_prism.verification.original import Run
from prism_passes.dialect.types import FLOATS

_COMPARABLE = 0.1
"""A share of the error that was found."""


def sensitivity_notes(
    original: Model, run: Run, differences: Mapping[str, Difference], tolerance: Tolerance
) -> list[str]:
    """For the first output that differs by about as much when only the last bits of the inputs do."""
    nudged = {
        name: np.asarray(np.nextafter(x, x.dtype.type(np.inf))) for name, x in run.feeds.items() if x.dtype in FLOATS
    }
    evaluator = next((each for each in evaluators_for(original) if each.name == run.oracle), None)
    if not nudged or evaluator is None:
        return []
    try:
        outputs = evaluator({**run.feeds, **nudged})
    except EvaluationError:
        return []
    for name, found in differences.items():
        own = compare(run.outputs[name], outputs[name], tolerance.of(name))
        if found.problem and own.problem and own.largest_error >= _COMPARABLE * found.largest_error:
            moves = (
                f"the original's own '{name}' moves by {own.largest_error:.3g} when its inputs change in their last bit"
            )
            return [f"{moves}, so rounding may be the cause; if you accept that, raise --atol"]
    return []
