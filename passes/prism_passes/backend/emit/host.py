"""The host's part of a compiled function: integers, and the checks that turn bad inputs into errors."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from prism_passes.analysis import Constraints, Dim, dims
from prism_passes.analysis.polynomials import Polynomial, plain
from prism_passes.backend.codegen.expressions import I32, INDEX, Code, Expr, quoted
from prism_passes.errors import printable
from prism_passes.module_format import CHECK_END, CHECK_START

_INVALID_ARGUMENT, _OUT_OF_RANGE = 3, 11


def _range_length(start: Expr, stop: Expr, step: Expr) -> Expr:
    unsigned = replace(start.element, is_signed=False)
    low, high = (step < 0).select(stop, start), (step < 0).select(start, stop)
    steps = (high - low - 1).to(unsigned) / abs(step).to(unsigned).maximum(1) + 1
    return (low < high).select(steps.to(start.element), 0)


def _within(room: Expr, *sizes: Expr) -> Expr:
    return functools.reduce(lambda left, size: (size < 0).select(0, left / size.maximum(1)), sizes, room).minimum(1)


_ATOMS: dict[str, Callable[..., Expr]] = {
    "broadcast": lambda *sizes: functools.reduce(lambda size, other: size.equals(1).select(other, size), sizes),
    "equal": lambda a, b: a.equals(b).select(a.like(1), 0),
    "less": lambda a, b: (a < b).select(a.like(1), 0),
    "maximum": Expr.maximum,
    "minimum": Expr.minimum,
    "quotient": Expr.safe_quotient,
    "range_length": _range_length,
    "select": lambda condition, a, b: condition.differs(0).select(a, b),
    "within": _within,
    # IREE too would cancel a factor.
    "wrapped": lambda a: a.code.value(f"util.optimization_barrier {a.name} : index", a.element),
}


@dataclass(frozen=True)
class Scope:
    """The function's own block, a branch, or the body of a loop."""

    depth: int
    checked: set[Dim]
    body: list[str] = field(default_factory=list)
    epilogue: list[str] = field(default_factory=list)


class Host(Constraints):
    """Writes three sections. IREE ends a command buffer at every check, so checks go before or after the work.

    `prologue` holds whatever follows from the inputs' sizes alone, `body` the tensor operations and what depends on
    their data, and `epilogue` reads back the flags that kernels set on meeting a bad index.
    """

    def __init__(self) -> None:
        super().__init__(are_checked=True)
        self.code = Code()
        self.prologue: list[str] = []
        self.subject = ""
        """The node that a failed check blames."""
        self.scope = Scope(0, set(), self.code.lines)
        self._scalars: dict[Dim, Expr] = {}
        self._homes: dict[str, Scope] = {}
        """Where each symbol that stands for data is defined."""

    @property
    def body(self) -> list[str]:
        return self.scope.body

    @property
    def epilogue(self) -> list[str]:
        return self.scope.epilogue

    def new_scope(self) -> Scope:
        return Scope(self.scope.depth + 1, set(self.scope.checked))

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, subject, self.scope = self.scope, self.subject, scope
        try:
            with self.code.writing_to(scope.body):
                yield
        finally:
            self.scope, self.subject = outer, subject

    def is_in_scope(self, dim: Dim) -> bool:
        return all(scope.depth <= self.scope.depth for scope in self._homes_of(dim))

    def input_size(self, operation: str) -> Dim:
        with self.code.writing_to(self.prologue):
            self._scalars[symbol := self.new_symbol()] = self.code.value(operation, INDEX)
        return symbol

    def data(self, value: Expr, *, is_size: bool = False) -> Dim:
        symbol = self.new_symbol(is_size=is_size)
        self._scalars[symbol] = value
        self._homes |= dict.fromkeys(symbol.symbols, self.scope)
        return symbol

    def scalar(self, dim: Dim) -> Expr:
        """The integer as an `index` value, defined outside any region that is being written."""
        dim = plain(dim)
        if dim not in self._scalars:
            with self.code.writing_to(self._section(dim)):
                self._scalars[dim] = self.code.constant(dim) if dims.is_static(dim) else self._evaluate(dim)
        return self._scalars[dim]

    def _evaluate(self, dim: Polynomial) -> Expr:
        (factors, coefficient), *rest = dim.terms
        if rest:
            return self.scalar(Polynomial(dim.terms[:1])) + self.scalar(dim - Polynomial(dim.terms[:1]))
        if coefficient != 1:
            return self.scalar(Polynomial([(factors, 1)])) * self.scalar(coefficient)
        if len(factors) > 1:
            return self.scalar(Polynomial([(factors[:1], 1)])) * self.scalar(Polynomial([(factors[1:], 1)]))
        return _ATOMS[factors[0].name](*map(self.scalar, factors[0].arguments))

    def require(self, condition: Dim, message: str) -> None:
        super().require(condition, message)
        if not dims.is_static(condition) and condition not in self.scope.checked:
            self.scope.checked.add(condition)
            holds = self.scalar(condition)
            with self.code.writing_to(self.body if self.scope.depth else self._section(condition)):
                self._fail_if(holds.equals(0), _INVALID_ARGUMENT, message)

    def require_clear(self, flag: str, message: str) -> None:
        """Fail the call, once all work is done, if the `tensor<i32>` of this name is not zero."""
        with self.code.writing_to(self.epilogue):
            value = self.code.value(f"tensor.extract {flag}[] : tensor<i32>", I32)
            self._fail_if(value.differs(0), _OUT_OF_RANGE, message)

    def _homes_of(self, dim: Dim) -> list[Scope]:
        return [self._homes[symbol] for symbol in getattr(dim, "symbols", ()) if symbol in self._homes]

    def _section(self, dim: Dim) -> list[str]:
        homes = self._homes_of(dim)
        return max(homes, key=lambda scope: scope.depth).body if homes else self.prologue

    def _fail_if(self, failed: Expr, status: int, message: str) -> None:
        text = quoted(CHECK_START + printable(f"{self.subject}: {message}") + CHECK_END)
        # IREE fails to compile a check of a status that it can prove to be 0, so only the branch may be constant.
        check = f"util.status.check_ok {self.code.constant(status, I32).name}, {text}"
        self.code.lines.append(f"scf.if {failed.name} {{\n{check}\n}}")
