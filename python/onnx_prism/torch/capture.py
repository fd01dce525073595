"""Tracing a module into ATen operators, with an operator of its own wherever a gradient stops."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, _patches
from torch.nn.attention import SDPBackend, sdpa_kernel

from onnx_prism.torch.pure import Pure
from onnx_prism.torch.spelled_out import SPELLED_OUT
from prism_passes.errors import Error, Refusal, first_line

aten = torch.ops.aten


@torch.library.custom_op("onnx_prism::stop_gradient", mutates_args=())
def stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


stop_gradient.register_fake(torch.empty_like)
stop_gradient.register_autograd(lambda _, gradient: None)
STOP = torch.ops.onnx_prism.stop_gradient.default


class _DataAsDetach(torch.overrides.TorchFunctionMode):
    """Tracing fails on `x.data`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach() if function == torch.Tensor.data.__get__ else function(*args, **kwargs or {})


class _Traced(torch.nn.Module):
    def __init__(self, pure: Pure) -> None:
        super().__init__()
        self.pure = pure
        self.module = pure.module  # so that PyTorch restores the attributes that tracing sets

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        state = dict(zip(self.pure.state, tensors[len(self.pure.inputs) :], strict=True))
        versions = {name: tensor._version for name, tensor in state.items()}
        with _DataAsDetach():
            results = self.pure(*tensors)
        if changed := [name for name, tensor in state.items() if tensor._version != versions[name]]:
            raise Refusal(f"forward changes the parameter '{changed[0]}'; do that between training steps instead")
        return results


def capture(pure: Pure) -> ExportedProgram:
    axes = [dict.fromkeys(pure.axis_names.get(name, ()), Dim.AUTO) for name in pure.inputs]
    shapes = (*axes, *[{}] * len(pure.state))
    with as_model_error(pure, "trace"), recurrences_of_any_length():
        program = torch.export.export(_Traced(pure), pure.examples, dynamic_shapes=(shapes,), strict=False)
        for part in program.graph_module.modules():
            _make_stops_explicit(part.graph)
            part.recompile()
        program = program.run_decompositions(SPELLED_OUT)
    _require_dynamic_axes(pure, program)
    return program


def _require_dynamic_axes(pure: Pure, program: ExportedProgram) -> None:
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for name, placeholder in zip(pure.inputs, program.graph_signature.user_inputs, strict=False):
        for axis, label in pure.axis_names.get(name, {}).items():
            if (size := str(traced[placeholder].shape[axis])).isdecimal():
                raise pure.error(f"'{label}', axis {axis} of '{name}', cannot be dynamic: forward fixes it at {size}")


@contextmanager
def recurrences_of_any_length() -> Iterator[None]:
    """Otherwise finding the shapes unrolls them. They still become ONNX's LSTM and GRU."""
    with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
        yield


@contextmanager
def as_model_error(pure: Pure, verb: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about PyTorch's own internals
            yield
    except Error:
        raise
    except Refusal as refusal:
        raise pure.error(str(refusal)) from None
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        raise pure.error(f"PyTorch cannot {verb} it: {first_line(cause)}") from error


def _make_stops_explicit(graph: torch.fx.Graph) -> None:
    """The exporter drops `detach` and `no_grad`. What is not kept here is dropped here, where a comparison sees it."""
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.detach_.default):
            node.target = aten.alias.default
            _stop_after(node)
        elif node.target is operator.getitem and _is_without_gradient(node.args[0]):
            _stop_after(node)


def _is_without_gradient(block: Any) -> bool:
    return block.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not block.args[0]


def _stop_after(node: torch.fx.Node) -> None:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.is_complex()):
        return
    with node.graph.inserting_after(node):
        stop = node.graph.call_function(STOP, (node,))
    stop.meta = dict(node.meta)
    # A write has to reach the tensor that was detached, not a copy.
    node.replace_all_uses_with(stop, lambda user: user is not stop and not _writes_to(user, node))
    for user in list(node.users):
        if user is not stop:
            _stop_after(user)


def _writes_to(user: torch.fx.Node, node: torch.fx.Node) -> bool:
    schema = getattr(user.target, "_schema", None)
    return schema is not None and user.args[:1] == (node,) and schema.arguments[0].is_write


_ROUNDINGS, _LEAST_TOLERANCE = 16, 1e-3


def require_same_training(pure: Pure, program: ExportedProgram) -> None:
    """Compares the results and the gradients on the examples."""
    with as_model_error(pure, "run"):
        outputs, gradients = _step(pure, pure)
        traced_outputs, traced_gradients = _step(program.module(), pure)
    names = [*pure.output_names, *pure.buffer_names]
    if name := _first_difference(zip(names, outputs, traced_outputs, strict=True)):
        raise pure.error(f"its trace computes another '{name}'; forward must depend on tensors alone")
    functions = " and ".join(_hand_written_backwards(outputs))
    if name := _first_difference((name, wanted, traced_gradients[name]) for name, wanted in gradients.items()):
        cause = f"the backward of {functions}" if functions else "a hook, inference_mode or a write under no_grad"
        raise pure.error(f"the gradient of '{name}' would change, since ONNX cannot hold {cause}; use detach()")
    if functions:
        message = f"the backward of {functions} gives way to the derivative of its forward; they agree on the example"
        warnings.warn(message, stacklevel=3)


def _step(function: Callable[..., Sequence[Tensor]], pure: Pure) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
    """The outputs, and the gradients of a random projection of them. Every call draws the same random numbers."""
    trained = {name: x for name, x in (pure.inputs | pure.state).items() if x.requires_grad}
    with torch.random.fork_rng(), sdpa_kernel(SDPBackend.MATH):  # a fused kernel draws its own dropout
        torch.manual_seed(0)
        outputs = function(*pure.examples)
        seeded = [(y, torch.rand_like(y) + 0.5) for y in outputs[: len(pure.output_names)] if y.is_floating_point()]
    total = sum((y * seed).sum() for y, seed in seeded)
    if not trained or not isinstance(total, Tensor) or not total.requires_grad:
        return outputs, {name: torch.zeros_like(x) for name, x in trained.items()}
    gradients = torch.autograd.grad(total, list(trained.values()), materialize_grads=True)
    return outputs, {name: gradient.to_dense() for name, gradient in zip(trained, gradients, strict=True)}


def _first_difference(triples: Iterable[tuple[str, Tensor, Tensor]]) -> str | None:
    listed = list(triples)
    largest = max((_largest(wanted) for _, wanted, _ in listed if wanted.is_floating_point()), default=0)
    for name, wanted, found in listed:
        # A gradient that is zero in theory, as of a bias before a normalisation, holds the others' rounding errors.
        rounding = _ROUNDINGS * torch.finfo(wanted.dtype).eps if wanted.is_floating_point() else 0
        tolerance = rounding and max(_LEAST_TOLERANCE * _largest(wanted), rounding * largest)
        if wanted.shape != found.shape or not torch.allclose(found, wanted, 0, tolerance, equal_nan=True):
            return name
    return None


def _largest(x: Tensor) -> float:
    return float(x.detach().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0


def _hand_written_backwards(outputs: Sequence[Tensor]) -> list[str]:
    seen, pending = set(), [y.grad_fn for y in outputs]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    own = [step for step in seen if isinstance(step, torch.autograd.function.BackwardCFunction)]
    return sorted({type(step).__name__.removesuffix("Backward") for step in own})
