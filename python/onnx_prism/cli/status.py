"""Exit statuses, and errors without tracebacks."""

import os
import signal
import traceback
from collections.abc import Callable
from pathlib import Path

from onnx_prism import __version__
from onnx_prism.cli.console import Console
from prism_passes.errors import Error, UsageError, first_line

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
