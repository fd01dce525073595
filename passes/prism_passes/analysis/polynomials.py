"""Polynomials with integer coefficients, in a normal form, so that comparing two decides whether they are equal.

sympy takes longer to import than most models take to analyse.
"""

from __future__ import annotations

import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias

Dim: TypeAlias = Any
"""An int, or a `Polynomial`."""
_Terms: TypeAlias = Iterable[tuple[tuple["Atom", ...], int]]

_LARGEST_PLAIN_FACTOR, _HIGHEST_PLAIN_POWER, _MOST_PLAIN_TERMS = 2**20, 2, 32


class Atom:
    """A symbol, or a function that is not a polynomial. Equal atoms are one object."""

    def __init__(self, name: str, arguments: tuple[Dim, ...], is_nonnegative: bool) -> None:
        self.name, self.arguments, self.is_nonnegative = name, arguments, is_nonnegative
        self.digest = hash((zlib.crc32(name.encode()), *arguments))
        """The same in every process, so that the order of terms is too."""
        inner = [x for x in arguments if isinstance(x, Polynomial)]
        self.symbols: frozenset[str] = (
            frozenset().union(*(x.symbols for x in inner)) if arguments else frozenset([name])
        )
        self.is_of_sizes: bool = all(x.is_of_sizes for x in inner) if arguments else is_nonnegative
        self.may_overflow = any(map(may_overflow, arguments))

    def __hash__(self) -> int:
        return self.digest

    def __repr__(self) -> str:
        return f"{self.name}(...)" if self.arguments else self.name


_ATOMS: weakref.WeakValueDictionary[object, Atom] = weakref.WeakValueDictionary()


def atom(name: str, *arguments: Dim, is_nonnegative: bool = True) -> Polynomial:
    key = name, tuple(map(plain, arguments)), is_nonnegative
    return Polynomial((((_ATOMS.get(key) or _ATOMS.setdefault(key, Atom(*key)),), 1),))


class Polynomial:
    def __init__(self, terms: _Terms) -> None:
        self.terms = tuple(terms)
        """Each product of atoms with its coefficient, from the highest degree down."""
        self._hash = hash(self.terms)

    @property
    def atoms(self) -> list[Atom]:
        return [factor for factors, _ in self.terms for factor in factors]

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(each.symbols for each in self.atoms))

    @property
    def is_of_sizes(self) -> bool:
        """Whether no symbol in it may be negative."""
        return all(each.is_of_sizes for each in self.atoms)

    def __add__(self, other: Dim) -> Dim:
        return _sum((*self.terms, *_terms(other)))

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Polynomial):  # the terms keep their order
            return Polynomial((factors, a * int(other)) for factors, a in self.terms) if other else 0
        return _sum(
            (tuple(sorted(first + second, key=hash, reverse=True)), a * b)
            for first, a in self.terms
            for second, b in _terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -plain(other)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return " + ".join("*".join(map(str, (coefficient, *factors))) for factors, coefficient in self.terms)


def plain(dim: Dim) -> Dim:
    """NumPy's integers become Python's, which do not wrap around."""
    return dim if isinstance(dim, Polynomial) else int(dim)


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Polynomial) else [((), int(dim))]


def _sum(terms: _Terms) -> Dim:
    collected: dict[tuple[Atom, ...], int] = defaultdict(int)
    for factors, coefficient in terms:
        collected[factors] += coefficient
    kept = [term for term in collected.items() if term[1]]
    if not any(factors for factors, _ in kept):
        return collected[()]
    return Polynomial(sorted(kept, key=lambda term: (len(term[0]), *map(hash, term[0])), reverse=True))


def is_nonnegative(dim: Dim) -> bool:
    return all(number >= 0 and all(x.is_nonnegative for x in factors) for factors, number in _terms(dim))


def may_overflow(dim: Dim) -> bool:
    """Whether int64 may be too small for it, when its symbols are the sizes of real tensors."""
    terms = list(_terms(dim))
    return len(terms) > _MOST_PLAIN_TERMS or any(
        abs(number) > _LARGEST_PLAIN_FACTOR
        or any(x.may_overflow or factors.count(x) > _HIGHEST_PLAIN_POWER for x in factors)
        for factors, number in terms
    )


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """By long division. None if that leaves a remainder."""
    (leading, scale), *_ = _terms(divisor)
    result = 0
    while dividend != 0:
        (factors, number), *_ = _terms(dividend)
        if number % scale or any(factors.count(x) < leading.count(x) for x in leading):
            return None
        rest = list(factors)
        for factor in leading:
            rest.remove(factor)
        term = _sum([(tuple(rest), number // scale)])
        result, dividend = result + term, dividend - term * divisor
    return result
