"""argparse, with short errors that suggest what was meant, and the readers of values."""

import argparse
import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

import shtab

from prism_passes.errors import UsageError, suggestion


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def commands(self) -> list["Parser"]:
        choosers = [action for action in self._actions if isinstance(action, argparse._SubParsersAction)]
        return [command for chooser in choosers for command in chooser.choices.values()]

    def arguments(self) -> list[argparse.Action]:
        """Its own, and those of its commands."""
        return [action for parser in (self, *self.commands()) for action in parser._actions]

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """A mistyped option comes first: argparse would only miss the one that was meant."""
        words, known = list(args or ()), self._option_string_actions
        for word in words:
            if word == "--" or (self.commands() and not word.startswith("-")):
                break
            flag = word.partition("=")[0]
            is_long = flag.startswith("--") or (flag.startswith("-") and f"-{flag}" in known)  # -opset is not -o pset
            if is_long and flag not in known and " " not in flag:
                if any(flag in action.option_strings for action in self.arguments()):
                    self.error(f"{flag} goes after the command")
                self.error(f"there is no option {flag}{suggestion(flag, known)}")
        return super().parse_known_args(words, namespace)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            listed = f"invalid choice '{value}' (choose from {', '.join(action.choices)})"
            raise argparse.ArgumentError(action, listed + suggestion(value, action.choices))

    def error(self, message: str) -> NoReturn:
        raise UsageError(message if message.endswith("?") else f"{message}; see `{self.prog} --help`")


_FILES = ("model", "output", "before", "after", "inputs", "file", "python", "reproducer", "save_target")


def script(parser: Parser, shell: str) -> str:
    completers = {**dict.fromkeys(_FILES, shtab.FILE), "target": _targets()}
    for action in parser.arguments():
        if action.dest in completers:
            vars(action)["complete"] = completers[action.dest]
    return shtab.complete(parser, shell)


def _targets() -> shtab.CompleteType:
    """The shipped names, and files."""
    from prism_passes.targets.files import shipped_names  # too slow for --help

    names = " ".join(shipped_names())
    bash = f'_onnx_prism_targets() {{ compgen -W "{names}" -- "$1"; compgen -d -G "$1*.toml" -- "$1"; }}'
    zsh = f"_onnx_prism_targets() {{ _alternative 'targets:target:({names})' 'files:file:_files -g \"*.toml\"' }}"
    return {
        **dict.fromkeys(("bash", "zsh"), "_onnx_prism_targets"),
        "fish": f"{names} (__fish_complete_suffix .toml)",
        "preamble": {"bash": bash, "zsh": zsh},
    }


_COUNT = "[0-9]{1,18}"
_SIZE = rf"(?:{_COUNT}|\?)"
# A name may hold any character, commas too.
_BETWEEN_ASSIGNMENTS = re.compile(r"(?<=[\d?]),(?=[^,]*=)")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def names(text: str) -> list[str]:
    return text.split(",")


def truth(text: str) -> bool:
    if text.lower() not in ("", "true", "1", "false", "0"):
        raise ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() not in ("false", "0")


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


def shapes(text: str) -> list[tuple[str, list[int | None]]]:
    found = []
    for part in _BETWEEN_ASSIGNMENTS.split(text):
        name, equals, sizes = part.rpartition("=")
        if not equals or not re.fullmatch(f"({_SIZE}([xX,]{_SIZE})*)?", sizes):
            raise ArgumentTypeError(f"{part!r} is not like x=1x3x224x224")
        found.append((name, [None if size == "?" else int(size) for size in re.findall(_SIZE, sizes)]))
    return found


def setting(text: str) -> list[tuple[str, Any]]:
    return [(name.replace("-", "_"), each) for name, each in value(text, str.partition)]


def group(text: str) -> list[tuple[str, dict[str, Any]]]:
    glob, _, settings = text.rpartition(":")
    if not glob:
        raise ArgumentTypeError(f"{text!r} is not like *.bias:weight_decay=0")
    return [(glob, dict(pair for each in settings.split(",") for pair in setting(each)))]


def value(text: str, split: Callable[[str, str], tuple[str, str, str]] = str.rpartition) -> list[tuple[str, Any]]:
    """It is JSON, or else a word."""
    name, equals, written = split(text, "=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is not like NAME=VALUE")
    try:
        return [(name, json.loads(written))]
    except ValueError:
        return [(name, _PYTHON_WORDS.get(written, written))]
