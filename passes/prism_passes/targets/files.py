"""Finding and reading target files. docs/targets.md describes the format."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path

import prism_passes.rules  # noqa: F401  (registers the rules)
from prism_passes.dialect import operators
from prism_passes.dialect.types import DType
from prism_passes.errors import UsageError, printable, suggestion
from prism_passes.reading import PathLike, decode, read_bytes
from prism_passes.rewrite.rule import all_rules
from prism_passes.targets import document, entries
from prism_passes.targets.conditions import ELEMENT_TYPES
from prism_passes.targets.document import Item
from prism_passes.targets.target import ANY, Accept, TargetFile, Veto

FORMAT = 1
_SHIPPED = resources.files(__package__) / "shipped"
_KEYS = (
    *("format", "name", "description", "source", "checked", "extends", "opsets", "static_shapes", "local_functions"),
    *(
        "value_info",
        "constant_outputs",
        "precision",
        "spellings",
        "avoid",
        "without",
        "operators",
        "accept",
        "refuse",
        "wrong",
        "fallback",
    ),
)
_VETOES = {
    "refuse": ("is not supported", "the chip has no dilated convolution"),
    "wrong": ("is computed wrongly", "it disregards ignore_index"),
    "fallback": ("leaves the chip", "the CPU computes it"),
}
_COST_OF_A_FALLBACK = 1000.0
_ALL_OPSETS = range(1, operators.NEWEST_OPSET + 1)
_NOTHING = TargetFile("", "", "", "read", _ALL_OPSETS, False, False, {}, {})
_LONGEST_CHAIN = 32


@functools.cache
def shipped_names() -> Sequence[str]:
    return tuple(sorted(file.name.removesuffix(".toml") for file in _SHIPPED.iterdir() if file.name.endswith(".toml")))


def load_target(name_or_path: PathLike) -> TargetFile:
    """A shipped target by its name, or a user's by its path."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise UsageError(f"a target is a name or a path, not {type(name_or_path).__name__}")
    if isinstance(name_or_path, str) and name_or_path in shipped_names():
        return _shipped(name_or_path)
    return _from_path(Path(name_or_path), os.fspath(name_or_path), ())


@functools.cache
def _shipped(name: str) -> TargetFile:
    file = _SHIPPED / f"{name}.toml"
    return _read(file.read_bytes(), (Path(str(file)),))


def read_target(text: str, path: Path) -> TargetFile:
    """As if it were in that file."""
    return _read(text.encode(), (path,))


def _from_path(path: Path, written: str, chain: tuple[Path, ...]) -> TargetFile:
    if not os.path.exists(path) or path.is_dir():
        neighbours = [str(Path(written).with_name(file.name)) for file in _target_files_beside(path) if path.name]
        remedy = suggestion(written, [*neighbours, *shipped_names()]) or "."
        problem = f"there is no target file '{path}'" if path.suffix else f"unknown target '{written}'"
        raise UsageError(f"{problem}{remedy} Give a TOML file, or one of {', '.join(shipped_names())}")
    return _read(read_bytes(path), (*chain, path))


def _target_files_beside(path: Path) -> list[Path]:
    try:
        return sorted(path.parent.glob("*.[tT][oO][mM][lL]"))
    except (OSError, ValueError):
        return []


def _read(data: bytes, chain: tuple[Path, ...]) -> TargetFile:
    """`chain` ends with this file, after those that extend it."""
    path = chain[-1]
    root = document.parse(decode(data, path), str(path))
    _check_format(root)
    fields = root.fields(known=_KEYS)
    base = _base(fields["extends"], chain) if "extends" in fields else _NOTHING
    accepted, vetoes = _entries(fields, base)
    if not accepted:
        raise root.error("""the target takes no operator; add operators = ["Add", ...] or extends = "core\"""")

    def text(key: str, default: str) -> str:
        return fields[key].expect(str) if key in fields else default

    def flag(key: str, default: bool) -> bool:
        return fields[key].expect(bool) if key in fields else default

    if (checked := text("checked", "read")) not in ("run", "read"):
        raise fields["checked"].error("""'checked' must be "run" or "read\"""")
    return TargetFile(
        name=printable(text("name", path.stem)),
        description=text("description", ""),
        source=text("source", ""),
        checked=checked,
        opsets=_opsets(fields["opsets"]) if "opsets" in fields else base.opsets,
        static_shapes=flag("static_shapes", base.static_shapes),
        local_functions=flag("local_functions", base.local_functions),
        value_info=flag("value_info", base.value_info),
        constant_outputs=flag("constant_outputs", base.constant_outputs),
        accepted=accepted,
        vetoes=vetoes,
        files=(path, *base.files),
        precision=_precision(fields["precision"]) if "precision" in fields else base.precision,
        spelled=_rules(fields["spellings"]) if "spellings" in fields else base.spelled,
        avoid=_rules(fields["avoid"]) if "avoid" in fields else base.avoid,
    )


def _precision(item: Item) -> DType:
    if item.value not in ("float16", "float32"):
        raise item.error("""'precision' must be "float16" or "float32\"""")
    return ELEMENT_TYPES[item.value]


def _rules(item: Item) -> list[str]:
    rules = [str(rule) for rule in all_rules()]
    for each in item.elements('["Gelu.halved_last"]'):
        if each.expect(str, '"Gelu.halved_last"') not in rules:
            raise each.error(f"unknown rule '{each.value}'{suggestion(each.value, rules) or '; see docs/operators.md'}")
    return list(item.value)


