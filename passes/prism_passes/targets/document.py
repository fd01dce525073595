"""TOML whose values know where they were written, which `tomllib` does not record."""

import functools
import operator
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


@dataclass(frozen=True)
class Item:
    """One value of a document."""

    value: Any
    path: _Path
    file: str
    text: str

    def error(self, message: str, *, at_key: bool = False) -> ModelError:
        if isinstance(self.value, str) and not at_key and (offset := self._offset_of(self.value)):
            offset -= 1  # its opening quote
        elif equals := re.compile(r"[^=\n]*=\s*").match(self.text, offset := self._offset_of(self.key)):
            offset = offset if at_key or not self.path else equals.end()
        return ModelError.at(Place.in_text(self.file, self.text, offset), message)

    def _offset_of(self, word: str) -> int:
        """Of the last place where misspelling the word changes this item; else 0."""
        for found in reversed(list(re.finditer(re.escape(word), self.text))) if word else ():
            try:
                misspelt: Any = tomllib.loads(f"{self.text[: found.start()]}_{self.text[found.start() :]}")
                if functools.reduce(operator.getitem, self.path, misspelt) != self.value:
                    return found.start()
            except (LookupError, TypeError):
                return found.start()
            except tomllib.TOMLDecodeError:
                continue
        return 0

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
