"""Reading the operators and conditions of an entry, checked against the standard's schemas."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import AttributeProto

from prism_passes.dialect import operators
from prism_passes.dialect.types import DType
from prism_passes.errors import suggestion
from prism_passes.targets import conditions, parameters
from prism_passes.targets.conditions import ELEMENT_TYPES, Allowed, Condition, Span
from prism_passes.targets.document import Item
from prism_passes.targets.parameters import Side

# In the order of checking, so that the objection is the most basic one.
CONDITION_KEYS = (
    *("opsets", "types", "input_count", "absent", "present", "ranks", "constant", "attributes"),
    *(
        "last_axis",
        "static",
        "sizes",
        "equal_shapes",
        "broadcasts_batch",
        "changed_axes",
        "shared_table",
        "matches",
        "beyond",
        "unless",
    ),
)
_SPAN = re.compile(r"(-?\d{1,19})?\.\.(-?\d{1,19})?")
_QUALIFIED = re.compile(r"[\w-]+(\.[\w-]+)+")
_ONNX_TYPE_NAMES = {"float": "float32", "double": "float64"}
# Runtimes and old exporters put these in the default domain, though the standard does not have them.
_UNOFFICIAL = ("ImageScaler", "ParametricSoftplus", "ScaledTanh", "SimplifiedLayerNormalization")
_TENSORS: tuple[Side, ...] = ("input", "output")
_ANY_SIDE: tuple[Side, ...] = ("input", "output", "attribute")


def split_name(name: str) -> tuple[str, str]:
    """An operator's kind and domain."""
    domain, _, kind = name.rpartition(".")
    return kind, domain


def operator_names(item: Item) -> dict[str, Item]:
    return {_operator_name(element): element for element in item.elements('["Add", "com.microsoft.QuickGelu"]')}


def _operator_name(item: Item) -> str:
    name = item.expect(str, '"Add"')
    kind, domain = split_name(name)
    if operators.history(kind, domain) or name in _UNOFFICIAL:
        return name
    domains = operators.standard_domains()
    if _QUALIFIED.fullmatch(name) and domain not in domains.values():
        return kind if domain == "ai.onnx" else name
    if _QUALIFIED.fullmatch(dotted := re.sub(":+", ".", name)) and dotted != name:
        raise item.error(f"unknown operator '{name}'; did you mean '{dotted}'?")
    if kind in domains:
        remedy = f"; did you mean '{f'{domains[kind]}.{kind}'.lstrip('.')}'?"
    else:
        remedy = suggestion(name, [*(f"{domain}.{kind}".lstrip(".") for kind, domain in domains.items()), *_UNOFFICIAL])
    if not domain and kind not in domains:
        own = f"if it is an operator of your own, write 'ai.onnx.{name}'"
        remedy = f"{remedy} Or, {own}" if remedy else f"; {own}"
    raise item.error(f"unknown operator '{name}'{remedy}")


def span(item: Item) -> Span | None:
    match = _SPAN.fullmatch(item.value) if isinstance(item.value, str) and item.value != ".." else None
    if match is None:
        return None
    result = Span(**{bound: int(text) for bound, text in zip(("low", "high"), match.groups(), strict=True) if text})
    if result.low > result.high:
        raise item.error(f"the range '{item.value}' is empty; write the smaller number first")
    return result


def read_conditions(fields: Mapping[str, Item], names: Sequence[str]) -> list[Condition]:
    """The conditions among an entry's fields, on the operators with these names."""
    reader = _Reader(names)
    return [condition for key in CONDITION_KEYS if key in fields for condition in reader.read(key, fields[key])]


