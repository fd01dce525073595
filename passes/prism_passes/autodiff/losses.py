"""Attaching a loss to a model that has none. Each standard one computes what its namesake in PyTorch does."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from prism_passes.analysis.propagation import analyze
from prism_passes.autodiff import ctc
from prism_passes.autodiff import options as option_handling
from prism_passes.autodiff.activations import Scores, before_activation
from prism_passes.autodiff.emission import Emitter, Ports, float_value
from prism_passes.autodiff.options import require_fraction
from prism_passes.autodiff.stability import softplus
from prism_passes.dialect import types
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import TensorType
from prism_passes.errors import ModelError, UsageError
from prism_passes.rewrite import Tensor, concat, constant, full, op, widened
from prism_passes.rules.loss.decompositions import Mask, reduced
from prism_passes.transforms.local_functions import InlineFunctions
from prism_passes.transforms.passes import Pass

F = TypeVar("F", bound=Callable[..., Tensor])


@dataclass(frozen=True)
class _Loss:
    name: str
    function: Callable[..., Tensor]
    class_labels: bool
    undoes: str | None
    inputs: Callable[..., dict[str, TensorType]] | None = None
    """From the options to the new inputs, unless it takes only labels that are shaped like the prediction."""


_LOSSES: dict[str, _Loss] = {}


def loss(name: str, *, class_labels: bool = False, undoes: str | None = None) -> Callable[[F], F]:
    """Register `function(prediction, labels, **options)`, whose keyword-only parameters are the loss's options.

    The labels are typed like the prediction. With `class_labels` they are int64 and lack its class axis. An option
    named `axis` arrives as that axis, counted from 0. Half precision arrives as float32. `undoes` is "Softmax" or
    "Sigmoid": a prediction that ends in that one arrives as log-probabilities, or as logits.
    """

    def register(function: F) -> F:
        _LOSSES[name] = _Loss(name, function, class_labels, undoes)
        return function

    return register


@dataclass(frozen=True)
class AttachLoss(Pass[tuple[list[str], str]], name="attach-loss"):
    """Add an input for the labels, and an output for the loss of a value. Reports their names."""

    loss: str = "cross-entropy"
    of: str | None = None
    loss_options: Mapping[str, Any] = field(default_factory=dict)

    def apply(self, program: Program) -> tuple[list[str], str]:
        return _attach(program, self.loss, self.of, self.loss_options)


def _attach(program: Program, kind: str, of: str | None, given: Mapping[str, Any]) -> tuple[list[str], str]:
    entry = option_handling.chosen(_LOSSES, kind, "loss")
    has_axis = "axis" in inspect.signature(entry.function).parameters
    own = {key: value for key, value in given.items() if key != "axis" or has_axis or not entry.class_labels}
    options = option_handling.with_defaults(entry.function, own, f"the loss '{entry.name}'")
    if options.get("reduction", "mean") not in ("none", "sum", "mean", *["batchmean"] * (entry.name == "kl-div")):
        raise UsageError(f"reduction is {options['reduction']!r}, but must be 'none', 'sum' or 'mean'")
    if entry.undoes:  # one of them may hold the activation
        InlineFunctions().run(program)
    analyze(program)
    name, prediction, tensor = float_value(program, of)
    if tensor.shape is None:
        raise ModelError.about(program.file, f"the rank of '{name}' is unknown; declare its shape")
    axes = list(range(len(tensor.shape)))
    scores = before_activation(program, prediction, entry.undoes) if entry.undoes else Scores(prediction)
    if entry.class_labels or has_axis:
        axis = _class_axis(program, name, tensor, given.get("axis", options.get("axis")), scores)
        options |= {"axis": axis} if has_axis else {}
        axes = [other for other in axes if other != axis or not entry.class_labels]
    label_type = TensorType(types.INT64 if entry.class_labels else tensor.dtype, tuple(map(tensor.size, axes)))
    named = program.main.dim_names.get(name, {})
    dim_names = {new: named[old] for new, old in enumerate(axes) if old in named}

    def formula(scores: Tensor, labels: Tensor, *others: Tensor) -> Tensor:
        if not (
            label_type.is_static or entry.inputs
        ):  # or too few labels would be broadcast, and give a plausible loss
            labels = op.Reshape(labels, op.Gather(op.Shape(scores), axes)).sized([scores.shape[axis] for axis in axes])
        return entry.function(*widened([scores, labels, *others]), **options).cast(tensor.dtype)

    ports = Ports(program)
    inputs, dim_names = (entry.inputs(tensor, **options), {}) if entry.inputs else ({"labels": label_type}, dim_names)
    *names, loss_name = (f"{name}_{port}" if ports.is_taken(port) else port for port in (*inputs, "loss"))
    labels = [ports.add_input(port, typed, dim_names) for port, typed in zip(names, inputs.values(), strict=True)]
    (result,) = Emitter(program).apply(formula, [scores.value, *labels], loss_name)
    is_per_label = (found := program.tensor_type(result)) is not None and found.rank == label_type.rank
    ports.add_output(loss_name, result, dim_names if is_per_label else None)
    return names, loss_name


def _class_axis(program: Program, name: str, tensor: TensorType, axis: Any, scores: Scores) -> int:
    """By default that of the model's own softmax; or axis 1 or the last, if no other could hold the classes."""
    if not (rank := tensor.rank):
        raise ModelError.about(program.file, f"'{name}' is a scalar, so it has no classes; name the scores with --of")
    if axis is None:
        axis = rank - 1 if rank <= 2 and scores.axis is None else scores.axis
    if axis is None:
        fixed = [each for each in range(1, rank) if (tensor.size(each) or 1) > 1]
        if fixed not in ([1], [rank - 1]):
            problem = f"it is not clear which axis of '{name}', {tensor.described(None)}, holds the classes"
            raise ModelError.about(program.file, f"{problem}; give --loss-option axis=1, or axis=-1 for the last")
        (axis,) = fixed
    if isinstance(axis, bool) or not isinstance(axis, Integral) or not -rank <= int(axis) < rank:
        raise UsageError(f"the class axis is {axis!r}, but '{name}' has {rank} axes")
    sizes = {scores.classes, tensor.size(int(axis))} - {None}
    if scores.axis not in (None, int(axis) % rank) or len(sizes) > 1:
        problem = f"the softmax that gives '{name}' is not over the classes on its axis {axis}"
        raise ModelError.about(program.file, f"{problem}; give another --loss-option axis, or the logits with --of")
    return int(axis) % rank


