"""The function being written: its tensors, the few forms of linalg that lowerings are made of, and dispatches."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from prism_passes.analysis import Dim, Shaped, dims
from prism_passes.analysis.polynomials import plain
from prism_passes.backend.codegen.expressions import I32, INDEX, Element, Expr, beyond_32_bits, is_small, quoted
from prism_passes.backend.codegen.workgroup import EXECUTABLE, Workgroup
from prism_passes.backend.emit.host import Host
from prism_passes.backend.emit.ledger import Ledger
from prism_passes.backend.iree.devices import Device
from prism_passes.dialect import types
from prism_passes.dialect.operators import NEWEST_OPSET
from prism_passes.dialect.program import LARGEST_INLINE_CONSTANT
from prism_passes.dialect.types import Array, DType
from prism_passes.errors import Refusal
from prism_passes.module_format import PARAMETER_SCOPE
from prism_passes.rewrite.binding import Registry


def spell_tensor(element: Element, shape: Sequence[Dim]) -> str:
    return "tensor<" + "".join(f"{size}x" if dims.is_static(size) else "?x" for size in shape) + f"{element.spelling}>"


class TensorValue(Shaped):
    def __init__(
        self,
        dtype: DType,
        shape: Sequence[Dim],
        name: str | Callable[[], str],
        known: Array | None = None,
        storage: "TensorValue | None" = None,
    ) -> None:
        """`name` is the SSA value, or a function that emits it on first use: constants are often never needed as one.

        `storage` is the tensor that this is a reshape of, which is all that a kernel needs.
        """
        super().__init__(dtype, shape, known)
        self._name, self.storage = name, storage

    @cached_property
    def name(self) -> str:
        return self._name if isinstance(self._name, str) else self._name()

    @property
    def element(self) -> Element:
        return Element.of(self.dtype)

    @property
    def type(self) -> str:
        return spell_tensor(self.element, self.shape)


def require_machine_type(dtype: DType) -> None:
    if dtype not in types.FLOATS and dtype.kind not in "biu" and not is_small(dtype):
        raise Refusal(f"tensors of {types.spell_element(types.code_of(dtype))} are not compiled")


lowers = Registry(since=NEWEST_OPSET, given=["result"])
"""Registers `function(f, *inputs, **attributes)`, which returns a tensor for each output.

