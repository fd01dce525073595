"""What a kernel is written for: a processor, flat buffers, and an executable that bypasses IREE's own tiling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from prism_passes.backend.codegen.expressions import I1, I32, INDEX, Code, Element, Expr, spell
from prism_passes.dialect import types
from prism_passes.dialect.types import DType


@dataclass(frozen=True)
class Processor:
    vector_bytes: int
    registers: int

    def lanes(self, dtype: DType) -> int:
        """Of one register, in the type that `dtype` is computed in."""
        return self.vector_bytes // types.widened(dtype).itemsize


AVX512, AVX2, SSE, NEON = Processor(64, 32), Processor(32, 16), Processor(16, 16), Processor(16, 32)


BITS16 = Element("i16", 16, is_signed=False)
"""How bfloat16 is stored."""
EXECUTABLE = "kernels"
CACHE_LINE_BITS = 512
STACK_BYTES = 64 * 1024
"""For the buffers of a workgroup. IREE's threads have twice as much."""


@dataclass(frozen=True)
class Buffer:
    """Elements are read and written in the type that they are computed in. A masked lane touches no memory."""

    code: Code
    name: str
    stored: Element
    element: Element
    is_reinterpreted: bool = False

    def of_bits(self, element: Element) -> "Buffer":
        """The same memory, holding another type of the same width."""
        return self if element == self.element else replace(self, element=element, is_reinterpreted=True)

    @property
    def _type(self) -> str:
        return f"memref<?x{self.stored.spelling}>"

    def load(self, at: Expr, lanes: int | None = None) -> Expr:
        if lanes is None:
            text = f"memref.load {self.name}[{at.name}] : {self._type}"
        else:
            text = f"vector.load {self.name}[{at.name}] : {self._type}, {spell(self.stored, lanes)}"
        return self._widened(self.code.value(text, self.stored, lanes))

    def load_masked(self, at: Expr, mask: Expr, otherwise: float) -> Expr:
        zeros = self.code.constant(0, self.stored, mask.lanes)
        operands = f"{self.name}[{at.name}], {mask.name}, {zeros.name}"
        text = f"vector.maskedload {operands} : {self._type}, {mask.type}, {zeros.type} into {zeros.type}"
        return mask.select(self._widened(self.code.value(text, self.stored, mask.lanes)), otherwise)

    def load_first(self, at: Expr, count: Expr, lanes: int, otherwise: float = 0) -> Expr:
        """A vector of which only `count` lanes may be read. Masks are slow on processors without AVX-512."""
        return self.code.branch(
            count >= lanes,
            lambda: self.load(at, lanes),
            lambda: self.load_masked(at, first_lanes(self.code, count, lanes), otherwise),
        )

    def gather(self, at: Expr, mask: Expr) -> Expr:
        """The element at each lane's own position, and 0 where the mask is off."""
        if at.lanes is None:
            return self.code.branch(mask, lambda: self.load(at), lambda: self.code.constant(0, self.element))
        zeros = self.code.constant(0, self.stored, at.lanes)
        operands = f"{self.name}[{self.code.constant(0).name}] [{at.name}], {mask.name}, {zeros.name}"
        text = f"vector.gather {operands} : {self._type}, {at.type}, {mask.type}, {zeros.type} into {zeros.type}"
        return self._widened(self.code.value(text, self.stored, at.lanes))

    def prefetch(self, at: Expr, lanes: int, *, level: int = 1, use: str = "read") -> None:
        """A hint to fetch into the cache of this level. It may point anywhere."""
        for offset in range(0, lanes, CACHE_LINE_BITS // self.stored.bits):
            place = f"{self.name}[{(at + offset).name}]"
            self.code.lines.append(f"memref.prefetch {place}, {use}, locality<{4 - level}>, data : {self._type}")

    def store(self, value: Expr, at: Expr, mask: Expr | None = None) -> None:
        value, place = self._narrowed(value), f"{self.name}[{at.name}]"
        if mask is not None:
            text = f"vector.maskedstore {place}, {mask.name}, {value.name} : {self._type}, {mask.type}, {value.type}"
        elif value.lanes is not None:
            text = f"vector.store {value.name}, {place} : {self._type}, {value.type}"
        else:
            text = f"memref.store {value.name}, {place} : {self._type}"
        self.code.lines.append(text)

    def store_first(self, value: Expr, at: Expr, count: Expr) -> None:
        lanes = value.lanes or 1
        self.code.when(
            count >= lanes,
            lambda: self.store(value, at),
            lambda: self.store(value, at, first_lanes(self.code, count, lanes)),
        )

    # bfloat16 is the upper half of a float32. Doing that by hand needs no support from the processor or from libraries.

    def _widened(self, value: Expr) -> Expr:
        if self.is_reinterpreted:
            return value.reinterpreted(self.element)
        return (value.to(I32) << 16).reinterpreted(self.element) if self.stored == BITS16 else value.to(self.element)

    def _narrowed(self, value: Expr) -> Expr:
        if self.stored != BITS16:
            return value.reinterpreted(self.stored) if self.is_reinterpreted else value.to(self.stored)
        bits = value.reinterpreted(I32)
        to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return value.is_nan().select(0x7FC0, to_nearest_even).to(BITS16)


def first_lanes(code: Code, count: Expr, lanes: int) -> Expr:
    """The mask with its first `count` lanes on."""
    return code.value(f"vector.create_mask {count.name} : {spell(I1, lanes)}", I1, lanes)


class Workgroup:
    """What one workgroup sees: its number, the sizes it was passed, and its buffers."""

    def __init__(self, size_count: int, inputs: Sequence[DType], results: Sequence[DType]) -> None:
        bindings = ["#hal.pipeline.binding<storage_buffer, ReadOnly>"] * len(inputs)
        bindings += ["#hal.pipeline.binding<storage_buffer>"] * len(results)
        self.layout = layout = f"#hal.pipeline.layout<constants = {size_count}, bindings = [{', '.join(bindings)}]>"
        self.code = Code()
        self.number = self.code.value("hal.interface.workgroup.id[0] : index", INDEX)
        self.sizes: Sequence[Expr] = [
            self.code.value(f"hal.interface.constant.load layout({layout}) ordinal({ordinal}) : i32", I32).to(INDEX)
            for ordinal in range(size_count)
        ]
        self.inputs = [self._buffer(*each) for each in enumerate(inputs)]
        self.results = [self._buffer(*each) for each in enumerate(results, len(inputs))]

    def _buffer(self, number: int, dtype: DType) -> Buffer:
        stored = BITS16 if dtype == types.BFLOAT16 else Element.of(dtype)
        # Nothing reads the length of the memref, and nothing may assume that it is aligned.
        zero, unbounded = self.code.constant(0), self.code.constant(2**48)
        name = self.code.assign(
            f"hal.interface.binding.subspan layout({self.layout}) binding({number}) "
            f"offset({zero.name}) : memref<?x{stored.spelling}>{{{unbounded.name}}}"
        )
        return Buffer(self.code, name, stored, Element.of(types.widened(dtype)))

    def share_of(self, tasks: Expr, tasks_per_group: Expr) -> tuple[Expr, Expr, int]:
        """The bounds of a loop over this workgroup's tasks."""
        first = self.number * tasks_per_group
        return first, (first + tasks_per_group).minimum(tasks), 1

    def stack_buffer(self, element: Element, length: int) -> Buffer:
        spelled = f"memref<{length}x{element.spelling}>"
        fixed = self.code.assign(f"memref.alloca() alignment = 64 : {spelled}")
        name = self.code.assign(f"memref.cast {fixed} : {spelled} to memref<?x{element.spelling}>")
        return Buffer(self.code, name, element, element)


def executable(workgroups: Mapping[str, Workgroup], *, with_bodies: bool = True) -> str:
    """With an entry point for each symbol."""
    exports, functions = "", ""
    for ordinal, (symbol, workgroup) in enumerate(workgroups.items()):
        body = "\n".join(workgroup.code.lines) if with_bodies else ""
        exports += f"""hal.executable.export public @{symbol} ordinal({ordinal}) layout({workgroup.layout})
            count(%device: !hal.device, %workgroups: index) -> (index, index, index) {{
          %one = arith.constant 1 : index
          hal.return %workgroups, %one, %one : index, index, index
        }}\n"""
        functions += f"""func.func @{symbol}() attributes {{
            translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>}} {{
          {body}
          return
        }}\n"""
    return f"hal.executable.source @{EXECUTABLE} {{\n{exports}builtin.module {{\n{functions}}}\n}}\n" * bool(workgroups)
