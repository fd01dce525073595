"""The gradient of the cross-entropy, which reads the scores only once. Its guard is a fusion, in rules/loss."""

from dataclasses import dataclass

import numpy as np

from prism_passes.analysis import Constraints, Shaped
from prism_passes.backend.codegen.expressions import INDEX, Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit import views
from prism_passes.backend.emit.broadcasting import broadcast_to, elementwise
from prism_passes.backend.emit.folds import forbid, from_the_front, is_outside
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.kernels.class_axis import ClassAxis, Row, Task, along_axis
from prism_passes.backend.kernels.softmax import store_from_probabilities
from prism_passes.backend.selection import Kernel
from prism_passes.dialect import types


@dataclass(frozen=True)
class CrossEntropyGradient(Kernel, name="cross_entropy_gradient"):
    """(softmax - one-hot) * scale, and zeros at an ignored position, whose row is not read."""

    to: int
    is_one_hot: int
    """Only then may an index lie outside the classes."""

    def infer(self, c: Constraints, scores: Shaped, *per_position: Shaped) -> Shaped:
        return Shaped(types.dtype_of(self.to), scores.shape)

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        scores, index, scale, *ignored = inputs
        if scores.count == 0:
            return f.empty(result.dtype, result.shape)
        positions, classes = [scores.shape[0], 1, *scores.shape[2:]], f.scalar(scores.shape[1])

        def class_of(label: Expr) -> Expr:
            label = label.to(INDEX)
            return is_outside(label, classes).select(-1, from_the_front(label, classes))

        if self.is_one_hot:
            index = views.reshape(f, index, [*index.shape[:1], 1, *index.shape[1:]])
        else:
            forbid(f, index, lambda label: is_outside(label.to(INDEX), classes), "an index is outside its axis")
        per_position = [
            elementwise(f, types.INT32, class_of, index, shape=positions),
            broadcast_to(f, scale, positions, types.widened(scores.dtype)),
            broadcast_to(f, ignored[0] if ignored else f.known(np.array(False)), positions, np.dtype(np.int8)),
        ]
        for x in index, *per_position:
            f.require_shape(
                x.shape, positions, "the gradient of a loss needs one label and one scale for each position"
            )
        axis, groups, sizes = along_axis(f, scores.shape, 1, scores.dtype)
        return dispatch(f, self, groups, sizes, [scores, *per_position], [result], axis)[0]

    def write(self, workgroup: Workgroup, axis: ClassAxis) -> None:
        (scores, labels, scales, flags), (result,) = workgroup.inputs, workgroup.results

        def run_task(task: Task) -> list[Expr]:
            label, scale = task.load_own(labels), task.load_own(scales)
            is_ignored = task.load_own(flags).differs(0)

            def error(probability: Expr, own_class: Expr) -> Expr:
                scaled = own_class.equals(label).select(probability - 1, probability) * scale
                return scaled if isinstance(task, Row) else is_ignored.select(0, scaled)

            def store() -> None:
                store_from_probabilities(task, result, error)

            if isinstance(task, Row):
                task.code.when(is_ignored, lambda: task.store_scores(result, lambda score, _: score.like(0)), store)
            else:
                store()
            return []

        axis.run_tasks(workgroup, scores, run_task)