@loss("cross-entropy", class_labels=True, undoes="Softmax")
def cross_entropy(
    scores: Tensor,
    labels: Tensor,
    *,
    axis: Any = None,
    weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    shift: bool = False,
    reduction: str = "mean",
) -> Tensor:
    require_fraction("label_smoothing", label_smoothing, may_be_one=True)
    labels = _next_tokens(labels, ignore_index) if shift else labels
    weights = _class_weights(weight, scores, axis)

    def of_rows(scores: Tensor, labels: Tensor) -> Tensor:
        if not label_smoothing:
            return op.SoftmaxCrossEntropyLoss(scores, labels, weights, reduction=reduction, ignore_index=ignore_index)
        rows = Mask(labels, scores, ignore_index)
        log_prob = rows.without_ignored(scores).log_softmax(1)
        own = op.NegativeLogLikelihoodLoss(log_prob, labels, weights, reduction="none", ignore_index=ignore_index)
        uniform = rows.apply(-_weighted(log_prob, weights, 1).mean(1, keepdims=False))
        losses = (1 - label_smoothing) * own + label_smoothing * uniform
        return reduced(losses, rows.gathered(weights), reduction)

    return _with_classes_second(of_rows, scores, labels, axis)


@loss("nll", class_labels=True, undoes="Softmax")
def negative_log_likelihood(
    log_prob: Tensor,
    labels: Tensor,
    *,
    axis: Any = None,
    weight: Any = None,
    ignore_index: int | None = -100,
    shift: bool = False,
    reduction: str = "mean",
) -> Tensor:
    labels = _next_tokens(labels, ignore_index) if shift else labels
    weights = _class_weights(weight, log_prob, axis)

    def of_rows(log_prob: Tensor, labels: Tensor) -> Tensor:
        return op.NegativeLogLikelihoodLoss(log_prob, labels, weights, reduction=reduction, ignore_index=ignore_index)

    return _with_classes_second(of_rows, log_prob, labels, axis)


