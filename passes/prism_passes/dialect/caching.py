"""What keeps the cost of each node low in a large graph."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

if TYPE_CHECKING:
    from functools import cached_property as cached
else:

    class cached:
        """functools.cached_property, without the lock that it takes in Python 3.11."""

        def __init__(self, compute):
            self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = self._compute(instance)
            object.__setattr__(instance, self._name, value)
            return value


__all__ = ["Memo", "cached", "fewer_collections"]


class Memo(dict[K, V], Generic[K, V]):
    """A dictionary that computes what it lacks."""

    def __init__(self, compute: Callable[[K], V]) -> None:
        self._compute = compute

    def __missing__(self, key: K) -> V:
        value = self[key] = self._compute(key)
        return value


_ALLOCATIONS_BETWEEN_COLLECTIONS = 1_000_000
_threshold_is_raised = threading.Lock()


@contextmanager
def fewer_collections() -> Iterator[None]:
    """A program is many objects that all stay alive, which Python's collector would search again and again."""
    if not _threshold_is_raised.acquire(blocking=False):
        yield
        return
    usual = gc.get_threshold()
    try:
        gc.set_threshold(usual[0] and max(usual[0], _ALLOCATIONS_BETWEEN_COLLECTIONS))  # 0 means never
        yield
    finally:
        gc.set_threshold(*usual)
        _threshold_is_raised.release()
