"""The values of one input: ordinary ones, or those of a probe, which looks for faults that ordinary ones hide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from onnx_prism.verification.comparison import limits_of
from onnx_prism.verification.roles import Role
from prism_passes.dialect import types
from prism_passes.dialect.types import Array, DType

Domain: TypeAlias = tuple[float, float] | None
DOMAINS: Sequence[Domain] = (None, (0.25, 2), (0.1, 0.9))
"""Of ordinary floats: any, then those that a root or a log takes, then shares. With the last, no integer is 0."""
_LARGEST_SETTING = 8


@dataclass(frozen=True)
class Input:
    dtype: DType
    shape: tuple[int, ...]
    role: Role
    thresholds: Sequence[float] = field(default_factory=list)
    default: Callable[[], Array] | None = None

    @property
    def is_whole(self) -> bool:
        return "int" in self.dtype.name or bool(self.role.index_uses)

    @property
    def holds(self) -> range:
        """The whole numbers of its type. The least of a wide one is left out, since dividing it by -1 traps."""
        if "int" not in self.dtype.name:
            return range(2) if self.dtype == types.BOOL else range(-256, 257)  # which even bfloat16 holds
        limits = limits_of(self.dtype)
        return range(limits.min + (limits.min <= -(2**31)), limits.max + 1)


Distribution: TypeAlias = Callable[[Generator, Input], Array]


def ordinary(random: Generator, x: Input, ignored_share: float = 0.3, *, domain: Domain = None) -> Array:
    if x.role.index_uses:
        return _indices(random, x, ignored_share)
    if x.dtype == types.BOOL and np.prod(x.shape) == 1:
        return np.full(x.shape, ignored_share < 1)  # one trial for each branch of an If
    if x.is_whole and domain == DOMAINS[1] and np.prod(x.shape) == 1 and x.thresholds:  # a setting, such as a rate
        return _stored(np.full(x.shape, x.thresholds[0]), x)
    if x.dtype == types.BOOL or x.is_whole:
        # It may be a mask or a count; and a row of a mask must leave something to attend to.
        mask = np.asarray(random.random(x.shape) < (1 if domain == DOMAINS[-1] else 0.8))
        mask[(..., slice(1)) if x.shape else ()] = True
        return mask.astype(x.dtype)
    domain = domain or (DOMAINS[1] if x.role.is_class_weight else None)
    return _stored(random.uniform(*domain, x.shape) if domain else random.normal(0, 2, x.shape), x)


def _indices(random: Generator, x: Input, ignored_share: float) -> Array:
    valid = _within(x.role.valid_indices(), x.holds)
    indices = np.asarray(random.integers(valid.start, valid.stop, x.shape))
    label = x.role.ignored_label()
    if label is not None and indices.size and np.array(label).astype(x.dtype) == label:
        ignored = np.asarray(random.random(x.shape) < ignored_share)
        if indices.size > 1:  # one of each, at the end, where shifting a language model's labels keeps them
            ignored.flat[-2:] = True, False
            indices.flat[-1] += indices.flat[-1] == label and label + 1 < valid.stop
        indices[ignored] = label
    return indices.astype(x.dtype)


def _within(wanted: range, allowed: range) -> range:
    start = max(wanted.start, allowed.start)
    return range(start, max(min(wanted.stop, allowed.stop), start + 1))


def _stored(values: Array | float, x: Input) -> Array:
    values, largest = np.asarray(values), float(limits_of(x.dtype).max)
    return np.asarray(np.where(np.isinf(values), values, values.clip(-largest, largest))).astype(x.dtype)


def _floats(draw: Callable[[Generator, tuple[int, ...]], Array]) -> Distribution:
    return lambda random, x: _stored(draw(random, x.shape), x)


def _normal(deviation: float) -> Distribution:
    def draw(random: Generator, x: Input) -> Array:
        return _stored(random.normal(0, min(deviation, float(limits_of(x.dtype).max) / 8), x.shape), x)

    return draw


def _signs(random: Generator, shape: tuple[int, ...]) -> Array:
    return np.asarray(random.choice([-1, 1], shape))


def _near_thresholds(*factors: float) -> Distribution:
    """At these multiples of each, or a step to either side."""

    def draw(random: Generator, x: Input) -> Array:
        with np.errstate(all="ignore"):
            at = _stored(np.resize(random.permutation(np.array(x.thresholds, float)), x.shape), x)
            wide, step = at.astype(float), np.spacing(at).astype(float)
            steps = np.where(np.isfinite(wide) & (wide != 0), step * random.choice([-1, 0, 0, 1], x.shape), 0)
            near = _stored(wide * random.choice(factors, x.shape) + steps, x)
        return np.where(random.random(x.shape) < 0.8, near, ordinary(random, x)).astype(x.dtype)

    return draw


def _near_default(random: Generator, x: Input) -> Array:
    assert x.default
    default = x.default().astype(float)
    return _stored(default * random.uniform(0.5, 1.5, x.shape) + (default == 0) * random.uniform(0, 0.5, x.shape), x)


def _integers(bits: int, *, signed: bool = True, least: int = 0) -> Distribution:
    """Evenly spread in value or in magnitude, with the two ends."""

    def draw(random: Generator, x: Input) -> Array:
        span = _within(range(-(2**bits) if signed else least, 2**bits + 1), _allowed(x))
        return _spread(random, x, span)

    return draw


def _allowed(x: Input) -> range:
    is_small = x.role.is_setting or x.role.decides_sizes
    return _within(range(-_LARGEST_SETTING, _LARGEST_SETTING + 1), x.holds) if is_small else x.holds


def _spread(random: Generator, x: Input, span: range) -> Array:
    wide = np.uint64 if span.stop > 2**63 else np.int64
    even = np.asarray(random.integers(span.start, span.stop - 1, x.shape, wide, endpoint=True))
    shifts = random.integers(0, max(abs(span.start), span.stop).bit_length(), x.shape, wide)
    ends = random.choice(np.array([span.start, span.stop - 1], wide), x.shape)
    kinds = random.random(x.shape)
    values = np.where(kinds < 0.1, ends, np.where(kinds < 0.4, np.maximum(even >> shifts, wide(span.start)), even))
    return values.astype(x.dtype)


def _whole_table(random: Generator, x: Input) -> Array:
    return _spread(random, x, _within(x.role.valid_indices(), x.holds))


def _from_the_end(random: Generator, x: Input) -> Array:
    valid = x.role.valid_indices()
    return _spread(random, x, _within(range(valid.start - len(valid), valid.stop), x.holds))


def _at_whole_thresholds(random: Generator, x: Input) -> Array:
    span = _within(x.role.valid_indices(), x.holds) if x.role.index_uses else _allowed(x)
    near = [int(at) + step for at in x.thresholds if np.isfinite(float(at)) for step in (-1, 0, 0, 1)]
    chosen = np.array([number for number in near if number in span] or [span.start]).astype(x.dtype)
    return np.where(random.random(x.shape) < 0.6, random.choice(chosen, x.shape), ordinary(random, x)).astype(x.dtype)


def _bits(share: float) -> Distribution:
    return lambda random, x: np.asarray(random.random(x.shape) < share).astype(x.dtype)


_AROUND_THRESHOLDS = {
    "floats at the models' constants": _near_thresholds(1, 1, 1, -1),
    "floats just beyond the models' constants": _near_thresholds(1.001, 1.01, 2, -1.01),
    "floats just short of the models' constants": _near_thresholds(0.999, 0.99, 0.5, -0.99),
}
_FLOATS: dict[str, Distribution] = {
    **{f"floats of about {size:g}": _normal(size) for size in (0.3, 10, 100, 1e4, 1e8, 3e-3, 1e-6, 1e-12)},
    "floats of all magnitudes": _floats(lambda r, shape: _signs(r, shape) * 10 ** r.uniform(-6, 4, shape)),
    "zeros, halves and equal values": _floats(lambda r, shape: np.round(r.normal(0, 4, shape)) / 2 + 0.0),
    "floats from 0 to 1": _floats(lambda r, shape: r.random(shape)),
    "positive floats": _floats(lambda r, shape: 10 ** r.uniform(0, 2.5, shape)),
    "negative floats": _floats(lambda r, shape: -(10 ** r.uniform(-1, 1.5, shape))),
}
_INTEGER_BITS = (2, 4, 9, 17, 26, 40, 64)


def probes(x: Input) -> dict[str, Sequence[Distribution]]:
    """By description. Each has milder versions, for an original that rejects it."""
    role = x.role
    if x.dtype == types.BOOL:
        return {f"booleans of which {share:.0%} are true": [_bits(share)] for share in (0.5, 0.9, 0.1)}
    if not x.is_whole:
        found: dict[str, Sequence[Distribution]] = {"values near the defaults": [_near_default]} if x.default else {}
        if role.decides_sizes or role.is_class_weight or x.dtype.kind == "c":
            return found | {"other ordinary floats": [ordinary, _floats(lambda r, shape: r.uniform(0.25, 4, shape))]}
        offered = _AROUND_THRESHOLDS | _FLOATS if x.thresholds else _FLOATS
        return found | {description: [each] for description, each in offered.items()}
    found = {"integers at the models' constants": [_at_whole_thresholds]} if x.thresholds else {}
    if role.index_uses:
        found["indices from all over the table"] = [_whole_table]
    if role.is_label or role.is_unchecked:
        return found if role.index_uses else {"zeros and ones": [_bits(0.5)]}
    if role.index_uses:
        return found | {"negative indices": [_from_the_end], "indices beyond the table": [_integers(64), _integers(17)]}
    span = _allowed(x)
    for bits in _INTEGER_BITS:
        versions = [_integers(bits), _integers(bits, signed=False), _integers(bits, signed=False, least=1)]
        found[f"integers of up to {min(bits, (span.stop - 1).bit_length())} bits"] = versions
        if 2**bits >= span.stop - 1:
            break
    return found
