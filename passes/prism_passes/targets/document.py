"""TOML whose values know where they were written, which `tomllib` does not record."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from prism_passes.errors import ModelError, Place, suggestion

T = TypeVar("T")
_Path: TypeAlias = tuple[str | int, ...]

_KINDS = {str: "a string in quotes", bool: "true or false", int: "a whole number", list: "a list", dict: "a table"}
_POSITION = re.compile(r" \(at (?:line (\d+), column (\d+)|end of document)\)$")
_SYNTAX_HINTS = {
    "Invalid value": "strings need quotes, and booleans are true and false",
    "Unclosed array": "a comma or a closing bracket is missing",
    "Expected '=' after a key": 'write one key = value on each line, such as operators = ["Add", "Mul"]',
    "Cannot overwrite a value": "each key may appear once in a table",
    "Cannot declare": "a table that repeats has double brackets, such as [[accept]]",
    "Unescaped '\\'": "write paths with /, or in 'single quotes'",
    "Invalid hex value": "write paths with /, or in 'single quotes'",
}
_TOKEN = re.compile(
    r'''\#[^\n]*|"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"|\'\'\'.*?'{3,5}|'[^']*'|[][{}=,.]|[^][{}=,.\s#"']+|\n''',
    re.DOTALL,
)


@dataclass(frozen=True)
class Item:
    """One value of a document."""

    value: Any
    path: _Path
    file: str
    text: str

    def error(self, message: str, *, at_key: bool = False) -> ModelError:
        key, value = _Scanner(self.text).offsets.get(self.path, (0, 0))
        return ModelError.at(Place.in_text(self.file, self.text, key if at_key else value), message)

    @property
    def key(self) -> str:
        return next((part for part in reversed(self.path) if isinstance(part, str)), "")

    def expect(self, kind: type[T], example: str = "") -> T:
        if type(self.value) is not kind:
            subject = f"each item of '{self.key}'" if isinstance(self.path[-1], int) else f"'{self.key}'"
            raise self.error(f"{subject} must be {_KINDS[kind]}" + (f", such as {example}" if example else ""))
        return self.value

    def elements(self, example: str = "") -> list["Item"]:
        return [self._child(index) for index in range(len(self.expect(list, example)))]

    def one_or_more(self) -> list["Item"]:
        if self.value == []:
            raise self.error(f"'{self.key}' is empty; list at least one value, or remove it")
        return self.elements() if isinstance(self.value, list) else [self]

    def fields(self, example: str = "", *, known: Iterable[str] | None = None) -> dict[str, "Item"]:
        fields = {key: self._child(key) for key in self.expect(dict, example)}
        keys = list(fields if known is None else known)
        for key, item in fields.items():
            if key not in keys:
                remedy = suggestion(key, keys) or f"; the keys here are {', '.join(keys)}"
                raise item.error(f"unknown key '{key}'{remedy}", at_key=True)
        return fields

    def _child(self, part: str | int) -> "Item":
        return Item(self.value[part], (*self.path, part), self.file, self.text)


def parse(text: str, file: str) -> Item:
    try:
        return Item(tomllib.loads(text), (), file, text)
    except tomllib.TOMLDecodeError as error:
        match, problem = _POSITION.search(str(error)), _POSITION.sub("", str(error))
        end = Place.in_text(file, text, len(text.rstrip()))
        place = Place(file, int(match[1]), int(match[2])) if match and match[1] else end
        hint = next((f"; {hint}" for start, hint in _SYNTAX_HINTS.items() if problem.startswith(start)), "")
        raise ModelError.at(place, f"this is not TOML: {problem[:1].lower()}{problem[1:]}{hint}") from None
    except (RecursionError, ValueError):
        raise ModelError.about(file, "this TOML nests too deeply, or has a number too long to read") from None


class _Scanner:
    """Finds the offset of each key and value in text that is known to be valid TOML."""

    def __init__(self, text: str) -> None:
        tokens = [(match[0], match.start()) for match in _TOKEN.finditer(text + "\n") if match[0][0] != "#"]
        self._tokens = tokens[::-1]
        self._repeats: dict[_Path, int] = {}
        self.offsets: dict[_Path, tuple[int, int]] = {}
        table: _Path = ()
        while self._tokens:
            if self._peek() == "[":
                table = self._header()
            elif not self._take("\n"):
                self._pair(table)

    def _peek(self) -> str:
        return self._tokens[-1][0]

    def _take(self, *texts: str) -> bool:
        return self._peek() in texts and bool(self._tokens.pop())

    def _header(self) -> _Path:
        self._take("[")
        repeats = self._take("[")
        path, offset = self._key(())
        while self._take("]"):
            pass
        if repeats:
            self._repeats[path] = self._repeats.get(path, -1) + 1
            path = (*path, self._repeats[path])
            self.offsets[path] = offset, offset
        return path

    def _key(self, path: _Path) -> tuple[_Path, int]:
        while True:
            text, offset = self._tokens.pop()
            path = (*path, next(iter(tomllib.loads(f"{text} = 0"))))
            self.offsets.setdefault(path, (offset, offset))
            if not self._take("."):
                return path, offset
            if path in self._repeats:
                path = (*path, self._repeats[path])

    def _pair(self, table: _Path) -> None:
        path, offset = self._key(table)
        self._take("=")
        self._value(path, offset)

    def _value(self, path: _Path, key_offset: int) -> None:
        self.offsets[path] = key_offset, self._tokens[-1][1]
        if self._take("["):
            index = 0
            while not self._take("]"):
                if not self._take(",", "\n"):
                    self._value((*path, index), self._tokens[-1][1])
                    index += 1
        elif self._take("{"):
            while not self._take("}"):
                if not self._take(",", "\n"):
                    self._pair(path)
        else:
            while self._peek() not in (",", "]", "}", "\n"):
                self._tokens.pop()
