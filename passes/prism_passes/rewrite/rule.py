"""Decomposition rules, gradient rules, and their registries."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from prism_passes.dialect import operators, types
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import TensorType
from prism_passes.errors import Inapplicable, Refusal, first_line
from prism_passes.rewrite.binding import OLDEST_OPSET, Binding, PrivateBinding
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.tensor import Tensor, widened
from prism_passes.rewrite.trace import Trace

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT, ATEN = "com.microsoft", "org.pytorch.aten"
HIGH_RANK = 5
"""From this rank up, a target may lack an operator that it has for fewer axes."""


class Decomposition(Protocol):
    def trace(self, call: Call, opset: int) -> Trace:
        """What replaces the call, in this opset. Raises `Refusal` if this does not apply to it."""


@dataclass(frozen=True)
class Rule:
    kind: str
    domains: tuple[str, ...] | None
    """None for an operator of the standard."""
    binding: Binding | PrivateBinding
    widen: bool
    loss_form: str | None
    error: str | None
    is_spelling: bool = False

    def covers(self, operator: Operator) -> bool:
        if self.domains is not None:
            return operator.domain in self.domains and not operator.is_standard
        return operator.schema is not None and (operator.domain != "" or operator.opset in self.binding.opsets)

    def trace(self, call: Call, opset: int) -> Trace:
        result_types = None if self.domains else call.result_types()
        with Trace(opset, call.operands).active() as trace:
            inputs = self.binding.inputs(call, trace.inputs, trace.constant)
            arguments = widened(inputs) if self.widen else inputs
            returned = self.binding.function(*arguments, **self.binding.keywords(call))
            results = [returned] if isinstance(returned, Tensor) else list(returned)
            needed = [is_wanted and index not in call.unused for index, is_wanted in enumerate(call.wanted)]
            trace.finish(results, result_types or self._private_types(inputs, results, call), needed)
        for output, expected in zip(trace.outputs, result_types or (), strict=False):
            if output is not None and expected is not None and output.type.merged(expected) is None:
                raise Refusal(f"its rule gives {output.type.described()}, where ONNX infers {expected.described()}")
        return trace

    def _private_types(
        self, inputs: Sequence[Tensor | None], results: Sequence[Tensor | None], call: Call
    ) -> list[TensorType | None]:
        """Without a schema, widening is undone by giving float32 results the type of the first float input."""
        first = next((x.dtype for x in inputs if x is not None and x.dtype in types.FLOATS), None)
        narrow = TensorType(first) if self.widen and first is not None and first in types.HALVES else None
        padded = [*results, *[None] * len(call.wanted)]
        return [narrow if result is not None and result.dtype == types.FLOAT32 else None for result in padded]

    def __str__(self) -> str:
        return f"{self.kind}.{self.binding.function.__name__}"


_RULES: dict[str, list[Rule]] = {}


def decomposition(
    kind: str,
    *,
    domain: str | Sequence[str] | None = None,
    since: int = OLDEST_OPSET,
    until: int = operators.NEWEST_OPSET,
    widen: bool = False,
    error: str | None = None,
    loss_form: str | None = None,
    spelling: bool = False,
) -> Callable[[F], F]:
    """Register a function as one way to compute an operator from others.

    `domain` is for an operator outside the standard, whose inputs and attributes are then the function's parameters.
    With `widen`, half-precision inputs arrive as float32. Results are cast to the types that the operator returns.
    `error` states the error of an approximation, which is used only on request.
    A `spelling` is used only on request: by a target that names it, or as part of a `loss_form`.
    """
    domains = None if domain is None else (domain,) if isinstance(domain, str) else tuple(domain)

    def register(function: F) -> F:
        binding = PrivateBinding(function) if domains else Binding(function, kind, since, until)
        _RULES.setdefault(kind, []).append(Rule(kind, domains, binding, widen, loss_form, error, spelling))
        return function

    return register


def import_every_module(package: str, path: Iterable[str]) -> None:
    """So that adding a rule touches one file."""
    for module in pkgutil.walk_packages(path, f"{package}."):
        importlib.import_module(module.name)


def rules_for(operator: Operator) -> Sequence[Rule]:
    return [rule for rule in _RULES.get(operator.kind, []) if rule.covers(operator)]


def all_rules() -> list[Rule]:
    return [rule for rules in _RULES.values() for rule in rules]


def try_rule(rule: Decomposition, call: Call, opset: int) -> Trace:
    """Schemas let much pass that is not valid, such as a wrong rank, and rules do not check it all again.

    An AttributeError or a TypeError can only be a bug in the rule, and is not caught.
    """
    try:
        return rule.trace(call, opset)
    except MemoryError:
        raise Refusal("its rule needs constants that do not fit in memory") from None
    except (ArithmeticError, LookupError, ValueError) as error:
        cause = f"{type(error).__name__}: {first_line(error, 100)}"
        raise Refusal(f"its rule failed ({cause})", "check its inputs' shapes and its attributes") from None


def traced_results(call: Call, rules: Sequence[Rule]) -> Sequence[Tensor | None]:
    """The outputs as the operator's rules give them: with their types, and their values if those fold."""
    for rule in rules:
        try:
            if not rule.error:
                return try_rule(rule, call, operators.NEWEST_OPSET).outputs
        except Refusal:
            continue
    return [None] * len(call.wanted)


def require(condition: object, otherwise: str, remedy: str | None = None) -> None:
    if not condition:
        raise Refusal(otherwise, remedy)


def only_if(condition: object, otherwise: str) -> None:
    """Like `require`, for a rule that serves one form of its operator: the user is not told about the others."""
    if not condition:
        raise Inapplicable(otherwise)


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
        seeds = [
            Operand(_of_gradient(x)) if x and seeded else None
            for x, seeded in zip(use.results, use.seeded, strict=True)
        ]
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
            trace.finish(gradients, [_of_gradient(x.type) if x else None for x in call.operands], wanted)
        return trace

    def _as_declared(self, tensors: Sequence[Tensor | None]) -> Any:
        if self.outputs is None:
            return list(tensors)
        return tensors[0] if self.outputs == 1 else [*tensors, *[None] * self.outputs][: self.outputs]

    def __str__(self) -> str:
        return f"{self.kind}.{self.binding.function.__name__}"


def _of_gradient(tensor: TensorType) -> TensorType:
    """That of a quantised value is in float32."""
    return tensor if tensor.dtype in types.FLOATS else TensorType(types.FLOAT32, tensor.shape)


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
