"""The host's part of a compiled function: integers, and the checks that turn bad inputs into errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from prism_passes.codegen.elements import I32, INDEX
from prism_passes.codegen.scalars import Code, Scalar
from prism_passes.codegen.text import quoted
from prism_passes.errors import Misfit, printable
from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim
from prism_passes.module_format import CHECK_END, CHECK_START

_INVALID_ARGUMENT, _OUT_OF_RANGE = 3, 11


@dataclass(frozen=True)
class Scope:
    """The function's own block, a branch, or the body of a loop."""

    depth: int
    checked: set[Dim]
    body: list[str] = field(default_factory=list)
    epilogue: list[str] = field(default_factory=list)


class Host:
    """Writes three sections. IREE ends a command buffer at every check, so checks go before or after the work.

    `prologue` holds whatever follows from the inputs' sizes alone, `body` the tensor operations and what depends on
    their data, and `epilogue` reads back the flags that kernels set on meeting a bad index.
    """

    def __init__(self) -> None:
        self.code = Code()
        self.prologue: list[str] = []
        self.subject = ""
        """The node that a failed check blames."""
        self.scope = Scope(0, set(), self.code.lines)
        self._scalars: dict[Dim, Scalar] = {}
        self._homes: dict[Dim, Scope] = {}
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
        symbol = dims.size_symbol(f"size{len(self._scalars)}")
        with self.code.writing_to(self.prologue):
            self._scalars[symbol] = self.code.value(operation, INDEX)
        return symbol

    def data(self, value: Scalar, *, is_size: bool = False) -> Dim:
        symbol = (dims.size_symbol if is_size else dims.data_symbol)(f"data{len(self._scalars)}")
        self._scalars[symbol], self._homes[symbol] = value, self.scope
        return symbol

    def scalar(self, dim: Dim) -> Scalar:
        """The integer as an `index` value, defined outside any region that is being written."""
        dim = dims.plain(dim)
        if dim not in self._scalars:
            with self.code.writing_to(self._section(dim)):
                self._scalars[dim] = self.code.constant(dim) if dims.is_static(dim) else dims.evaluate(dim, self.scalar)
        return self._scalars[dim]

    def require(self, condition: Dim, message: str) -> None:
        if condition == 0:
            raise Misfit(message)
        if not dims.is_static(condition) and condition not in self.scope.checked:
            self.scope.checked.add(condition)
            holds = self.scalar(condition)
            with self.code.writing_to(self.body if self.scope.depth else self._section(condition)):
                self._fail_if(holds.equals(0), _INVALID_ARGUMENT, message)

    def require_equal(self, a: Dim, b: Dim, message: str) -> Dim:
        """Returns the better known of the two."""
        self.require(dims.equal(a, b), message)
        return b if dims.is_static(b) else a

    def require_shape(self, shape: Sequence[Dim], expected: Sequence[Dim], message: str) -> None:
        self.require(int(len(shape) == len(expected)), message)
        for size, other in zip(shape, expected, strict=True):
            self.require_equal(size, other, message)

    def as_size(self, dim: Dim, message: str = "a size is negative") -> Dim:
        self.require(dims.at_most(0, dim), message)
        return dims.maximum(dim, 0)

    def require_room(self, shape: Sequence[Dim]) -> None:
        self.require(dims.has_room(shape), "a tensor would be too large for any memory")

    def require_clear(self, flag: str, message: str) -> None:
        """Fail the call, once all work is done, if the `tensor<i32>` of this name is not zero."""
        with self.code.writing_to(self.epilogue):
            value = self.code.value(f"tensor.extract {flag}[] : tensor<i32>", I32)
            self._fail_if(value.differs(0), _OUT_OF_RANGE, message)

    def _homes_of(self, dim: Dim) -> list[Scope]:
        return [self._homes[symbol] for symbol in dims.symbols_in(dim) if symbol in self._homes]

    def _section(self, dim: Dim) -> list[str]:
        homes = self._homes_of(dim)
        return max(homes, key=lambda scope: scope.depth).body if homes else self.prologue

    def _fail_if(self, failed: Scalar, status: int, message: str) -> None:
        text = quoted(CHECK_START + printable(f"{self.subject}: {message}") + CHECK_END)
        # IREE fails to compile a check of a status that it can prove to be 0, so only the branch may be constant.
        check = f"util.status.check_ok {self.code.constant(status, I32).name}, {text}"
        self.code.lines.append(f"scf.if {failed.name} {{\n{check}\n}}")