@loss("soft-cross-entropy", undoes="Softmax")
def soft_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    *,
    axis: Any = None,
    weight: Any = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    require_fraction("label_smoothing", label_smoothing, may_be_one=True)
    if label_smoothing:
        labels = labels * (1 - label_smoothing) + label_smoothing / scores.size(axis).cast(labels.dtype)
    log_prob = op.Where(op.Equal(labels, 0), 0, scores.log_softmax(axis))  # 0 times minus infinity counts as 0
    terms = _weighted(labels, _class_weights(weight, scores, axis), axis) * log_prob
    return _by_element(-terms.sum(axis, keepdims=False), reduction)


@loss("mse")
def mean_squared_error(prediction: Tensor, labels: Tensor, *, reduction: str = "mean") -> Tensor:
    error = prediction - labels
    return _by_element(error * error, reduction)


@loss("l1")
def mean_absolute_error(prediction: Tensor, labels: Tensor, *, reduction: str = "mean") -> Tensor:
    return _by_element(op.Abs(prediction - labels), reduction)


@loss("bce-with-logits", undoes="Sigmoid")
def binary_cross_entropy(logits: Tensor, labels: Tensor, *, pos_weight: Any = None, reduction: str = "mean") -> Tensor:
    positive = labels if pos_weight is None else labels * constant(_numbers("pos_weight", pos_weight), labels.dtype)
    return _by_element(positive * softplus(-logits) + (1 - labels) * softplus(logits), reduction)


@loss("kl-div", undoes="Softmax")
def divergence(log_prob: Tensor, labels: Tensor, *, log_target: bool = False, reduction: str = "mean") -> Tensor:
    target = op.Exp(labels) if log_target else labels
    log_ratio = (labels if log_target else op.Log(labels)) - log_prob
    terms = target * op.Where(op.Equal(target, 0), 0, log_ratio)
    if reduction == "batchmean":
        return terms.sum(keepdims=False) / terms.size(0).cast(terms.dtype)
    return _by_element(terms, reduction)


_LOSSES["ctc"] = _Loss("ctc", ctc.loss, False, "Softmax", ctc.inputs)


def _next_tokens(labels: Tensor, ignore_index: int | None) -> Tensor:
    """The last position has none. The scores stay whole, which spares a copy."""
    if ignore_index is None or labels.rank < 2:
        raise UsageError("shift needs labels of [batch, sequence], and an ignore_index")
    return (
        concat([labels, full([*labels.shape[:-1], 1], ignore_index, labels.dtype)], -1).slice(-1, 1).sized(labels.shape)
    )


def _by_element(losses: Tensor, reduction: str) -> Tensor:
    return reduced(losses, op.Size(losses).cast(losses.dtype), reduction)


def _numbers(name: str, value: Any) -> Any:
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a list of numbers, as in [1,3,1]") from None


def _class_weights(weight: Any, scores: Tensor, axis: int) -> Tensor | None:
    if weight is None:
        return None
    weights, classes = _numbers("weight", weight), scores.type.size(axis)
    if weights.ndim != 1 or classes not in (None, len(weights)):
        raise UsageError(
            f"weight has the shape {[*weights.shape]}, but must have one number for each of {classes} classes"
        )
    return constant(weights, scores.dtype)


def _weighted(x: Tensor, weights: Tensor | None, axis: int) -> Tensor:
    return x if weights is None else x * weights.unsqueeze(range(1, x.rank - axis))


def _with_classes_second(
    of_rows: Callable[[Tensor, Tensor], Tensor], scores: Tensor, labels: Tensor, axis: int
) -> Tensor:
    """Classes that come last stay last, in a matrix: that needs no copy, and runtimes are fastest on it."""
    if axis < scores.rank - 1 or scores.rank == 2:
        return of_rows(scores.move(axis, 1), labels)
    count = math.prod(scores.shape[:-1])
    losses = of_rows(scores.reshape([count, scores.shape[-1]]), labels.reshape([count]))
    return losses.reshape_like(labels) if losses.rank else losses
