"""The options of a loss or an optimizer: its function's keyword-only parameters."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from prism_passes.errors import UsageError, suggestion

T = TypeVar("T")


def chosen(registry: Mapping[str, T], name: str, what: str) -> T:
    """Case, dashes and underscores do not count."""

    def plain(text: str) -> str:
        return text.lower().replace("_", "").replace("-", "")

    for key, entry in registry.items():
        if plain(key) == plain(str(name)):
            return entry
    hint = suggestion(str(name), registry) or f"; there are {', '.join(registry)}"
    raise UsageError(f"there is no {what} '{name}'{hint}")


def with_defaults(function: Callable[..., object], given: Mapping[str, Any], owner: str) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
    for name, value in given.items():
        if name not in defaults:
            hint = suggestion(name, defaults) or f"; it has {', '.join(defaults) or 'none'}"
            raise UsageError(f"{owner} has no option '{name}'{hint}")
        kinds: dict[type, type] = {bool: bool, int: Integral, float: Real, str: str}
        if value is not None and not isinstance(value, kinds.get(type(defaults[name]), object)):
            raise UsageError(f"{owner}'s option {name} is {value!r}, but must be like {defaults[name]!r}")
    if missing := [name for name, x in defaults.items() if x is inspect.Parameter.empty and name not in given]:
        raise UsageError(f"{owner} needs the option {missing[0]}")
    return defaults | dict(given)


def require_count(name: str, value: Any, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**31:
        raise UsageError(f"{name} is {value!r}, but must be a whole number from {least} up")


def require_fraction(name: str, value: Any, *, may_be_one: bool = False) -> None:
    if not isinstance(value, Real) or not (0 <= float(value) < 1 or (may_be_one and value == 1)):
        raise UsageError(f"{name} is {value!r}, but must be from 0 to {'1' if may_be_one else 'below 1'}")
