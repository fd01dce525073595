"""Errors and diagnostics."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

_MOST_DIAGNOSTICS_SHOWN = 10


class Error(Exception):
    """The base of every error that onnx-prism raises."""


class UsageError(Error):
    """An option or argument is wrong, whatever the model."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Refusal(Exception):
    """A rule or lowering declines an operator. The caller adds the node's name to this reason."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy

    def __str__(self) -> str:
        return f"{self.reason}; {self.remedy}" if self.remedy else self.reason


class NoRule(Refusal):
    """The operator has no rule for this form of it."""


class Untyped(Refusal):
    """An operand has no known type, as behind an unknown operator."""


class Inapplicable(Refusal):
    """The rule is for another form of the operator, so what blocks the other rules says more."""


class Misfit(Refusal):
    """The operands do not fit the operator, so no other route should be tried."""


@dataclass(frozen=True)
class Place:
    file: str
    line: int | None = None
    column: int | None = None

    @classmethod
    def in_text(cls, file: str, text: str, offset: int) -> "Place":
        return cls(file, text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Diagnostic:
    place: Place
    message: str
    severity: str = "error"

    def __str__(self) -> str:
        return printable(f"{self.place}: {self.severity}: {self.message}")


class ModelError(Error):
    """A model, or a file that goes with it, is at fault."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    @classmethod
    def about(cls, file: object, message: str) -> "ModelError":
        return cls.at(Place(str(file)), message)

    @classmethod
    def at(cls, place: Place, message: str) -> "ModelError":
        return cls(Diagnostic(place, message))

    def __str__(self) -> str:
        lines = [str(diagnostic) for diagnostic in self.diagnostics[:_MOST_DIAGNOSTICS_SHOWN]]
        if hidden := len(self.diagnostics) - len(lines):
            lines.append(f"... and {hidden} more")
        return "\n".join(lines)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot drive the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def first_line(error: object, limit: int = 300) -> str:
    """The gist of a library's error, which often runs to pages."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return line if len(line) <= limit else line[:limit] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def suggestion(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"; did you mean '{by_lower_case[close[0]]}'?" if close else ""
