"""`--verify-diagnostics`: checking diagnostics against `expected-error {{...}}` comments, as mlir-opt does."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prism_passes.errors import Diagnostic, ModelError, Place

_COMMENT = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}"
)


@dataclass(frozen=True)
class _Expectation:
    comment: Place
    severity: str
    line: int | None
    pattern: re.Pattern[str]
    text: str

    def is_met_by(self, diagnostic: Diagnostic) -> bool:
        same_kind = (diagnostic.severity, diagnostic.place.line) == (self.severity, self.line)
        return same_kind and self.pattern.search(diagnostic.message) is not None


def mismatches(text: str, file: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    unmet, found = list(_expectations(text, file)), []
    for diagnostic in diagnostics:
        if expectation := next((each for each in unmet if each.is_met_by(diagnostic)), None):
            unmet.remove(expectation)
        else:
            found.append(Diagnostic(diagnostic.place, f"unexpected {diagnostic.severity}: {diagnostic.message}"))
    return found + [
        Diagnostic(each.comment, f'expected {each.severity} "{each.text}" was not produced') for each in unmet
    ]


def _expectations(text: str, file: str) -> Iterator[_Expectation]:
    lines = text.split("\n")
    comments = {number: match for number, line in enumerate(lines, 1) if (match := _COMMENT.search(line))}
    for number, match in comments.items():
        where, line = match["where"] or "0", number
        if where in ("above", "below"):
            while line in comments:
                line += 1 if where == "below" else -1
        elif where != "unknown":
            line += int(where)
        # In the -re form, what stands in inner double braces is a regular expression.
        parts = re.split(r"\{\{(.*?)\}\}", match["text"]) if match["regex"] else [match["text"]]
        place = Place(file, number, match.start() + 1)
        try:
            pattern = re.compile("".join(part if index % 2 else re.escape(part) for index, part in enumerate(parts)))
        except re.error as error:
            raise ModelError.at(place, f"the regular expression is invalid: {error}") from None
        yield _Expectation(place, match["severity"], None if where == "unknown" else line, pattern, match["text"])
