"""Writing target files, as short as people write them."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from prism_passes.errors import printable

VERDICTS = {"refuse": "is refused", "wrong": "is computed wrongly", "fallback": "is left on the CPU"}
_WIDTH = 120


def target_text(comment: str, fields: Mapping[str, Any], tables: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    parts = [[f"# {printable(comment)}", *map(_assignment, fields, fields.values())]]
    parts += [[f"[[{key}]]", *map(_assignment, table, table.values())] for key, table in tables]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def described(fields: Mapping[str, Any], tables: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """A line for each."""
    lines = list(map(_assignment, fields, fields.values()))
    for key, table in tables:
        conditions = ", ".join(f"{name} = {_value(x)}" for name, x in table.items() if name not in ("operators", "why"))
        subject = " with ".join(filter(None, [", ".join(table["operators"]), conditions]))
        lines.append(printable(f"{subject} {VERDICTS[key]}: {table['why']}"))
    return lines


def _assignment(key: str, value: Any) -> str:
    if len(line := f"{key} = {_value(value)}") <= _WIDTH or not isinstance(value, list):
        return line
    rows = textwrap.wrap(f"{_value(value)[1:-1]},", _WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return "\n".join([f"{key} = [", *(f"    {row}" for row in rows), "]"])


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        keys = (key if key.isascii() and key.replace("_", "").isalnum() else _value(key) for key in value)
        return f"{{ {', '.join(f'{key} = {_value(each)}' for key, each in zip(keys, value.values(), strict=True))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(printable(value) if isinstance(value, str) else value, ensure_ascii=False)
