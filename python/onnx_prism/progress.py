"""How a job tells of its work: to a listener, and in a line of progress if there is a terminal."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from prism_passes.errors import printable


class Listener:
    """Is told of a job's steps as they happen. This one serves a Python caller, and the console is another."""

    def warn(self, remarks: Iterable[object]) -> None:
        for remark in remarks:
            warnings.warn(str(remark), stacklevel=4)

    def record(self, **fields: Any) -> None:
        """A result, for scripts."""

    def show(self, text: str) -> None:
        """A result, for people."""


_SECONDS_BETWEEN_UPDATES = 0.25


@contextmanager
def progress(activity: str, total: int | None = None, unit: str = "B") -> Iterator[Callable[[int], object]]:
    """Shows the time that has passed. Gives a function to call with each number of units done, if there is a total."""
    style = {"unit": unit, "unit_scale": unit == "B"} if total else {"bar_format": "{desc}: {elapsed}"}
    finished = threading.Event()
    with tqdm(
        None, printable(activity), total, False, disable=None, delay=_SECONDS_BETWEEN_UPDATES, miniters=0, **style
    ) as bar:

        def tick() -> None:
            while not bar.disable and not finished.wait(_SECONDS_BETWEEN_UPDATES):
                bar.update(0)

        (clock := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield bar.update
        finally:
            finished.set()
            clock.join()
