"""Passes, and the pass manager that runs them all."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from prism_passes.dialect.program import Program
from prism_passes.dialect.verifier import verify

R = TypeVar("R")

PASSES: dict[str, type["Pass[Any]"]] = {}
"""By name."""


class Pass(ABC, Generic[R]):
    """A frozen dataclass whose fields are its options. The first line of its docstring is its summary in `--help`."""

    name: ClassVar[str]

    def __init_subclass__(cls, *, name: str = "") -> None:
        super().__init_subclass__()
        if name:
            cls.name = name
            PASSES[name] = cls

    @abstractmethod
    def apply(self, program: Program) -> R:
        """Change the program in place. Most passes have nothing to report."""

    def run(self, program: Program) -> R:
        """Under the active pass manager."""
        return _MANAGER.get().run(self, program)


class Pipeline(Pass[R]):
    """A list of passes, which reports what the last one does."""

    @abstractmethod
    def passes(self, program: Program) -> Iterable[Pass[Any]]: ...

    def apply(self, program: Program) -> R:
        report: R = run_all(self.passes(program), program)
        return report


def run_all(passes: Iterable[Pass[Any]], program: Program) -> Any:
    report = None
    for each in passes:
        report = each.run(program)
    return report


@dataclass
class PassManager:
    """A pass that runs others is watched through those."""

    before: Callable[[Pass[Any], Program], None] | None = None
    after: Callable[[Pass[Any], Program], None] | None = None
    verifies: bool = False
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By name, without the time of inner passes."""

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _MANAGER.set(self)
        try:
            yield
        finally:
            _MANAGER.reset(token)

    def run(self, each: Pass[R], program: Program) -> R:
        if self.before:
            self.before(each, program)
        with self.timing(each.name):
            report = each.apply(program)
            if self.verifies:
                verify(program)
        if self.after:
            self.after(each, program)
        return report

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start - (sum(self.seconds.values()) - counted)


class _Unwatched(PassManager):
    def run(self, each: Pass[R], program: Program) -> R:
        return each.apply(program)


_MANAGER: ContextVar[PassManager] = ContextVar("pass manager", default=_Unwatched())  # noqa: B039
