"""Gradient rules and their registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from prism_passes.dialect import operators
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.binding import OLDEST_OPSET, Binding
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.tensor import Tensor, widened
from prism_passes.rewrite.trace import Trace

F = TypeVar("F", bound=Callable[..., Any])
Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class Use:
    """A call as differentiation meets it."""

    call: Call
    results: tuple[TensorType | None, ...]
    seeded: tuple[bool, ...]
    """Which outputs have a gradient."""
    varied: tuple[bool, ...]
    """Which inputs need one."""
    size_names: tuple[tuple[int, ...], ...] = ()
    """For each output and then each input: names of its sizes, which are equal where the names are."""


@dataclass(frozen=True)
class Gradient:
    kind: str
    binding: Binding
    widen: bool
    outputs: int | None

    def trace(self, use: Use, opset: int) -> Trace:
        """Its inputs are the outputs' gradients, the outputs, and the inputs. Its outputs are the inputs' gradients."""
        call, count = use.call, len(use.results)
        if self.outputs is not None and any(use.seeded[self.outputs :]):
            raise Refusal("a gradient reaches one of its further outputs")
        results = [Operand(result) if result else None for result in use.results]
        seeds = [result if is_seeded else None for result, is_seeded in zip(results, use.seeded, strict=True)]
        with Trace(opset, [*seeds, *results, *call.operands]).active() as trace:
            tensors = widened(trace.inputs) if self.widen else trace.inputs
            for tensor, names in zip(tensors[count:], use.size_names, strict=False):
                if tensor is not None:
                    tensor.size_names = names
            dy, y = (self._as_declared(part) for part in (tensors[:count], tensors[count : 2 * count]))
            inputs = self.binding.inputs(call, tensors[2 * count :], trace.constant)
            returned = self.binding.function(dy, y, *inputs, **self.binding.keywords(call))
            gradients = [*([returned] if isinstance(returned, Tensor) else returned), *[None] * len(use.varied)]
            wanted = [is_varied and x is not None for is_varied, x in zip(use.varied, gradients, strict=False)]
            trace.finish(gradients, [operand.type if operand else None for operand in call.operands], wanted)
        return trace

    def _as_declared(self, tensors: Sequence[Tensor | None]) -> Any:
        if self.outputs is None:
            return list(tensors)
        return tensors[0] if self.outputs == 1 else [*tensors, *[None] * self.outputs][: self.outputs]

    def __str__(self) -> str:
        return f"{self.kind}.{self.binding.function.__name__}"


_GRADIENTS: dict[str, Gradient] = {}


def gradient(*kinds: str, since: int = OLDEST_OPSET, widen: bool = False, outputs: int | None = 1) -> Callable[[F], F]:
    """Register `function(dy, y, *inputs, **attributes)`, which returns the gradient of each input, or None to stop it.

    With `outputs` above 1, `dy` and `y` are lists of that length, and the node is given the outputs that it lacks.
    With None they are lists of whatever it has.
    """

    def register(function: F) -> F:
        for kind in kinds:
            _GRADIENTS[kind] = Gradient(kind, Binding(function, kind, since, operators.NEWEST_OPSET), widen, outputs)
        return function

    return register


def gradient_for(operator: Operator) -> Gradient | None:
    rule = _GRADIENTS.get(operator.kind) if operator.schema and not operator.domain else None
    return rule if rule and operator.opset in rule.binding.opsets else None


def all_gradients() -> list[Gradient]:
    return list(_GRADIENTS.values())
