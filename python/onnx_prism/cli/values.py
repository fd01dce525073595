"""Reading the values of options, for argparse."""

import json
import math
import re
from argparse import ArgumentTypeError
from contextlib import suppress
from typing import Any

_COUNT = "[0-9]{1,18}"
# A name may hold any character, commas too.
_BETWEEN_ASSIGNMENTS = re.compile(r"(?<=\d),(?=[^,]*=)")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def names(text: str) -> list[str]:
    return text.split(",")


def count(text: str) -> int:
    if not re.fullmatch(_COUNT, text):
        raise ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return int(text)


def tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"'{text}' is not a number from 0 up")


def rows(text: str) -> list[tuple[str, int]]:
    parts = [part.rpartition("=") for part in _BETWEEN_ASSIGNMENTS.split(text)]
    if not all(table and re.fullmatch(f"-?{_COUNT}", row) for table, _, row in parts):
        raise ArgumentTypeError(f"{text!r} is not like embedding.weight=0")
    return [(table, int(row)) for table, _, row in parts]


def shapes(text: str) -> list[tuple[str, list[int]]]:
    found = []
    for part in _BETWEEN_ASSIGNMENTS.split(text):
        name, equals, sizes = part.rpartition("=")
        if not equals or not re.fullmatch(f"({_COUNT}([xX,]{_COUNT})*)?", sizes):
            raise ArgumentTypeError(f"{part!r} is not like x=1x3x224x224")
        found.append((name, [int(size) for size in re.findall(_COUNT, sizes)]))
    return found


def setting(text: str) -> list[tuple[str, Any]]:
    """The value is JSON, or else a word."""
    name, equals, written = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is not like NAME=VALUE")
    try:
        value = json.loads(written)
    except ValueError:
        value = _PYTHON_WORDS.get(written, written)
    return [(name.replace("-", "_"), value)]
