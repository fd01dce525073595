"""The conditions of a target file that hold for a call, from which entries are learned."""

import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prism_passes.dialect import operators
from prism_passes.errors import Error
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.fallbacks import SETTINGS
from prism_passes.targets import entries, parameters
from prism_passes.targets.conditions import TYPE_NAMES
from prism_passes.targets.document import Item
from prism_passes.targets.target import Veto

_LONGEST_LIST = 12
_LISTS = ("present", "absent", "constant")


@dataclass(frozen=True)
class Trait:
    """One condition: `path` is its keys, and `text` its value as JSON."""

    path: tuple[str, ...]
    text: str
    is_basic: bool = field(default=False, compare=False)
    """One of those that say what kind of call it is, whatever its sizes."""
    is_particular: bool = field(default=False, compare=False)
    """It sets nearly any call apart, as a size or a float does, and so explains little."""

    @property
    def value(self) -> Any:
        return json.loads(self.text)

    def holds(self, call: Call) -> bool:
        veto = _veto(self, str(call.operator))
        return veto is not None and veto.may_apply(call)


@functools.cache
def _veto(trait: Trait, operator: str) -> Veto | None:
    try:
        return Veto(entries.read_conditions(Item(as_table([trait]), (), "", "").fields(), [operator]), "")
    except Error:  # the operator has no such parameter
        return None


