"""What a command gives back: results on stdout, messages without tracebacks on stderr, and an exit status."""

import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

from onnx_prism import __version__
from onnx_prism.progress import Listener
from prism_passes.errors import Error, UsageError, first_line, printable

JSON_FORMAT = 1

_RED, _GREEN, _YELLOW, _CYAN = 31, 32, 33, 36
_COLOURS = {"error": _RED, "BLOCKED": _RED, "verified": _GREEN, "warning": _YELLOW, "note": _CYAN}
_LABEL = re.compile(r"(?:^|(?<=: ))(?:error|warning|note|verified)(?=: )|\bBLOCKED(?= at )", re.MULTILINE)


class Console(Listener):
    def __init__(self, *, as_json: bool = False) -> None:
        self._as_json = as_json
        self._fields: dict[str, Any] = {}
        self._messages: dict[str, list[str]] = {"warnings": [], "errors": []}

    def show(self, text: str) -> None:
        if text and not self._as_json:
            _write(sys.stdout, f"{text}\n")

    def record(self, **fields: Any) -> None:
        self._fields |= fields

    def say(self, message: str) -> None:
        _write(sys.stderr, f"{printable(message)}\n")

    def warn(self, remarks: Iterable[object]) -> None:
        for warning in map(str, remarks):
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


DONE, MODEL_AT_FAULT, COMMAND_LINE_AT_FAULT = 0, 1, 2
BUG = 70  # EX_SOFTWARE
_SHOW_TRACEBACK = "ONNX_PRISM_TRACEBACK"


def exit_status(program: str, command: Callable[[], int], console: Console) -> int:
    def finish() -> int:
        console.finish()
        return DONE

    try:
        status = _guarded(program, command, console)
    finally:  # argparse leaves by SystemExit, with its help still in the buffer
        status_of_output = _guarded(program, finish, console)
    return status or status_of_output


def _guarded(program: str, step: Callable[[], int], console: Console) -> int:
    try:
        return step()
    except UsageError as error:
        console.fail(f"{program}: error: {error}")
        return COMMAND_LINE_AT_FAULT
    except Error as error:
        console.fail(str(error))
        return MODEL_AT_FAULT
    except MemoryError:
        console.fail(f"{program}: error: out of memory; use a smaller model or smaller inputs")
        return MODEL_AT_FAULT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get(_SHOW_TRACEBACK):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        console.fail(
            f"{program}: error: {type(error).__name__} at {where}: {first_line(error)}\n"
            f"{program}: note: this is a bug in onnx-prism {__version__}. "
            f"Please report it, with what the command prints under {_SHOW_TRACEBACK}=1."
        )
        return BUG
