"""Bit operators, over the whole range of each type."""

import numpy as np

from samples import Sample, sampler

INTEGERS = ("i1", "u1", "i2", "i4", "u4", "i8", "u8")


def any_bits(random, dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, 0, 1, *random.integers(limits.min, limits.max, 4, dtype)], dtype)


@sampler("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
def every_bit(kind, random):
    for dtype in INTEGERS:
        inputs = [any_bits(random, dtype)[:, None], any_bits(random, dtype)]
        yield Sample(kind, inputs[:1] if kind == "BitwiseNot" else inputs)


@sampler("BitwiseAnd")
def low_bits(kind, random):
    for dtype in "u1", "i4", "u8":
        yield Sample(kind, [any_bits(random, dtype), np.array(15, dtype)], constants=(1,))


@sampler("BitShift")
def every_distance(kind, random):
    for dtype in "u1", "i1", "i4", "i8", "u8":
        places = np.arange(-1, np.iinfo(dtype).bits + 2).astype(dtype)
        for direction in "LEFT", "RIGHT":
            yield Sample(kind, [any_bits(random, dtype)[:, None], places], {"direction": direction}, opset=28)


@sampler("Cast")
def to_unsigned(kind, random):
    for x, to in (np.array([-1, 256, 70_000, 5], "i4"), 2), (np.array([-1, 5], "i1"), 12), (np.array([0, 1], "?"), 2):
        yield Sample(kind, [x], {"to": to})
