"""The kernels' registry, and the set of calls that can be compiled for a device."""

import copy
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from onnx import helper

from prism_passes.analysis import Constraints, Dim, Shaped, infers
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, guards, lowers
from prism_passes.backend.iree.devices import Device, device_named
from prism_passes.dialect import operators
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.operators import KERNELS, NEWEST_OPSET, Operator
from prism_passes.dialect.program import Node
from prism_passes.dialect.types import Array
from prism_passes.errors import Misfit, Refusal
from prism_passes.rewrite.binding import Binding, PrivateBinding
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.rule import Rule, try_rule
from prism_passes.rewrite.target import Target
from prism_passes.rewrite.tensor import ACTIVE_TRACE, Step, Tensor
from prism_passes.rewrite.trace import Trace
from prism_passes.transforms.passes import Pass

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class KernelRule:
    kind: str
    binding: Binding | PrivateBinding
    cost: float
    is_copy: bool

    def on(self, device: Device) -> Rule:
        binding = copy.copy(self.binding)
        binding.function = functools.partial(self.binding.function, device)
        domain, _, kind = self.kind.rpartition(".")
        return Rule(kind, (domain,) if domain else None, binding, widen=False, loss_form=None, error=None)


KERNEL_RULES: dict[str, list[KernelRule]] = {}


def selects(kind: str, *, cost: float, is_copy: bool = False) -> Callable[[F], F]:
    """Register a kernel's guard, `function(device, *inputs, **attributes)`: a rule that refuses a call or writes it.

    `cost` is its time beside plain loops'. Of the kernels that take a call, the cheapest gets it. One that `is_copy`
    is chosen only once the layouts are settled, which may do away with its node.
    """

    def register(function: F) -> F:
        rules, is_private = KERNEL_RULES.setdefault(kind, []), "." in kind
        binding = (
            PrivateBinding(function, skipped=1) if is_private else Binding(function, kind, NEWEST_OPSET, NEWEST_OPSET)
        )
        rules.append(KernelRule(kind, binding, cost, is_copy))
        rules.sort(key=lambda rule: rule.cost)
        return function

    return register


def sizes_of(x: Tensor) -> tuple[int | None, ...]:
    """None for a dynamic one."""
    return tuple(map(x.type.size, range(x.rank)))


class Kernel(ABC):
    """The operator `prism.NAME`, as a frozen dataclass whose fields are its attributes. A rule calls it on tensors.

    Equal ones share an executable, so a field that the body does not read should not be compared.
    """

    name: ClassVar[str]

    def __init_subclass__(cls, *, name: str = "") -> None:
        def lower(f: FunctionBuilder, *inputs: Any, result: Shaped, **attributes: Any) -> Any:
            kernel = _kernel(cls, attributes)
            f.work = kernel.work(result, *inputs)
            return kernel.launch(f, result, *inputs)

        if name:
            cls.name, _KERNELS[f"{KERNELS}.{name}"] = name, cls
            infers(f"{KERNELS}.{name}")(lambda c, *inputs, **attributes: _kernel(cls, attributes).infer(c, *inputs))
            lowers(f"{KERNELS}.{name}")(lower)

    def infer(self, c: Constraints, /, *inputs: Any, **_: Any) -> Shaped | list[Shaped]:
        """Its shape function, which checks all that the body counts on. By default it is like its first input."""
        return Shaped(inputs[0].dtype, inputs[0].shape)

    def work(self, result: Shaped, /, *inputs: Any, **_: Any) -> Dim:
        """The multiply-adds that it cannot do without, for a profile."""
        return 0

    @abstractmethod
    def launch(self, f: FunctionBuilder, result: Shaped, /, *inputs: Any, **_: Any) -> TensorValue | list[TensorValue]:
        """Its lowering."""

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        return self.outputs(*inputs)[0]

    def outputs(self, *inputs: Tensor | None) -> list[Tensor]:
        given, c = operators.without_trailing_none(inputs), Constraints(are_checked=True)
        shaped = [
            None if x is None else Shaped(x.dtype, [c.new_symbol() if n is None else n for n in sizes_of(x)])
            for x in given
        ]
        inferred = self.infer(c, *shaped)
        results = [Tensor(x.static_type) for x in ([inferred] if isinstance(inferred, Shaped) else inferred)]
        protos = [helper.make_attribute(name, x) for name, x in vars(self).items() if x not in (None, (), [])]
        operands = [None if x is None else Operand(x.type) for x in given]
        call = Call.of(operators.operator(self.name, KERNELS, 1), protos, operands, [True] * len(results))
        ACTIVE_TRACE.get().add(Step(call, given, results))
        return results


_KERNELS: dict[str, type[Kernel]] = {}
_signature = functools.cache(inspect.signature)


def _kernel(kind: type[Kernel], attributes: dict[str, Any]) -> Kernel:
    try:
        _signature(kind).bind(**attributes)
    except TypeError as error:  # in text that was edited
        raise Misfit(f"its attributes are not a kernel's: {error}") from None
    return kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in attributes.items()})


def kernel_of(node: Node) -> Kernel | None:
    kind = _KERNELS.get(node.dialect_name)
    return None if kind is None else _kernel(kind, {name: node.attribute(name) for name in node.attributes})


class Packing(Kernel):
    """Of constants, which `pack-weights` computes ahead of time."""

    @abstractmethod
    def pack(self, *arrays: Any, **_: Any) -> Array: ...

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        raise Refusal("its weights are not stored in the model")


class Compilable(Target):
    """The planner's target: the calls that a kernel or a lowering takes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.kernel_for = Memo(self._kernel_for).__getitem__

    def _kernel_for(self, call: Call) -> tuple[KernelRule, Trace] | Refusal | None:
        """The cheapest that takes the call, or else why the cheapest does not."""
        refusal = None
        for rule in KERNEL_RULES.get(str(call.operator), ()):
            try:
                return rule, try_rule(rule.on(self._device), call, NEWEST_OPSET)
            except Refusal as reason:
                refusal = refusal or reason
        return refusal

    def lists(self, operator: Operator) -> bool:
        return str(operator) in KERNEL_RULES or str(operator) in lowers.bindings or operator.domain == KERNELS

    def may_object(self, operator: Operator) -> bool:
        return operator.domain != KERNELS and (lowers.get(operator) is None or guards.get(operator) is not None)

    def objection(self, call: Call) -> str | None:
        if not self.may_object(call.operator) or isinstance(refusal := self.kernel_for(call), tuple):
            return None
        if guard := guards.get(call.operator):
            try:
                with Trace(NEWEST_OPSET, call.operands).active() as trace:
                    inputs = guard.inputs(call, trace.inputs, trace.constant)
                    guard.function(self._device, *inputs, **guard.keywords(call))
                return None
            except Refusal as reason:
                refusal = reason
        return f"is not compiled here ({refusal})" if refusal else "has no lowering"

    def cost(self, call: Call) -> float:
        found = self.kernel_for(call)
        return found[0].cost if isinstance(found, tuple) else 1


@dataclass(frozen=True)
class DevicePass(Pass[None]):
    device: str = "cpu"
    arch: str | None = None

    @property
    def hardware(self) -> Device:
        return device_named(self.device, self.arch)
