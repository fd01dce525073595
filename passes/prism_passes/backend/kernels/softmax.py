"""Softmax and LogSoftmax. They read the scores from memory only once."""

from dataclasses import dataclass, field

from prism_passes.analysis.shaped import Shaped, checked_axis
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Buffer, Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.class_axis import ClassAxis, Row, Task, Transform, along_axis
from prism_passes.backend.kernels.vector_math import exp, log1p
from prism_passes.backend.selection import Kernel, selects
from prism_passes.rewrite import Tensor, require


@selects("Softmax", cost=0.5)
def probabilities(device: Device, x: Tensor, *, axis: int) -> Tensor:
    require(device.processor, "its kernel is for CPUs")
    return Softmax(checked_axis(axis, x.rank), is_log=0)(x)


@selects("LogSoftmax", cost=0.5)
def log_probabilities(device: Device, x: Tensor, *, axis: int) -> Tensor:
    require(device.processor, "its kernel is for CPUs")
    return Softmax(checked_axis(axis, x.rank), is_log=1)(x)


def log_sum_exp(task: Task) -> tuple[Expr, Expr]:
    """The maximum, and the rest. The maximum's own term of 1 stays out of the sum, so a small rest keeps its digits."""
    maximum = task.maximum()

    def terms(other: Expr) -> tuple[Expr, Expr]:
        shifted = other - maximum
        is_maximum = shifted.equals(0)
        return is_maximum.select(0, exp(shifted, is_at_most_zero=True)), is_maximum.select(shifted.like(1), 0)

    below_maximum, maxima = task.sums(terms, 2)
    return maximum, log1p(below_maximum + (maxima - 1))


def store_from_probabilities(task: Task, result: Buffer, transform: Transform) -> None:
    maximum = task.maximum()

    def exponential(score: Expr) -> Expr:
        """The scale cancels. With it, a probability that is subnormal comes from an exponential that is not."""
        return exp(score - maximum, scale=score.element.bits, is_at_most_zero=True)

    if isinstance(task, Row) and result.stored == result.element:  # it can hold the exponentials meanwhile
        exponentials, total = task.store_and_sum(result, exponential)
        share = 1 / total
        exponentials.store_scores(result, lambda each, own_class: transform(each * share, own_class))
    else:
        (total,) = task.sums(lambda score: [exponential(score)], 1)
        share = 1 / total
        task.store_scores(result, lambda score, own_class: transform(exponential(score) * share, own_class))


@dataclass(frozen=True)
class Softmax(Kernel, name="softmax"):
    axis: int = field(compare=False)
    is_log: int

    def launch(self, f: FunctionBuilder, result: Shaped, x: TensorValue) -> TensorValue:
        axis, groups, sizes = along_axis(f, x.shape, self.axis, x.dtype)
        return x if x.count == 0 else dispatch(f, self, groups, sizes, [x], [result], axis)[0]

    def write(self, workgroup: Workgroup, axis: ClassAxis) -> None:
        (scores,), (result,) = workgroup.inputs, workgroup.results

        def run_task(task: Task) -> list[Expr]:
            if self.is_log:
                maximum, log_sum = log_sum_exp(task)
                task.store_scores(result, lambda score, _: (score - maximum) - log_sum)
            else:
                store_from_probabilities(task, result, lambda probability, _: probability)
            return []

        axis.run_tasks(workgroup, scores, run_task)