It runs after the operator's shape function, unless that has found the results' elements. A keyword `result` receives
the first result's `Shaped`. A subgraph arrives as a function from its inputs to its outputs.
"""

guards = Registry(since=NEWEST_OPSET)
"""Registers `function(device, *inputs, **attributes)`, which refuses the calls that the lowering does not take."""


Strided: TypeAlias = Mapping[int, int]
"""A position that is a sum over loops, each times a step, as in a sliding window."""
Read: TypeAlias = tuple[TensorValue, Sequence[int | Strided]]
"""An operand, and the loop that runs along each of its axes."""


BUFFER_VIEW = "!hal.buffer_view"


def size_of_view(view: str, axis: int) -> str:
    return f"hal.buffer_view.dim<{view} : {BUFFER_VIEW}>[{axis}] : index"


def _spell_position(loop: int | Strided) -> str:
    return f"d{loop}" if isinstance(loop, int) else " + ".join(f"d{each} * {step}" for each, step in loop.items())


class FunctionBuilder(Host):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.processor = device.processor
        """None on a GPU."""
        self.code.lacks = frozenset(Element.of(dtype) for dtype in device.lacks & {types.INT64, types.FLOAT64})
        self.globals: list[str] = []
        self.kernels: dict[object, str] = {}
        self.workgroups: dict[str, Workgroup] = {}
        self.weights: dict[str, Callable[[], Array]] = {}
        """The contents of globals, which the text only names."""
        self.work: Dim = 0
        """The multiply-adds of the node that is being written."""
        self.ledger = Ledger()
        self._symbols: dict[Callable[[], Array], str] = {}
        self._read_back: dict[object, Dim] = {}

    # Tensors that the host knows.

    def known(self, array: Array, dtype: DType | None = None) -> TensorValue:
        """A tensor of numbers, or (with its `dtype`) of host expressions."""
        dtype, given = array.dtype if dtype is None else dtype, Shaped.of(array, dtype).known
        array = array if given is None else given
        if array.size > LARGEST_INLINE_CONSTANT and array.dtype != object:
            return self.weight(dtype, array.shape, lambda: array)
        return TensorValue(dtype, array.shape, self._on_first_use(lambda: self._spell_known(array, dtype)), array)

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
        names = [self.scalar(dim).to(element).name for dim in array.flat]
        # IREE puts the elements of a higher rank in the wrong places.
        flat = spell_tensor(element, [array.size][: array.ndim])
        name = self.code.assign(f"tensor.from_elements {', '.join(names)} : {flat}")
        return name if flat == spelled else self.code.assign(f"flow.tensor.reshape {name} : {flat} -> {spelled}")

    def weight(self, dtype: DType, shape: Sequence[int], load: Callable[[], Array]) -> TensorValue:
        def load_global() -> str:
            if dtype == types.BOOL:  # resources hold whole bytes
                return self.cast(self.weight(np.dtype(np.uint8), shape, lambda: load().view(np.uint8)), dtype).name
            if self._narrows(dtype):
                self.require_narrow(numbers := load())
                return self.cast(self.known(numbers.astype(types.INT32)), dtype).name
            spelled = spell_tensor(Element.of(dtype), shape)
            if (symbol := self._symbols.get(load)) is None:  # a loop's body may be written several times
                symbol = self._symbols[load] = f"weight{len(self.weights)}"
                self.weights[symbol] = load
                parameter = f'#flow.parameter.named<"{PARAMETER_SCOPE}"::"{symbol}">'
                self.globals.append(f"util.global private @{symbol} = {parameter} : {spelled}")
            return self.code.assign(f"util.global.load immutable @{symbol} : {spelled}")

        return TensorValue(dtype, shape, self._on_first_use(load_global))

    def _narrows(self, dtype: DType) -> bool:
        return dtype == types.INT64 and dtype in self.device.lacks

    def require_narrow(self, integers: Array) -> None:
        """That numbers or host expressions fit int32."""
        suspects = integers if integers.dtype == object else integers[integers.astype(types.INT32) != integers]
        for number in map(plain, suspects.flat):
            self.require(dims.fits_int32(number), beyond_32_bits(number if dims.is_static(number) else "a size"))

    def _on_first_use(self, emit: Callable[[], str]) -> Callable[[], str]:
        """The value is defined in the present scope, whichever region is being written when it is first needed."""
        scope = self.scope

        def name() -> str:
            with self.inside(scope):
                return emit()

        return name

    def begin(self, subject: str) -> None:
        """The work on a node."""
        self.subject, self.work = subject, 0
        self._read_back.clear()

    def element_of(self, x: Shaped, position: Sequence[int]) -> Dim:
        """Read back from the device, once for a node's shape function and its lowering."""
        assert isinstance(x, TensorValue)
        if (key := (x, *position)) not in self._read_back:
            self._read_back[key] = self.data(self.extract(x, list(map(self.scalar, position))).to(INDEX))
        return self._read_back[key]

    # Loops.

    def empty(self, dtype: DType, shape: Sequence[Dim]) -> TensorValue:
        self.require_room(shape)
        spelled = spell_tensor(Element.of(dtype), shape)
        return TensorValue(dtype, shape, self.code.assign(f"tensor.empty({self._dynamic_sizes(shape)}) : {spelled}"))

    def full(self, dtype: DType, shape: Sequence[Dim], value: float) -> TensorValue:
        empty, scalar = self.empty(dtype, shape), self.code.constant(value, Element.of(dtype))
        text = f"linalg.fill ins({scalar.name} : {scalar.type}) outs({empty.name} : {empty.type}) -> {empty.type}"
        return empty if empty.count == 0 else TensorValue(dtype, shape, self.code.assign(text))

    def compute(
        self, dtype: DType, shape: Sequence[Dim], body: Callable[..., Expr], reads: Sequence[Read] = ()
    ) -> TensorValue:
        """The tensor whose elements are `body(*elements read)`. The body may call `position` and `extract`."""
        return self.accumulate(self.empty(dtype, shape), lambda _, *elements: body(*elements), reads)

    def accumulate(self, initial: TensorValue, body: Callable[..., Expr], reads: Sequence[Read]) -> TensorValue:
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
        return TensorValue(initial.dtype, initial.shape, name)

    def block(self, operands: Sequence[TensorValue], body: Callable[..., Expr], dialect: str) -> str:
        """The region of an operation that applies `body` to an element of each operand."""
        arguments = [self.code.argument(tensor.element) for tensor in operands]
        text, _ = self.code.region(lambda: [body(*arguments)], f"{dialect}.yield")
        return f"{{\n^bb0({', '.join(f'{argument.name}: {argument.type}' for argument in arguments)}):\n{text}\n}}"

    def position(self, loop: int) -> Expr:
        return self.code.value(f"linalg.index {loop} : index", INDEX)

    def extract(self, tensor: TensorValue, indices: Sequence[Expr]) -> Expr:
        """Nothing checks the indices."""
        text = f"tensor.extract {tensor.name}[{', '.join(index.name for index in indices)}] : {tensor.type}"
        return self.code.value(text, tensor.element)

    def remap(self, x: TensorValue, shape: Sequence[Dim], source: Callable[[int, Expr], Expr]) -> TensorValue:
        """The tensor that holds, at each position along each axis, what `x` has at `source(axis, position)`."""
        return self.compute(
            x.dtype, shape, lambda: self.extract(x, [source(axis, self.position(axis)) for axis in range(x.rank)])
        )

    def cast(self, x: TensorValue, dtype: DType) -> TensorValue:
        return x if x.dtype == dtype else self.compute(dtype, x.shape, lambda value: value, [(x, range(x.rank))])

    # Operands of other operations.

    def imported(self, view: str, label: str, dtype: DType, shape: Sequence[Dim]) -> TensorValue:
        if self._narrows(dtype):
            return self.cast(self.imported(view, label, types.INT32, shape), dtype)
        text = f"hal.tensor.import {view} {quoted(label)} : {BUFFER_VIEW} -> {self.shaped_type(dtype, shape)}"
        return TensorValue(dtype, shape, self.code.assign(text))

    def exportable(self, x: TensorValue) -> TensorValue:
        """In the type that it has in a buffer view."""
        return self.cast(x, types.INT32) if self._narrows(x.dtype) else x

    def _dynamic_sizes(self, shape: Sequence[Dim]) -> str:
        return ", ".join(self.scalar(size).name for size in shape if not dims.is_static(size))

    def mixed(self, integers: Sequence[Dim]) -> str:
        """MLIR's list of static and dynamic integers."""
        return "[" + ", ".join(str(n) if dims.is_static(n) else self.scalar(n).name for n in integers) + "]"

    def shaped_type(self, dtype: DType, shape: Sequence[Dim]) -> str:
        """The type with its dynamic sizes, as IREE's flow dialect writes it."""
        spelled, sizes = spell_tensor(Element.of(dtype), shape), self._dynamic_sizes(shape)
        return f"{spelled}{{{sizes}}}" if sizes else spelled


