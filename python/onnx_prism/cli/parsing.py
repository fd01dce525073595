"""argparse, with short errors that suggest what was meant."""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn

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