def as_table(traits: Iterable[Trait]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for trait in traits:
        *outer, key = trait.path
        inner = functools.reduce(lambda fields, name: fields.setdefault(name, {}), outer, table)
        inner[key] = [*inner.get(key, []), *trait.value] if key in _LISTS else trait.value
    return table


def can_join(first: Trait, second: Trait) -> bool:
    """Whether one table can hold both, and then asks for both."""
    if first.path[0] == second.path[0] == "unless":
        return False
    length = min(len(first.path), len(second.path))
    return first.path[:length] != second.path[:length] or first.path[0] in _LISTS


@functools.lru_cache(maxsize=4096)
def traits_of(call: Call) -> list[Trait]:
    """Those that most often explain a fault come first."""
    kinds = _of_types, _of_settings, _of_form, _of_each_type, _of_lists, _of_ranks, _of_omissions, _of_sizes
    return [trait for trait in dict.fromkeys(trait for kind in kinds for trait in kind(call)) if trait.holds(call)]


def _trait(path: str | tuple[str, ...], value: Any, *, is_basic: bool = False, is_particular: bool = False) -> Trait:
    return Trait((path,) if isinstance(path, str) else path, json.dumps(value), is_basic, is_particular)


def _tensors(call: Call) -> Iterator[tuple[str, parameters.Argument]]:
    """By the standard's names, where they name one tensor."""
    schema = call.operator.schema
    for side, slots in ("input", call.operands), ("output", call.wanted):
        formals = [] if schema is None else schema.inputs if side == "input" else schema.outputs
        for index in (index for index, slot in enumerate(slots[:_LONGEST_LIST]) if slot):
            is_named = index < len(formals) and not operators.is_variadic(formals[index : index + 1])
            name = formals[index].name if is_named else f"{side}{index}"
            yield from ((name, argument) for argument in parameters.given(call, name))


def _of_types(call: Call) -> Iterator[Trait]:
    data = {TYPE_NAMES[x.type.dtype] for x in parameters.data(call) if x.type}
    yield from (_trait("types", [name], is_basic=len(data) == 1) for name in sorted(data))


def _of_each_type(call: Call) -> Iterator[Trait]:
    is_mixed = len({x.type.dtype for x in parameters.data(call) if x.type}) != 1
    for name, argument in _tensors(call):
        if argument.type and not (argument.is_constant and argument.type.dtype.kind == "i"):
            type_name = TYPE_NAMES[argument.type.dtype]
            yield _trait(("types", name), [type_name], is_basic=is_mixed)


def _settings(call: Call) -> Iterator[tuple[str, Any, bool]]:
    """Attributes and small constants, and whether each is one of the first."""
    names = dict.fromkeys([*call.operator.attribute_schemas, *call.attributes])
    found = [
        (name, x.value, True) for name in names for x in parameters.given_or_default(call, name) if name != "value"
    ]
    constants = [(name, x) for name, x in _tensors(call) if x.side == "input" and x.is_constant]
    found += [(name, x.value, False) for name, x in constants if name in SETTINGS]
    for name, value, is_attribute in found:
        values = value if isinstance(value, list) else [value]
        if 0 < len(values) <= _LONGEST_LIST and all(isinstance(x, int | float | str) for x in values):
            yield name, [*map(_as_written, values)] if value is values else _as_written(value), is_attribute


def _as_written(value: Any) -> Any:
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _of_settings(call: Call) -> Iterator[Trait]:
    formals = call.operator.schema.inputs if call.operator.schema else ()
    if {"axis", "axes"} & {*call.attributes, *call.operator.attribute_schemas, *(x.name for x in formals)}:
        yield from (_trait("last_axis", is_last, is_basic=True) for is_last in (True, False))
    for name, value, is_attribute in _settings(call):
        default = parameters.default_value(call.operator, name) if is_attribute else None
        if isinstance(default, float | list | str):
            yield _trait(
                ("unless", "attributes", name),
                sorted(set(default)) if isinstance(default, list) else _as_written(default),
            )
        if not isinstance(value, list):
            is_amount = isinstance(value, float) or (isinstance(value, int) and name != "to" and abs(value) > 1)
            yield _trait(("attributes", name), value, is_basic=True, is_particular=is_amount or name == "equation")


def _of_lists(call: Call) -> Iterator[Trait]:
    for name, value, is_attribute in _settings(call):
        if name != "to" and all(type(x) is int for x in (value if isinstance(value, list) else [value])):
            yield from (_trait(("attributes", name), span) for span in ("..-1", "2..", "1.."))
        if isinstance(value, list):
            is_basic = is_attribute and name not in ("kernel_shape", "perm", "split")
            yield _trait(("attributes", name), [value], is_basic=is_basic, is_particular=True)


def _of_form(call: Call) -> Iterator[Trait]:
    names = [name for name, _ in _tensors(call)]
    if schema := call.operator.schema:
        optional = [x.name for x in (*schema.inputs, *schema.outputs) if x.option == x.option.Optional]
        optional += [name for name in schema.attributes if parameters.default_value(call.operator, name) is None]
        given = {*names, *call.attributes}
        yield from (_trait("present" if name in given else "absent", [name]) for name in optional)
        if operators.is_variadic(schema.inputs):
            yield _trait("input_count", len(call.operands))
        later = [
            x.since_version
            for x in operators.history(schema.name, schema.domain)
            if x.since_version > call.operator.opset
        ]
        if not schema.domain and (later or schema.since_version > 1):
            yield _trait("opsets", f"{schema.since_version}..{later[0] - 1 if later else ''}")
    for name, argument in _tensors(call):
        if argument.side == "input":
            yield _trait("constant" if argument.is_constant else ("unless", "constant"), [name])
    yield _trait("static", False)
    if call.operator.kind in ("Pad", "Resize", "Tile"):
        yield _trait("changed_axes", "..1")
    if call.operator.kind == "Resize":
        yield _trait(("unless", "attributes", "scales"), [1, 2, 3, 4, 8])


def _of_ranks(call: Call) -> Iterator[Trait]:
    ranks = []
    for position, (name, argument) in enumerate(_tensors(call)):
        if argument.type and (rank := argument.type.rank) is not None:
            path = ("ranks", name if position else "input0")
            ranks.append(rank)
            yield _trait(path, rank, is_basic=not position or (argument.side == "output" and rank != ranks[0]))
            yield _trait(path, f"{rank}..")
    if len(call.operands) > 1:
        yield from (_trait("equal_shapes", False), _trait("broadcasts_batch", True))


def _of_omissions(call: Call) -> Iterator[Trait]:
    """A toolchain may not know an attribute's default."""
    return (_trait("absent", [name]) for name in call.operator.attribute_schemas if name not in call.attributes)


def _of_sizes(call: Call) -> Iterator[Trait]:
    for name, argument in _tensors(call):
        for axis, size in enumerate((argument.type and argument.type.shape) or ()):
            if size is not None:
                yield from (_trait(("sizes", name, str(axis)), each, is_particular=True) for each in ("2..", size))
