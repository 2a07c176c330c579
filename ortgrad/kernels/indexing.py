"""Which element of a tensor belongs to each point of a kernel's domain.

A domain is a count of points in row-major order. Views and broadcasts only change an `Index`, so
they cost nothing, and kernels whose domains have equally many points can share their loops.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ortgrad.kernels.polynomial import Size, divides, magnitude, never_negative, product, quotient


class Unaligned(Exception):
    """A reshape mixes axes in a way that no strides can follow."""


class Axis(NamedTuple):
    """The digit `point // stride % extent` of a point."""

    stride: Size
    extent: Size

    @property
    def span(self) -> Size:
        return self.stride * self.extent

    def holds(self, other: Axis) -> bool:
        return divides(self.stride, other.stride) and divides(other.span, self.span)


class Index(NamedTuple):
    """`offset`, plus a multiple of each axis, plus a multiple of each position that data gives."""

    axes: tuple[tuple[Axis, Size], ...] = ()
    offset: Size = 0
    # Expressions, each with the length of the axis that it picks from, and its multiple.
    picks: tuple[tuple[Any, Size, Size], ...] = ()

    def cuts(self) -> set[Size]:
        """The strides at which the loops must be divided."""
        return {cut for axis, _ in self.axes for cut in (axis.stride, axis.span)}

    def step(self, axis: Axis) -> Size:
        """How far it moves for each step along an axis that none of its cuts divides."""
        for own, multiple in self.axes:
            if own.holds(axis):
                return multiple * (quotient(axis.stride, own.stride) or 0)
        return 0

    def shifted(self, amount: Size) -> Index:
        return self._replace(offset=self.offset + amount)


def identity(count: Size) -> Index:
    return Index(((Axis(1, count), 1),) * (count != 1))


def combine(parts: Iterable[tuple[Index, Size]]) -> Index:
    """A sum of multiples, in the one form that equal sums share."""
    axes: dict[Axis, Size] = {}
    offset: Size = 0
    picks = []
    for index, factor in parts:
        for axis, multiple in index.axes:
            axes[axis] = axes.get(axis, 0) + multiple * factor
        offset += index.offset * factor
        picks += [(pick, length, multiple * factor) for pick, length, multiple in index.picks]
    merged: list[tuple[Axis, Size]] = []
    for axis in sorted(axes, key=lambda axis: magnitude(axis.stride)):
        if axes[axis] == 0 or axis.extent == 1:
            continue
        inner, multiple = merged[-1] if merged else (Axis(0, 0), 0)
        if inner.span == axis.stride and multiple * inner.extent == axes[axis]:
            merged[-1] = Axis(inner.stride, inner.extent * axis.extent), multiple
        else:
            merged.append((axis, axes[axis]))
    return Index(tuple(merged), offset, tuple(picks))


def flatten(digits: Sequence[Index], shape: Sequence[Size]) -> Index:
    return combine((digit, product(shape[i + 1 :])) for i, digit in enumerate(digits))


def unflatten(index: Index, shape: Sequence[Size]) -> list[Index]:
    """The position along each axis of the element at `index`."""
    digits = []
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            digits.append(Index())
        elif product(shape[:axis]) == 1:
            digits.append(index)
        else:
            index, digit = _divide(index, shape[axis])
            digits.append(digit)
    return digits[::-1]


def _divide(index: Index, length: Size) -> tuple[Index, Index]:
    high: list[tuple[Axis, Size]] = []
    low: list[tuple[Axis, Size]] = []
    for axis, multiple in index.axes:
        sign = 1 if never_negative(multiple) else -1
        fits = quotient(length, multiple * sign)
        if (whole := quotient(multiple, length)) is not None:
            high.append((axis, whole))
        elif fits is not None and (rest := quotient(axis.extent, fits)) is not None:
            low.append((Axis(axis.stride, fits), multiple))
            high.append((Axis(axis.stride * fits, rest), sign))
        else:
            low.append((axis, multiple))
    near = tuple(pick for pick in index.picks if not divides(length, pick[2]))
    far = tuple((x, n, q) for x, n, m in index.picks if (q := quotient(m, length)) is not None)
    reaches = [(m, (axis.extent - 1) * m) for axis, m in low] + [
        (m, (n - 1) * m) for _, n, m in near
    ]
    if not all(never_negative(m) or never_negative(-m) for m, _ in reaches):
        raise Unaligned  # The bounds below need the sign of each step.
    up = sum(reach for multiple, reach in reaches if never_negative(multiple))
    down = sum(reach for multiple, reach in reaches if not never_negative(multiple))
    lowest = index.offset + down
    if isinstance(lowest, int) and isinstance(length, int):
        carried: Size = lowest // length
    else:
        carried = quotient(lowest, length) or 0
    offset = index.offset - carried * length
    if not (never_negative(offset + down) and never_negative(length - 1 - offset - up)):
        raise Unaligned
    parts = Index(tuple(high), carried, far), Index(tuple(low), offset, near)
    return combine([(parts[0], 1)]), combine([(parts[1], 1)])


def broadcast(index: Index, shape: Sequence[Size], source: Sequence[Size]) -> Index:
    """The element of a tensor of the shape `source` that is repeated at `index` of `shape`."""
    aligned = [1] * (len(shape) - len(source)) + list(source)
    real = [(size, own != 1) for size, own in zip(shape, aligned, strict=True) if size != 1]
    runs = [
        (product(n for n, _ in run), kept) for kept, run in itertools.groupby(real, lambda p: p[1])
    ]
    digits = unflatten(index, [size for size, _ in runs])
    kept = [(digit, size) for digit, (size, kept) in zip(digits, runs, strict=True) if kept]
    return flatten([digit for digit, _ in kept], [size for _, size in kept])


def loops(cuts: Iterable[Size], count: Size) -> list[Axis] | None:
    """The axes between the cuts, innermost first. None unless each cut divides the next."""
    axes = []
    for low, high in itertools.pairwise(sorted({1, count, *cuts}, key=magnitude)):
        if (extent := quotient(high, low)) is None:
            return None
        axes.append(Axis(low, extent))
    return axes or [Axis(1, 1)]
