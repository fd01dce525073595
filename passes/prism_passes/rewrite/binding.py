"""Python functions that stand for an operator: rules, shape functions, and lowerings.

Such a function takes the inputs of the newest schema it covers positionally, and the attributes by keyword. What was an
attribute in an older opset and is an input now arrives as a constant input, so one function serves them all.
"""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any, TypeVar, get_args

import numpy as np
from onnx import AttributeProto

from prism_passes.dialect import attributes, operators
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import Array
from prism_passes.errors import Refusal, suggestion
from prism_passes.rewrite.call import Call

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

OLDEST_OPSET = 7
"""Before it, broadcasting was an attribute."""
_ABOUT_THE_CALL: dict[str, Callable[[Call], Any]] = {
    "wanted": lambda call: call.wanted,
    "opset": lambda call: call.operator.opset,
    "declared": lambda call: call.declared,
}
_KINDS: dict[str, type] = {"Sequence": list, "list": list, "int": int, "float": Real, "str": str}
"""Of the attributes of a private operator, by the first of these words in their annotations."""
_KIND = re.compile(rf"\b(?:{'|'.join(_KINDS)})\b")


class Binding:
    """Checks a function against its operator's schemas, and turns a call into its arguments.

    A keyword `wanted` receives, for each output, whether it exists; and `opset` the opset of the call. A parameter
    like `**geometry` receives the attributes that the function does not name, to hand them on to one that does.
    """

    def __init__(
        self, function: Callable[..., Any], kind: str, since: int, until: int, given: Collection[str] = ()
    ) -> None:
        """The caller supplies the keywords in `given` itself."""
        self.function = function
        self.opsets = range(since, until + 1)
        domain = operators.standard_domains().get(kind, "")
        in_range = [schema for opset in self.opsets if (schema := operators.operator(kind, "", opset).schema)]
        covered = operators.history(kind, domain) if domain else in_range
        if not covered:
            hint = suggestion(kind, operators.standard_domains()) or "; give the domain of an operator of your own"
            raise TypeError(f"{function.__name__}: no operator {kind} in opsets {since} to {until}{hint}")
        self._inputs = covered[-1].inputs
        self._defaults = {name: a.default_value for schema in covered for name, a in schema.attributes.items()}
        parameters = inspect.signature(function).parameters.values()
        self._keywords = [x.name for x in parameters if x.kind == x.KEYWORD_ONLY and x.name not in given]
        omitted = self._defaults.keys() - self._keywords - {parameter.name for parameter in self._inputs}
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            self._keywords += sorted(omitted)
        elif omitted:
            raise TypeError(f"{function.__name__} omits {kind}'s attributes {sorted(omitted)}")
        if unknown := set(self._keywords) - self._defaults.keys() - _ABOUT_THE_CALL.keys():
            raise TypeError(f"{function.__name__} takes {sorted(unknown)}, which {kind} does not have")

    def inputs(self, call: Call, given: Sequence[T | None], constant: Callable[[Array], T]) -> list[T | None]:
        if operators.is_variadic(self._inputs):
            return list(given)
        values = [*given, *[None] * (len(self._inputs) - len(given))]
        for index, parameter in enumerate(self._inputs):
            if parameter.name in call.operator.attribute_schemas:
                value, first = self._attribute(call, parameter.name), call.operands[0]
                dtype = first.type.dtype if first and parameter.type_str == self._inputs[0].type_str else None
                with np.errstate(over="ignore"):
                    values[index] = None if value is None else constant(np.array(value, dtype))
        return values

    def keywords(self, call: Call) -> dict[str, Any]:
        return {
            name: _ABOUT_THE_CALL[name](call) if name in _ABOUT_THE_CALL else self._attribute(call, name)
            for name in self._keywords
        }

    def _attribute(self, call: Call, name: str) -> Any:
        schema = call.operator.attribute_schemas.get(name)
        proto = call.attributes.get(name, schema.default_value if schema else self._defaults[name])
        return None if proto.type == AttributeProto.UNDEFINED else attributes.python_value(proto)


class PrivateBinding:
    """For an operator without a schema, the function's signature is one: what has no default is required.

    An optional input that comes before a required one cannot have a default, and is annotated `Tensor | None`.
    A keyword `declared` receives the types that the model states for the outputs.
    """

    opsets = range(1, operators.NEWEST_OPSET + 1)

    def __init__(self, function: Callable[..., Any], *, skipped: int = 0, given: Collection[str] = ()) -> None:
        """The first `skipped` parameters are not inputs."""
        self.function = function
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
        self._inputs = [parameter for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
        self._is_variadic = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
        self._takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        self.defaults = {x.name: x.default for x in parameters if x.kind == x.KEYWORD_ONLY and x.name not in given}
        self._kinds = {x.name: _KINDS[kind[0]] for x in parameters if (kind := _KIND.search(str(x.annotation)))}

    def inputs(self, call: Call, given: Sequence[T | None], constant: Callable[[Array], T]) -> list[T | None]:
        if len(given) > len(self._inputs) and not self._is_variadic:
            raise Refusal(f"it has {len(given)} inputs, and its rule knows {len(self._inputs)}")
        values = [*given, *[None] * (len(self._inputs) - len(given))]
        for parameter, value in zip(self._inputs, values, strict=False):
            is_optional = parameter.default is not parameter.empty or type(None) in get_args(parameter.annotation)
            if value is None and not is_optional:
                raise Refusal(f"it lacks its input '{parameter.name}'")
        return values

    def keywords(self, call: Call) -> dict[str, Any]:
        if not self._takes_any and (unknown := sorted(call.attributes.keys() - self.defaults.keys())):
            raise Refusal(f"its rule does not know the attribute '{unknown[0]}'")
        values = self.defaults | {name: attributes.python_value(proto) for name, proto in call.attributes.items()}
        for name in call.attributes.keys() & self._kinds.keys():
            if not isinstance(values[name], self._kinds[name]):
                raise Refusal(f"its attribute '{name}' is of the wrong type", "export the model again")
        unset = values.keys() - call.attributes.keys()  # QLinearSoftmax has an attribute called opset
        values |= {name: about(call) for name, about in _ABOUT_THE_CALL.items() if name in unset}
        if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
            raise Refusal(f"it needs the attribute '{missing[0]}'")
        return values


class Registry:
    """At most one `function(context, *inputs, **attributes)` for each operator. An instance is its own decorator."""

    def __init__(self, since: int = OLDEST_OPSET, given: Collection[str] = ()) -> None:
        self._since, self._given = since, given
        self.bindings: dict[str, Binding | PrivateBinding] = {}

    def __call__(self, *names: str, since: int | None = None) -> Callable[[F], F]:
        def register(function: F) -> F:
            for name in names:
                if name in self.bindings:
                    raise TypeError(f"{name} is registered twice")
                self.bindings[name] = (
                    PrivateBinding(function, skipped=1, given=self._given)
                    if "." in name
                    else Binding(function, name, since or self._since, operators.NEWEST_OPSET, self._given)
                )
            return function

        return register

    def get(self, operator: Operator) -> Binding | PrivateBinding | None:
        binding = self.bindings.get(str(operator))
        is_defined = operator.schema is not None or isinstance(binding, PrivateBinding)
        return binding if binding and is_defined and operator.opset in binding.opsets else None
