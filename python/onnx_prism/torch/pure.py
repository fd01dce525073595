"""A call of a module as a function of tensors alone, with a name for each."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree as pytree

from prism_passes.errors import ModelError, UsageError, suggestion

DynamicShapes: TypeAlias = Mapping[str, Mapping[int, str]]


class Pure:
    """From the inputs, parameters and buffers to the outputs, followed by the buffers' new values.

    A tied weight is one argument. A call changes neither its inputs nor the module's buffers.
    """

    def __init__(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: DynamicShapes
    ) -> None:
        self.module = module
        self._arguments = _positional_by_name(module, args, kwargs), dict(kwargs)
        self.buffer_names = [name for name, _ in module.named_buffers()]
        self.state = dict(module.named_parameters()) | dict(module.named_buffers())
        given = _tensors_in(self._arguments[0] | self._arguments[1])
        # PyTorch would take one tensor that is given twice, as ids and as labels, for one input.
        self.inputs = {name: x.detach().clone().requires_grad_(x.requires_grad) for name, x in given.items()}
        self.axis_names = _checked_axes(dynamic_shapes, self.inputs)
        self.output_names: list[str] = []
        """Known after the first call."""

    @property
    def examples(self) -> tuple[torch.Tensor, ...]:
        return (*self.inputs.values(), *self.state.values())

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        remaining = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(remaining).clone(), self._arguments)
        state = dict(zip(self.state, remaining, strict=True))
        state |= {name: state[name].clone() for name in self.buffer_names}
        result = torch.func.functional_call(self.module, state, tuple(args.values()), kwargs)
        outputs = _tensors_in(result if isinstance(result, Mapping) else {"output": result})
        if not outputs:
            raise self.error("it returns no tensor")
        self.output_names = list(outputs)
        return (*outputs.values(), *(state[name] for name in self.buffer_names))

    def error(self, message: str) -> ModelError:
        return ModelError.about(type(self.module).__name__, message)


def _positional_by_name(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"the arguments do not fit {type(module).__name__}.forward: {error}") from None
    named: dict[str, Any] = {}
    for name, value in signature.bind_partial(*args).arguments.items():
        is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        named |= {f"{name}_{index}": each for index, each in enumerate(value)} if is_variadic else {name: value}
    return named


def _tensors_in(tree: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The second tensor in a list `x` is named `x_1`."""
    tensors = {}
    for path, leaf in pytree.tree_flatten_with_path(dict(tree))[0]:
        if isinstance(leaf, torch.Tensor):
            name = "_".join(str(step).strip(".[']") for step in path)
            if name in tensors:
                raise UsageError(f"two tensors would be named '{name}'; rename one")
            tensors[name] = leaf
    return tensors


def _checked_axes(dynamic_shapes: DynamicShapes, inputs: Mapping[str, torch.Tensor]) -> dict[str, dict[int, str]]:
    form = 'dynamic_shapes must be like {"x": {0: "batch"}}'
    if not isinstance(dynamic_shapes, Mapping):
        raise UsageError(form)
    checked: dict[str, dict[int, str]] = {}
    sizes: dict[str, int] = {}
    for name, axes in dynamic_shapes.items():
        if name not in inputs:
            hint = suggestion(str(name), inputs) or f"; the inputs are {', '.join(inputs)}"
            raise UsageError(f"dynamic_shapes names '{name}', which is not an input{hint}")
        if not isinstance(axes, Mapping) or not all(isinstance(a, int) and isinstance(n, str) for a, n in axes.items()):
            raise UsageError(form)
        shape = inputs[name].shape
        for axis, label in axes.items():
            if not -len(shape) <= axis < len(shape):
                raise UsageError(f"dynamic_shapes names axis {axis} of '{name}', which has rank {len(shape)}")
            if shape[axis] < 2:
                raise UsageError(f"PyTorch would fix '{label}' at {shape[axis]}; give an example where it is 2 or more")
            if sizes.setdefault(label, shape[axis]) != shape[axis]:
                raise UsageError(f"'{label}' is {shape[axis]} in '{name}', but {sizes[label]} before")
            checked.setdefault(name, {})[axis % len(shape)] = label
    return checked
