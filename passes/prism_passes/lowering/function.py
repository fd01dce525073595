"""The function being written, and the few forms of linalg that every lowering is made of."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from prism_passes.codegen.elements import I32, INDEX, Element, beyond_32_bits
from prism_passes.codegen.scalars import Scalar
from prism_passes.codegen.text import quoted
from prism_passes.dialect import types
from prism_passes.dialect.node import LARGEST_INLINE_CONSTANT
from prism_passes.dialect.types import Array, DType
from prism_passes.errors import Refusal
from prism_passes.kernels.executable import Kernel
from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.host import Host
from prism_passes.lowering.tensor import Tensor, spell_tensor
from prism_passes.module_format import PARAMETER_SCOPE
from prism_passes.toolchain.devices import Device

Strided: TypeAlias = Mapping[int, int]
"""A position that is a sum over loops, each times a step, as in a sliding window."""
Read: TypeAlias = tuple[Tensor, Sequence[int | Strided]]
"""An operand, and the loop that runs along each of its axes."""


BUFFER_VIEW = "!hal.buffer_view"


def size_of_view(view: str, axis: int) -> str:
    return f"hal.buffer_view.dim<{view} : {BUFFER_VIEW}>[{axis}] : index"


def _spell_position(loop: int | Strided) -> str:
    return f"d{loop}" if isinstance(loop, int) else " + ".join(f"d{each} * {step}" for each, step in loop.items())


class Function:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.processor = device.processor
        """None on a GPU."""
        self.host = Host()
        self.code = self.host.code
        self.code.lacks = frozenset(Element.of(dtype) for dtype in device.lacks & {types.INT64, types.FLOAT64})
        self.globals: list[str] = []
        self.kernels: dict[Kernel, str] = {}
        self.weights: dict[str, Callable[[], Array]] = {}
        """The contents of globals, which the text only names."""
        self._symbols: dict[Callable[[], Array], str] = {}

    # Tensors that the host knows.

    def known(self, array: Array, dtype: DType | None = None) -> Tensor:
        """A tensor of numbers, or (with its `dtype`) of host expressions."""
        dtype = array.dtype if dtype is None else dtype
        if array.dtype == object and dims.are_static(array.flat):
            wrapped = [int(Element.of(dtype).literal(int(number))) for number in array.flat]
            array = np.array(wrapped, np.int64).astype(dtype).reshape(array.shape)
        if array.size > LARGEST_INLINE_CONSTANT and array.dtype != object:
            return self.weight(dtype, array.shape, lambda: array)
        return Tensor(dtype, array.shape, self._on_first_use(lambda: self._spell_known(array, dtype)), array)

    def _spell_known(self, array: Array, dtype: DType) -> str:
        element = Element.of(dtype)
        spelled = spell_tensor(element, array.shape)
        if array.size == 0:
            return self.empty(dtype, array.shape).name
        if self._narrows(dtype):
            self.require_narrow(array)
        if array.dtype != object:
            return self.code.assign(f'arith.constant dense<"0x{array.tobytes().hex()}"> : {spelled}')
        if dtype == types.BOOL:  # IREE cannot put a tensor.from_elements of i1 into a kernel
            words = self._spell_known(array, types.INT32)
            return self.code.assign(f"arith.trunci {words} : {spell_tensor(I32, array.shape)} to {spelled}")
        names = [self.host.scalar(dim).to(element).name for dim in array.flat]
        # IREE puts the elements of a higher rank in the wrong places.
        flat = spell_tensor(element, [array.size][: array.ndim])
        name = self.code.assign(f"tensor.from_elements {', '.join(names)} : {flat}")
        return name if flat == spelled else self.code.assign(f"flow.tensor.reshape {name} : {flat} -> {spelled}")

    def weight(self, dtype: DType, shape: Sequence[int], load: Callable[[], Array]) -> Tensor:
        def load_global() -> str:
            if dtype == types.BOOL:  # resources hold whole bytes
                return self.cast(self.weight(np.dtype(np.uint8), shape, lambda: load().view(np.uint8)), dtype).name
            if self._narrows(dtype):
                self.require_narrow(numbers := load())
                return self.cast(self.known(numbers.astype(types.INT32)), dtype).name
            spelled = spell_tensor(Element.of(dtype), shape)
            if (symbol := self._symbols.get(load)) is None:
                symbol = self._symbols[load] = f"weight{len(self.weights)}"
                self.weights[symbol] = load
                parameter = f'#flow.parameter.named<"{PARAMETER_SCOPE}"::"{symbol}">'
                self.globals.append(f"util.global private @{symbol} = {parameter} : {spelled}")
            return self.code.assign(f"util.global.load immutable @{symbol} : {spelled}")

        return Tensor(dtype, shape, self._on_first_use(load_global))

    def _narrows(self, dtype: DType) -> bool:
        return dtype == types.INT64 and dtype in self.device.lacks

    def require_narrow(self, integers: Array) -> None:
        """That numbers or host expressions fit int32."""
        suspects = integers if integers.dtype == object else integers[integers.astype(types.INT32) != integers]
        for number in map(dims.plain, suspects.flat):
            self.host.require(dims.fits_int32(number), beyond_32_bits(number if dims.is_static(number) else "a size"))

    def deferred(self, dtype: DType, shape: Sequence[Dim], make: Callable[[], Tensor]) -> Tensor:
        """A tensor that may never be needed."""
        return Tensor(dtype, shape, self._on_first_use(lambda: make().name))

    def _on_first_use(self, emit: Callable[[], str]) -> Callable[[], str]:
        """The value is defined in the present scope, whichever region is being written when it is first needed."""
        scope = self.host.scope

        def name() -> str:
            with self.host.inside(scope):
                return emit()

        return name

    def integers(self, tensor: Tensor, what: str) -> list[Dim]:
        """The elements as host integers; read back from the device if they are data."""
        if tensor.known is not None:
            return [dims.plain(number) for number in tensor.known.flat]
        if not dims.is_static(tensor.count) or tensor.count > LARGEST_INLINE_CONSTANT:
            raise Refusal(f"the length of {what} must be fixed")
        positions = itertools.product(*map(range, tensor.shape))
        return [self.host.data(self.extract(tensor, [*map(self.host.scalar, at)]).to(INDEX)) for at in positions]

    def integer(self, tensor: Tensor, what: str) -> Dim:
        self.host.require_equal(tensor.count, 1, f"{what} must have one element")
        if tensor.known is not None:
            return dims.plain(tensor.known.item())
        return self.host.data(self.extract(tensor, [self.host.scalar(0)] * tensor.rank).to(INDEX))

    # Loops.

    def empty(self, dtype: DType, shape: Sequence[Dim]) -> Tensor:
        self.host.require_room(shape)
        spelled = spell_tensor(Element.of(dtype), shape)
        return Tensor(dtype, shape, self.code.assign(f"tensor.empty({self._dynamic_sizes(shape)}) : {spelled}"))

    def full(self, dtype: DType, shape: Sequence[Dim], value: float) -> Tensor:
        empty, scalar = self.empty(dtype, shape), self.code.constant(value, Element.of(dtype))
        text = f"linalg.fill ins({scalar.name} : {scalar.type}) outs({empty.name} : {empty.type}) -> {empty.type}"
        return empty if empty.count == 0 else Tensor(dtype, shape, self.code.assign(text))

    def compute(
        self, dtype: DType, shape: Sequence[Dim], body: Callable[..., Scalar], reads: Sequence[Read] = ()
    ) -> Tensor:
        """The tensor whose elements are `body(*elements read)`. The body may call `position` and `extract`."""
        return self.accumulate(self.empty(dtype, shape), lambda _, *elements: body(*elements), reads)

    def accumulate(self, initial: Tensor, body: Callable[..., Scalar], reads: Sequence[Read]) -> Tensor:
        """Fold `body(accumulator, *elements read)` over the loops that come after those of `initial`'s axes."""
        if any(tensor.count == 0 for tensor in (initial, *(tensor for tensor, _ in reads))):
            return initial
        loop_count = max([initial.rank, *(loop + 1 for _, loops in reads for loop in loops if isinstance(loop, int))])
        variables = ", ".join(f"d{loop}" for loop in range(loop_count))
        maps = [
            f"affine_map<({variables}) -> ({', '.join(map(_spell_position, loops))})>"
            for _, loops in (*reads, (initial, range(initial.rank)))
        ]
        kinds = ['"parallel"' if loop < initial.rank else '"reduction"' for loop in range(loop_count)]
        operands = [tensor for tensor, _ in reads]
        ins = f"ins({', '.join(t.name for t in operands)} : {', '.join(t.type for t in operands)})" if reads else ""
        block = self.block([*operands, initial], lambda *xs: body(xs[-1], *xs[:-1]).to(initial.element), "linalg")
        name = self.code.assign(
            f"linalg.generic {{indexing_maps = [{', '.join(maps)}], iterator_types = [{', '.join(kinds)}]}} "
            f"{ins} outs({initial.name} : {initial.type}) {block} -> {initial.type}"
        )
        return Tensor(initial.dtype, initial.shape, name)

    def block(self, operands: Sequence[Tensor], body: Callable[..., Scalar], dialect: str) -> str:
        """The region of an operation that applies `body` to an element of each operand."""
        arguments = [self.code.argument(tensor.element) for tensor in operands]
        text, _ = self.code.region(lambda: [body(*arguments)], f"{dialect}.yield")
        return f"{{\n^bb0({', '.join(f'{argument.name}: {argument.type}' for argument in arguments)}):\n{text}\n}}"

    def position(self, loop: int) -> Scalar:
        return self.code.value(f"linalg.index {loop} : index", INDEX)

    def extract(self, tensor: Tensor, indices: Sequence[Scalar]) -> Scalar:
        """Nothing checks the indices."""
        text = f"tensor.extract {tensor.name}[{', '.join(index.name for index in indices)}] : {tensor.type}"
        return self.code.value(text, tensor.element)

    def remap(self, x: Tensor, shape: Sequence[Dim], source: Callable[[int, Scalar], Scalar]) -> Tensor:
        """The tensor that holds, at each position along each axis, what `x` has at `source(axis, position)`."""
        return self.compute(
            x.dtype, shape, lambda: self.extract(x, [source(axis, self.position(axis)) for axis in range(x.rank)])
        )

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else self.compute(dtype, x.shape, lambda value: value, [(x, range(x.rank))])

    # Operands of other operations.

    def imported(self, view: str, label: str, dtype: DType, shape: Sequence[Dim]) -> Tensor:
        if self._narrows(dtype):
            return self.cast(self.imported(view, label, types.INT32, shape), dtype)
        text = f"hal.tensor.import {view} {quoted(label)} : {BUFFER_VIEW} -> {self.shaped_type(dtype, shape)}"
        return Tensor(dtype, shape, self.code.assign(text))

    def exportable(self, x: Tensor) -> Tensor:
        """In the type that it has in a buffer view."""
        return self.cast(x, types.INT32) if self._narrows(x.dtype) else x

    def _dynamic_sizes(self, shape: Sequence[Dim]) -> str:
        return ", ".join(self.host.scalar(size).name for size in shape if not dims.is_static(size))

    def mixed(self, integers: Sequence[Dim]) -> str:
        """MLIR's list of static and dynamic integers."""
        return "[" + ", ".join(str(n) if dims.is_static(n) else self.host.scalar(n).name for n in integers) + "]"

    def shaped_type(self, dtype: DType, shape: Sequence[Dim]) -> str:
        """The type with its dynamic sizes, as IREE's flow dialect writes it."""
        spelled, sizes = spell_tensor(Element.of(dtype), shape), self._dynamic_sizes(shape)
        return f"{spelled}{{{sizes}}}" if sizes else spelled
