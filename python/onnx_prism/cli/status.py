"""Exit statuses, and errors without tracebacks."""

import os
import signal
import sys
from collections.abc import Callable

from prism_passes.errors import Error, UsageError

DONE, MODEL_AT_FAULT, COMMAND_LINE_AT_FAULT = 0, 1, 2


def exit_status(program: str, command: Callable[[], int]) -> int:
    try:
        status = command()
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        return COMMAND_LINE_AT_FAULT
    except Error as error:
        print(error, file=sys.stderr)
        return MODEL_AT_FAULT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again on exit
        return DONE
