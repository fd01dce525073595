"""Attaching a loss to a model that has none, and the registry of such losses."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from prism_passes.dialect import types
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import TensorType
from prism_passes.errors import ModelError, UsageError
from prism_passes.rewrite.tensor import Tensor, op, widened
from prism_passes.training import options as option_handling
from prism_passes.training.activations import Scores, before_activation
from prism_passes.training.emission import Emitter
from prism_passes.training.ports import Ports, float_value
from prism_passes.transforms.local_functions import inline_functions
from prism_passes.transforms.propagation import propagate

F = TypeVar("F", bound=Callable[..., Tensor])


@dataclass(frozen=True)
class _Loss:
    name: str
    function: Callable[..., Tensor]
    class_labels: bool
    undoes: str | None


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


def attach_loss(program: Program, kind: str, of: str | None, given: Mapping[str, Any]) -> tuple[str, str]:
    """Add an input for the labels and an output for the loss of a value. Returns their names."""
    entry = option_handling.chosen(_LOSSES, kind, "loss")
    has_axis = "axis" in inspect.signature(entry.function).parameters
    own = {key: value for key, value in given.items() if key != "axis" or has_axis or not entry.class_labels}
    options = option_handling.with_defaults(entry.function, own, f"the loss '{entry.name}'")
    if options.get("reduction", "mean") not in ("none", "sum", "mean"):
        raise UsageError(f"reduction is {options['reduction']!r}, but must be 'none', 'sum' or 'mean'")
    if entry.undoes:  # one of them may hold the activation
        inline_functions(program)
    propagate(program)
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

    def formula(scores: Tensor, labels: Tensor) -> Tensor:
        if not label_type.is_static:  # or too few labels would be broadcast, and give a plausible loss
            labels = op.Reshape(labels, op.Gather(op.Shape(scores), axes)).sized([scores.shape[axis] for axis in axes])
        return entry.function(*widened([scores, labels]), **options).cast(tensor.dtype)

    ports = Ports(program)
    labels_name, loss_name = (f"{name}_{port}" if ports.is_taken(port) else port for port in ("labels", "loss"))
    labels = ports.add_input(labels_name, label_type, dim_names)
    (result,) = Emitter(program).apply(formula, [scores.value, labels], loss_name)
    is_per_label = (found := program.tensor_type(result)) is not None and found.rank == label_type.rank
    ports.add_output(loss_name, result, dim_names if is_per_label else None)
    return labels_name, loss_name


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