def _check_format(root: Item) -> None:
    """Before anything else, since a newer format has keys that would look like mistakes."""
    if (item := root.fields().get("format")) and (version := item.expect(int, "1")) != FORMAT:
        remedy = "upgrade onnx-prism" if version > FORMAT else f"write format = {FORMAT}"
        raise item.error(f"this file has format {version}, but this onnx-prism reads format {FORMAT}; {remedy}")


def _base(item: Item, chain: tuple[Path, ...]) -> TargetFile:
    name = item.expect(str, '"tensorrt" or "base.toml"')
    if name in shipped_names():
        return _shipped(name)
    path = chain[-1].parent / name
    if os.path.exists(path) and any(path.samefile(earlier) for earlier in chain):
        cycle = " -> ".join(file.name for file in (*chain, path))
        raise item.error(f"these files extend each other: {cycle}; extend a shipped target or another file instead")
    if len(chain) > _LONGEST_CHAIN:
        raise item.error(f"more than {_LONGEST_CHAIN} files extend one another; merge some of them")
    try:
        return _from_path(path, name, chain)
    except UsageError as error:
        raise item.error(str(error)) from None


def _opsets(item: Item) -> range:
    span = entries.span(item)
    if span is None and type(item.value) is not int:
        raise item.error("""'opsets' must be one opset or a range, such as 17, "9..24" or "..19\"""")
    low, high = (span.low, span.high) if span else (item.value, item.value)
    if not (opsets := range(int(max(low, 1)), int(min(high, operators.NEWEST_OPSET)) + 1)):
        raise item.error(f"'opsets' must include one from 1 to {operators.NEWEST_OPSET}")
    return opsets


def _entries(fields: Mapping[str, Item], base: TargetFile) -> tuple[dict[str, list[Accept]], dict[str, list[Veto]]]:
    removed = entries.operator_names(fields["without"]) if "without" in fields else {}
    if removed and base is _NOTHING:
        raise fields["without"].error("'without' needs a target to take from; add extends = \"NAME\"", at_key=True)
    _check_listed(removed, base.accepted)
    accepted = {name: list(found) for name, found in base.accepted.items() if name not in removed}
    vetoes = {name: list(found) for name, found in base.vetoes.items() if name not in removed}
    accepted |= {name: [] for name in removed if ANY in accepted}
    for name in _plainly_accepted(fields["operators"]) if "operators" in fields else ():
        accepted.setdefault(name, []).append(Accept())
    for _, table, names in _tables(fields, "accept", ["cost"], ()):
        accept = Accept(entries.read_conditions(table, list(names)), _cost(table["cost"]) if "cost" in table else 1.0)
        for name in names:
            accepted.setdefault(name, []).append(accept)
    listed = [name for name, found in accepted.items() if found and name != ANY]
    for key, (verdict, example) in _VETOES.items():
        for item, table, names in _tables(fields, key, ["why", *["cost"] * (key == "fallback")], listed):
            if "why" not in table:
                raise item.error(f'this [[{key}]] needs a reason, such as why = "{example}"')
            _check_listed(names, accepted)
            objection = printable(f"{verdict}: {table['why'].expect(str)}")
            cost = _cost(table["cost"]) if "cost" in table else _COST_OF_A_FALLBACK if key == "fallback" else None
            veto = Veto(entries.read_conditions(table, list(names)), objection, key == "wrong", cost)
            for name in names:
                vetoes.setdefault(name, []).append(veto)
    return accepted, vetoes


def _plainly_accepted(item: Item) -> Iterable[str]:
    if item.value != ANY:
        return entries.operator_names(item)
    return [ANY, *(f"{domain}.{kind}".lstrip(".") for kind, domain in operators.standard_domains().items())]


def _tables(
    fields: Mapping[str, Item], key: str, extra: Sequence[str], listed: Iterable[str]
) -> list[tuple[Item, dict[str, Item], dict[str, Item]]]:
    """Each table under the key, with its fields and its operators. "*" stands for those that are `listed`."""
    if key in fields and not isinstance(fields[key].value, list):
        raise fields[key].error(f"'{key}' is a list of tables; start each with [[{key}]], in double brackets")
    tables = []
    for item in fields[key].elements() if key in fields else ():
        for name, field in item.fields(f'[[{key}]] with operators = ["Add"] under it').items():
            if name in _KEYS and name not in ("operators", "opsets"):
                raise field.error(f"'{name}' is inside a [[{key}]]; move it above the first table", at_key=True)
        table = item.fields(known=("operators", *extra, *entries.CONDITION_KEYS))
        if "operators" not in table:
            raise item.error(f"""this [[{key}]] names no operator; add operators = ["Add", ...]""")
        names = table["operators"]
        is_all = names.value == ANY and key in _VETOES
        tables.append((item, table, dict.fromkeys(listed, names) if is_all else entries.operator_names(names)))
    return tables


def _check_listed(names: Mapping[str, Item], accepted: Mapping[str, object]) -> None:
    """No schema vouches for these names, and a misspelt one would silently leave the operator in."""
    for name, item in names.items():
        if accepted.keys().isdisjoint([name, ANY]) and not operators.history(*entries.split_name(name)):
            raise item.error(f"the target does not list '{name}'{suggestion(name, accepted) or '; remove it'}")


def _cost(item: Item) -> float:
    if type(item.value) not in (int, float) or not 0 < item.value < 1e9:
        raise item.error("'cost' must be a positive number, such as 0.5")
    return float(item.value)