_ELEMENTS_PER_WORKGROUP = 2**16
"""Enough to hide the cost of scheduling a workgroup, and few enough to spread small batches over the cores."""


def shared_out(tasks: Dim, elements_in_each: Dim) -> tuple[Dim, Dim]:
    """How many workgroups there are, and how many tasks each takes."""
    tasks_per_group = dims.quotient(_ELEMENTS_PER_WORKGROUP, elements_in_each + 1) + 1
    return dims.maximum(dims.steps_within(tasks, tasks_per_group), 1), tasks_per_group


class Body(Protocol):
    """Must be hashable: equal ones share an executable."""

    name: ClassVar[str]

    @property
    def write(self) -> Callable[..., None]: ...


def dispatch(
    f: FunctionBuilder,
    body: Body,
    workgroups: Dim,
    sizes: Sequence[Dim],
    inputs: Sequence[TensorValue],
    results: Sequence[Shaped],
    *fixed: Any,
) -> list[TensorValue]:
    """`sizes` are passed at run time, and `fixed` to the body as it is written."""
    signature = len(sizes), tuple(x.dtype for x in inputs), tuple(x.dtype for x in results)
    if (key := (body, signature, *fixed)) not in f.kernels:
        f.kernels[key] = f"{body.name}_{len(f.kernels)}"
        body.write(workgroup := Workgroup(*signature), *fixed)
        f.workgroups[f.kernels[key]] = workgroup
    for result in results:
        f.require_room(result.shape)
    for size in (workgroups, *sizes):
        f.require(dims.less(size, 2**31), "a size is beyond the kernel's limit of 2^31")
    scalars = [f.scalar(size).to(I32) for size in sizes]
    # IREE cannot bind a tensor that is known to be empty. The kernel will not touch its stand-in.
    inputs = [f.full(x.dtype, [1], 0) if x.count == 0 else (x.storage or x) for x in inputs]
    outputs = [x.with_shape([1]) if 0 in x.shape else x for x in results]
    operands = ", ".join([*(scalar.name for scalar in scalars), *(x.name for x in inputs)])
    operand_types = [*(scalar.type for scalar in scalars), *(f.shaped_type(x.dtype, x.shape) for x in inputs)]
    result_types = [f.shaped_type(x.dtype, x.shape) for x in outputs]
    symbol = f.kernels[key]
    text = (
        f"flow.dispatch @{EXECUTABLE}::@{symbol}[{f.scalar(workgroups).name}]({operands}) "
        f": ({', '.join(operand_types)}) -> ({', '.join(result_types)})"
    )
    return [
        f.empty(x.dtype, x.shape) if 0 in x.shape else TensorValue(x.dtype, x.shape, name)
        for x, name in zip(results, f.code.assign_many(text, len(results)), strict=True)
    ]
