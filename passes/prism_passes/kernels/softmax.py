"""Softmax, LogSoftmax and the gradient of the cross-entropy. They read the scores from memory only once."""

from dataclasses import dataclass

import numpy as np

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.kernels.buffer import Buffer
from prism_passes.kernels.class_axis import ClassAxis, Row, Task, Transform
from prism_passes.kernels.executable import Workgroup
from prism_passes.kernels.vector_math import exp, log1p


def log_sum_exp(task: Task) -> tuple[Scalar, Scalar]:
    """The maximum, and the rest. The maximum's own term of 1 stays out of the sum, so a small rest keeps its digits."""
    maximum = task.maximum()

    def terms(other: Scalar) -> tuple[Scalar, Scalar]:
        shifted = other - maximum
        is_maximum = shifted.equals(0)
        return is_maximum.select(0, exp(shifted)), is_maximum.select(shifted.like(1), 0)

    below_maximum, maxima = task.sums(terms, 2)
    return maximum, log1p(below_maximum + (maxima - 1))


def _store_from_probabilities(task: Task, result: Buffer, transform: Transform) -> None:
    maximum = task.maximum()

    def exponential(score: Scalar) -> Scalar:
        """The scale cancels. With it, a probability that is subnormal comes from an exponential that is not."""
        return exp(score - maximum, scale=score.element.bits)

    if isinstance(task, Row) and result.stored == result.element:  # it can hold the exponentials meanwhile
        exponentials, total = task.store_and_sum(result, exponential)
        share = 1 / total
        exponentials.store_scores(result, lambda each, own_class: transform(each * share, own_class))
    else:
        (total,) = task.sums(lambda score: [exponential(score)], 1)
        share = 1 / total
        task.store_scores(result, lambda score, own_class: transform(exponential(score) * share, own_class))


@dataclass(frozen=True)
class SoftmaxKernel:
    """Buffers: the scores; the result."""

    dtype: DType
    axis: ClassAxis
    is_log: bool

    @property
    def name(self) -> str:
        return "log_softmax" if self.is_log else "softmax"

    def write(self, workgroup: Workgroup) -> None:
        scores, result = workgroup.next_buffer(self.dtype), workgroup.next_buffer(self.dtype)

        def run_task(task: Task) -> list[Scalar]:
            if self.is_log:
                maximum, log_sum = log_sum_exp(task)
                task.store_scores(result, lambda score, _: (score - maximum) - log_sum)
            else:
                _store_from_probabilities(task, result, lambda probability, _: probability)
            return []

        self.axis.run_tasks(workgroup, scores, run_task)


@dataclass(frozen=True)
class SoftmaxErrorKernel:
    """(softmax - one-hot) * scale, and zeros at an ignored position, whose row is not read.

    Buffers: the scores; for each position its label, scale, and whether it is ignored; the result.
    """

    dtype: DType
    result_dtype: DType
    axis: ClassAxis
    name = "cross_entropy_gradient"

    def write(self, workgroup: Workgroup) -> None:
        dtypes = self.dtype, types.INT32, types.widened(self.dtype), np.dtype(np.int8), self.result_dtype
        scores, labels, scales, flags, result = map(workgroup.next_buffer, dtypes)

        def run_task(task: Task) -> list[Scalar]:
            label, scale = task.load_own(labels), task.load_own(scales)
            is_ignored = task.load_own(flags).differs(0)

            def error(probability: Scalar, own_class: Scalar) -> Scalar:
                scaled = own_class.equals(label).select(probability - 1, probability) * scale
                return scaled if isinstance(task, Row) else is_ignored.select(0, scaled)

            def store() -> None:
                _store_from_probabilities(task, result, error)

            if isinstance(task, Row):
                task.code.when(is_ignored, lambda: task.store_scores(result, lambda score, _: score.like(0)), store)
            else:
                store()
            return []

        self.axis.run_tasks(workgroup, scores, run_task)