class _Reader:
    def __init__(self, names: Sequence[str]) -> None:
        self._operators = names

    def read(self, key: str, item: Item) -> Iterator[Condition]:
        is_table = isinstance(item.value, dict)
        match key:
            case "opsets":
                yield conditions.Opsets(_counts(item))
            case "input_count":
                yield conditions.InputCount(_counts(item))
            case "changed_axes":
                yield conditions.ChangedAxes(_counts(item))
            case "types" if is_table:
                for name, field in self._table(item, _TENSORS):
                    yield conditions.ElementTypes(name, _element_types(field))
            case "types":
                yield conditions.ElementTypes(None, _element_types(item))
            case "ranks" if is_table:
                yield from (conditions.Ranks(name, _counts(field)) for name, field in self._table(item, _TENSORS))
            case "ranks":
                yield conditions.Ranks("input0", _counts(item))
            case "sizes":
                for name, field in self._table(item, _TENSORS, "{ X = { 0 = 1 } }"):
                    for size in field.fields("{ 0 = 1 }, for size 1 on axis 0").values():
                        yield conditions.Size(name, _axis(size), _counts(size))
            case "attributes":
                for name, field in self._table(item, ("attribute", "input"), '{ mode = ["linear", "nearest"] }'):
                    yield conditions.Values(name, self._values(name, field))
            case "constant":
                yield from map(conditions.Constant, self._list(item, ("input", "attribute")))
            case "absent" | "present":
                yield from (conditions.Presence(name, key == "present") for name in self._list(item, _ANY_SIDE))
            case "static" if isinstance(item.value, bool):
                yield conditions.StaticShape(None, item.value)
            case "static":
                yield from (conditions.StaticShape(name, True) for name in self._list(item, _TENSORS))
            case "equal_shapes":
                yield conditions.EqualShapes(item.expect(bool))
            case "broadcasts_batch":
                yield conditions.BroadcastBatch(item.expect(bool))
            case "shared_table":
                yield conditions.SharedTable(item.expect(bool))
            case "matches":
                for name, field in self._table(item, ("attribute",), '{ equation = "[A-Z]" }'):
                    yield conditions.Matches(name, _pattern(field))
            case "beyond":
                if (dtype := ELEMENT_TYPES.get(item.expect(str, '"int32"'))) is None or dtype.kind not in "iu":
                    raise item.error("""'beyond' takes a type of integers, such as "int32\"""")
                yield conditions.Beyond(dtype)
            case "unless":
                fields = item.fields("{ ranks = 4 }", known=CONDITION_KEYS)
                yield conditions.Unless(read_conditions(fields, self._operators))
            case "last_axis":
                for operator in self._operators:
                    known = parameters.known_names(*split_name(operator), _ANY_SIDE)
                    if known and not known & {"axis", "axes"}:
                        raise item.error(f"{operator} has no 'axis' or 'axes'; give it its own entry", at_key=True)
                yield conditions.LastAxis(item.expect(bool))

    def _table(self, item: Item, sides: Sequence[Side], example: str = "") -> list[tuple[str, Item]]:
        return [(self._parameter(name, field, sides, True), field) for name, field in item.fields(example).items()]

    def _list(self, item: Item, sides: Sequence[Side]) -> list[str]:
        return [self._parameter(name.expect(str, '"axes"'), name, sides, False) for name in item.one_or_more()]

    def _parameter(self, name: str, item: Item, sides: Sequence[Side], at_key: bool) -> str:
        position = parameters.BY_POSITION.fullmatch(name)
        histories = {operator: operators.history(*split_name(operator)) for operator in self._operators}
        if position and position[1] in sides:  # one that has it is enough, as for "*"
            lists = [x.inputs if position[1] == "input" else x.outputs for each in histories.values() for x in each]
            if not all(histories.values()) or any(operators.parameter_at(each, int(position[2])) for each in lists):
                return name
        for operator, history in histories.items():
            if not history:
                if "attribute" in sides and item.key != "constant":
                    continue
                raise item.error(f"{operator} is not standard, so name by position: input0, input1...", at_key=at_key)
            known = parameters.known_names(*split_name(operator), sides)
            if name not in known:
                remedy = suggestion(name, sorted(known)) or f"; it has {', '.join(sorted(known)) or 'none'}"
                raise item.error(f"{operator} has no {' or '.join(sides)} '{name}'{remedy}", at_key=at_key)
        return name

    def _values(self, name: str, item: Item) -> Allowed:
        kinds = {
            operators.kind_of(schema.attributes[name]) if name in schema.attributes else AttributeProto.TENSOR
            for operator in self._operators
            for schema in operators.history(*split_name(operator))
            if name in schema.attributes or any(name == formal.name for formal in schema.inputs)
        }
        is_text = bool(kinds & {AttributeProto.STRING, AttributeProto.STRINGS}) if kinds else None
        is_scalar = bool(kinds) and kinds <= {AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING}
        choices = item.one_or_more()
        wholes = [choice for choice in choices if isinstance(choice.value, list)]
        if wholes and (is_scalar or len(wholes) < len(choices)):
            remedy = "it holds one value, so list plain values" if is_scalar else "list either values or whole lists"
            raise wholes[0].error(f"'{name}' cannot be compared with this list; {remedy}")
        if wholes:
            return Allowed([[_value(element, is_text) for element in whole.elements()] for whole in wholes])
        return Allowed([_value(choice, is_text) for choice in choices])


def _value(item: Item, is_text: bool | None) -> Any:
    if is_text:
        return item.expect(str)
    if (value := span(item)) or isinstance(item.value, int | float):
        return value or item.value
    if is_text is None and isinstance(item.value, str):
        return item.value
    raise item.error(f"""'{item.key}' takes numbers or ranges, such as 1, [0, 1] or "2..4\"""")


def _pattern(item: Item) -> re.Pattern[str]:
    try:
        return re.compile(item.expect(str, '"[A-Z]"'))
    except re.error as error:
        raise item.error(f"this is no regular expression: {error.msg}") from None


def _counts(item: Item) -> Allowed:
    choices = item.one_or_more()
    for choice in choices:
        if span(choice) is None and (type(choice.value) is not int or choice.value < 0):
            raise choice.error(f"""'{item.key}' takes counts or ranges, such as 4, [3, 4], "2..5" or "13..\"""")
    return Allowed([span(choice) or choice.value for choice in choices])


def _axis(item: Item) -> int:
    if not re.fullmatch(r"-?\d{1,3}", item.key):
        raise item.error(f"'{item.key}' is not an axis; write a number, such as 0 or -1", at_key=True)
    return int(item.key)


def _element_types(item: Item) -> frozenset[DType]:
    dtypes = set()
    for element in item.one_or_more():
        name = element.expect(str, '"float32"')
        if (dtype := ELEMENT_TYPES.get(_ONNX_TYPE_NAMES.get(name, name))) is None:
            remedy = suggestion(name, ELEMENT_TYPES) or f"; the types are {', '.join(ELEMENT_TYPES)}"
            raise element.error(f"unknown type '{name}'{remedy}")
        dtypes.add(dtype)
    return frozenset(dtypes)
