"""A line of progress on a terminal. Anywhere else, and for a short step, nothing is shown."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prism_passes.errors import printable

_SECONDS_BETWEEN_UPDATES = 0.25
_ERASE_LINE = "\r\x1b[K"


@contextmanager
def progress(activity: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
    """Shows the time that has passed. Gives a function to call with each number of bytes done, if there is a total."""
    done, start, finished = 0, time.monotonic(), threading.Event()

    def advance(byte_count: int) -> None:
        nonlocal done
        done += byte_count

    def show() -> None:
        line = ""
        while not finished.wait(_SECONDS_BETWEEN_UPDATES):
            share = f"{done / total_bytes:.0%} of {total_bytes / 1e6:,.0f} MB, " if total_bytes else ""
            line = f"{printable(activity)}: {share}{time.monotonic() - start:.0f} s"
            # A line that wraps cannot be erased.
            print(_ERASE_LINE + line[1 - shutil.get_terminal_size().columns :], end="", file=sys.stderr, flush=True)
        print(_ERASE_LINE if line else "", end="", file=sys.stderr, flush=True)

    if not (sys.stderr and sys.stderr.isatty()):
        yield advance
        return
    painter = threading.Thread(target=show, daemon=True)
    painter.start()
    try:
        yield advance
    finally:
        finished.set()
        painter.join()
