"""Sizes as polynomials in the dynamic dimensions.

SymPy is a hundred times too slow for index arithmetic.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

Monomial = tuple[int, ...]  # The numbers of its variables, sorted.
_TYPICAL = 64


class Polynomial:
    """A polynomial with at least one variable. A constant size is a plain int."""

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _collect(
            (tuple(sorted(m + n)), a * b) for m, a in self.terms for n, b in terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other


Size = int | Polynomial


def variable(number: int) -> Polynomial:
    return Polynomial((((number,), 1),))


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    """Return the pairs of monomial and coefficient, with the leading term first."""
    return size.terms if isinstance(size, Polynomial) else (((), size),) * bool(size)


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    nonzero = sorted((pair for pair in totals.items() if pair[1]), key=lambda p: (-len(p[0]), p[0]))
    return Polynomial(tuple(nonzero)) if nonzero and nonzero[0][0] else totals.get((), 0)


def product(sizes: Iterable[Size]) -> Size:
    factors: Any = sizes
    return math.prod(factors)


@functools.lru_cache(2**14)  # Equal layers ask the same questions.
def quotient(a: Size, b: Size) -> Size | None:
    """Return `a / b` if the division is exact for all values of the variables, or else None."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    result: Size = 0
    divisor, scale = terms(b)[0]
    while a != 0:
        leading, coefficient = terms(a)[0]
        rest = Counter(leading) - Counter(divisor)
        if coefficient % scale or rest.total() != len(leading) - len(divisor):
            return None
        step = _collect([(tuple(sorted(rest.elements())), coefficient // scale)])
        result, a = result + step, a - step * b
    return result


def divides(b: Size, a: Size) -> bool:
    return quotient(a, b) is not None


def never_negative(size: Size) -> bool:
    return all(coefficient > 0 for _, coefficient in terms(size))


def estimate(size: Size, typical: int = _TYPICAL) -> int:
    """Guess a size by giving every variable a typical value. Use it only for tuning choices."""
    guess = sum(coefficient * typical ** len(monomial) for monomial, coefficient in terms(size))
    # In a difference such as `m - n` the guesses cancel, although the size is seldom 0.
    return typical if guess <= 0 and isinstance(size, Polynomial) else guess


def magnitude(size: Size) -> tuple[int, int]:
    """Return the leading term's degree and coefficient, which sort a size before its multiples."""
    monomial, coefficient = terms(size)[0] if size != 0 else ((), 0)
    return len(monomial), abs(coefficient)
