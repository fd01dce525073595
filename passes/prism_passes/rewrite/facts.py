"""What a trace's tensors are known to hold beyond their types, as the planner walks through its steps."""

import math
from collections import Counter
from dataclasses import replace

from prism_passes import limits
from prism_passes.dialect.types import BOOL, INT32, INT64
from prism_passes.rewrite import ranges
from prism_passes.rewrite.call import LOOK_UPS, Bounds, Call
from prism_passes.rewrite.folding import FOLDABLE
from prism_passes.rewrite.tensor import Step, Tensor
from prism_passes.rewrite.trace import Trace


class TraceFacts:
    def __init__(self, trace: Trace, call: Call | None) -> None:
        """The trace replaces the call."""
        ports = [*trace.inputs, *trace.outputs]
        self._bounds: dict[Tensor | None, Bounds | None] = dict(zip(ports, call.bounds if call else (), strict=False))
        self._folded: set[Tensor | None] = set()
        self._tables = Counter(step.inputs[0] for step in trace.live_steps() if _is_look_up(step))
        self._has_shared_table = any(x and x.is_shared_table for x in (call.operands if call else ()))

    def call_of(self, step: Step) -> Call:
        """With the bounds of its integers, and with what will be folded as constants."""
        call = step.call
        if not self._folded.isdisjoint(step.inputs):
            pairs = zip(call.operands, step.inputs, strict=True)
            call = replace(
                call, operands=tuple(replace(a, is_constant=True) if a and x in self._folded else a for a, x in pairs)
            )
        if _is_look_up(step) and (table := call.operands[0]) and self._folded.isdisjoint(step.inputs):
            is_shared = self._has_shared_table or self._tables[step.inputs[0]] > 1
            call = replace(call, operands=(replace(table, is_shared_table=is_shared), *call.operands[1:]))
        if not any(x is not None and x.dtype.kind in "iu" for x in (*step.inputs, *step.outputs)):
            return call
        given = [
            self._bounds.get(x) if x is None or x.constant is None else ranges.of_array(x.constant) for x in step.inputs
        ]
        call = ranges.with_bounds(call, given, list(map(self._bounds.get, step.outputs)))
        self._bounds.update(zip(step.outputs, call.bounds[len(given) :], strict=False))
        return call

    def folds(self, step: Step) -> bool:
        """Whether it is arithmetic on constant indices that the rule could not see. It is folded once it is written."""
        tensors = [x for x in (*step.inputs, *step.outputs) if x is not None]
        does = (
            str(step.call.operator) in FOLDABLE
            and all(x is None or x.is_constant or x in self._folded for x in step.inputs)
            and all(x.dtype in (BOOL, INT32, INT64) and x.type.is_static for x in tensors)
            and all(math.prod(size or 0 for size in x.type.shape or ()) <= limits.LARGEST_FOLDED_VALUE for x in tensors)
        )
        self._folded.update(step.outputs if does else ())
        return does


def _is_look_up(step: Step) -> bool:
    """Of a computed table, at computed indices."""
    return str(step.call.operator) in LOOK_UPS and not any(x is None or x.is_constant for x in step.inputs)
