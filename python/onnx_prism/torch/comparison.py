"""Whether a trace trains as its module does. Tracing sees neither a hand-written backward nor a hook."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from onnx_prism.torch.capture import as_model_error
from onnx_prism.torch.pure import Pure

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
