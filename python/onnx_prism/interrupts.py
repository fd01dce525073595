"""Letting Ctrl-C stop a compiled loop. Python handles a signal only while it runs code, so the loop calls some."""

import time
from collections.abc import Iterator
from typing import Any

import iree.runtime as iree

from prism_passes.module_format import POLL_FUNCTION

_SECONDS_BETWEEN_POLLS = 0.05
"""A poll waits for the GIL, which another thread may hold for 5 ms."""
_MOST_TURNS_BETWEEN_POLLS = 256


def polling_module(raised: list[BaseException]) -> Any:
    """For a module to import. What a signal's handler raises during a poll goes into the list."""
    module, function = POLL_FUNCTION.split(".")
    interface = iree.PyModuleInterface(module, lambda _: _polls(raised))
    interface.export(function, "0v_i", next)
    return interface.create()


def _polls(raised: list[BaseException]) -> Iterator[int]:
    """Turns until the next poll, or 0 to stop. Unlike a function, this is inside its `try` as soon as it is entered."""
    turns = 1
    while True:
        try:
            while True:
                start = time.monotonic()
                yield 0 if raised else turns
                affordable = int(turns * _SECONDS_BETWEEN_POLLS / (time.monotonic() - start + 1e-9))
                turns = max(min(affordable, 4 * turns, _MOST_TURNS_BETWEEN_POLLS), 1)
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)
