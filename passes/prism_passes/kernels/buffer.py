"""The flat memory that kernels read and write."""

from dataclasses import dataclass

from prism_passes.codegen.elements import I1, I32, Element, spell
from prism_passes.codegen.scalars import Code, Scalar

BITS16 = Element("i16", 16, is_signed=False)
"""How bfloat16 is stored."""
_CACHE_LINE_BITS = 512


@dataclass(frozen=True)
class Buffer:
    """Elements are read and written in the type that they are computed in. A masked lane touches no memory."""

    code: Code
    name: str
    stored: Element
    element: Element

    @property
    def _type(self) -> str:
        return f"memref<?x{self.stored.spelling}>"

    def load(self, at: Scalar, lanes: int | None = None) -> Scalar:
        if lanes is None:
            text = f"memref.load {self.name}[{at.name}] : {self._type}"
        else:
            text = f"vector.load {self.name}[{at.name}] : {self._type}, {spell(self.stored, lanes)}"
        return self._widened(self.code.value(text, self.stored, lanes))

    def load_masked(self, at: Scalar, mask: Scalar, otherwise: float) -> Scalar:
        zeros = self.code.constant(0, self.stored, mask.lanes)
        operands = f"{self.name}[{at.name}], {mask.name}, {zeros.name}"
        text = f"vector.maskedload {operands} : {self._type}, {mask.type}, {zeros.type} into {zeros.type}"
        return mask.select(self._widened(self.code.value(text, self.stored, mask.lanes)), otherwise)

    def load_first(self, at: Scalar, count: Scalar, lanes: int, otherwise: float = 0) -> Scalar:
        """A vector of which only `count` lanes may be read. Masks are slow on processors without AVX-512."""
        return self.code.branch(
            count >= lanes,
            lambda: self.load(at, lanes),
            lambda: self.load_masked(at, first_lanes(self.code, count, lanes), otherwise),
        )

    def gather(self, at: Scalar, mask: Scalar) -> Scalar:
        """The element at each lane's own position, and 0 where the mask is off."""
        if at.lanes is None:
            return self.code.branch(mask, lambda: self.load(at), lambda: self.code.constant(0, self.element))
        zeros = self.code.constant(0, self.stored, at.lanes)
        operands = f"{self.name}[{self.code.constant(0).name}] [{at.name}], {mask.name}, {zeros.name}"
        text = f"vector.gather {operands} : {self._type}, {at.type}, {mask.type}, {zeros.type} into {zeros.type}"
        return self._widened(self.code.value(text, self.stored, at.lanes))

    def prefetch(self, at: Scalar, lanes: int, *, level: int = 1) -> None:
        """A hint to fetch into the cache of this level. It may point anywhere."""
        for offset in range(0, lanes, _CACHE_LINE_BITS // self.stored.bits):
            place = f"{self.name}[{(at + offset).name}]"
            self.code.lines.append(f"memref.prefetch {place}, read, locality<{4 - level}>, data : {self._type}")

    def store(self, value: Scalar, at: Scalar, mask: Scalar | None = None) -> None:
        value, place = self._narrowed(value), f"{self.name}[{at.name}]"
        if mask is not None:
            text = f"vector.maskedstore {place}, {mask.name}, {value.name} : {self._type}, {mask.type}, {value.type}"
        elif value.lanes is not None:
            text = f"vector.store {value.name}, {place} : {self._type}, {value.type}"
        else:
            text = f"memref.store {value.name}, {place} : {self._type}"
        self.code.lines.append(text)

    def store_first(self, value: Scalar, at: Scalar, count: Scalar) -> None:
        lanes = value.lanes or 1
        self.code.when(
            count >= lanes,
            lambda: self.store(value, at),
            lambda: self.store(value, at, first_lanes(self.code, count, lanes)),
        )

    # bfloat16 is the upper half of a float32. Doing that by hand needs no support from the processor or from libraries.

    def _widened(self, value: Scalar) -> Scalar:
        return (value.to(I32) << 16).reinterpreted(self.element) if self.stored == BITS16 else value.to(self.element)

    def _narrowed(self, value: Scalar) -> Scalar:
        if self.stored != BITS16:
            return value.to(self.stored)
        bits = value.reinterpreted(I32)
        to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return value.is_nan().select(0x7FC0, to_nearest_even).to(BITS16)


def first_lanes(code: Code, count: Scalar, lanes: int) -> Scalar:
    """The mask with its first `count` lanes on."""
    return code.value(f"vector.create_mask {count.name} : {spell(I1, lanes)}", I1, lanes)
