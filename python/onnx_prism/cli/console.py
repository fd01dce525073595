"""What a command prints: results to stdout, as text or as one JSON object, and messages to stderr."""

import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from prism_passes.errors import UsageError, printable

JSON_FORMAT = 1

_RED, _GREEN, _YELLOW, _CYAN = 31, 32, 33, 36
_COLOURS = {"error": _RED, "BLOCKED": _RED, "verified": _GREEN, "warning": _YELLOW, "note": _CYAN}
_LABEL = re.compile(r"(?:^|(?<=: ))(?:error|warning|note|verified)(?=: )|\bBLOCKED(?= at )", re.MULTILINE)


class Console:
    def __init__(self, *, as_json: bool = False) -> None:
        self._as_json = as_json
        self._fields: dict[str, Any] = {}
        self._messages: dict[str, list[str]] = {"warnings": [], "errors": []}

    def show(self, text: str) -> None:
        """A result, for people."""
        if text and not self._as_json:
            _write(sys.stdout, f"{text}\n")

    def record(self, **fields: Any) -> None:
        """A result, for scripts."""
        self._fields |= fields

    def say(self, message: str) -> None:
        _write(sys.stderr, f"{printable(message)}\n")

    def warn(self, warnings: Iterable[object]) -> None:
        for warning in map(str, warnings):
            self._messages["warnings"].append(warning)
            self.say(warning)

    def fail(self, text: str) -> None:
        self._messages["errors"] += text.splitlines()
        for line in text.splitlines():
            self.say(line)

    def finish(self) -> None:
        has_json = self._as_json and (self._fields or self._messages["errors"])
        document = {"format": JSON_FORMAT, **self._fields, **self._messages}
        _write(sys.stdout, f"{json.dumps(document, indent=2)}\n" if has_json else "")


def _write(stream: TextIO | None, text: str) -> None:
    """When the reader has gone the work goes on, so that `| head` changes neither the files nor the exit status."""
    if stream is None:
        return
    if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = _LABEL.sub(lambda label: f"\x1b[1;{_COLOURS[label[0]]}m{label[0]}\x1b[0m", text)
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python complains again on exit
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise UsageError(f"cannot write to standard output: {error.strerror}") from None
