"""Index arithmetic, which maps each point of a kernel's domain to an element of a tensor.

A domain is a flat range of points in row-major order. Views and broadcasts only change an `Index`,
so they cost nothing, and computations whose domains have equally many points can share a loop nest.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ortgrad.kernels.symbolic.polynomial import (
    Size,
    divides,
    magnitude,
    never_negative,
    product,
    quotient,
)


class Unaligned(Exception):
    """A reshape mixes axes in a way that strides cannot express."""


class Axis(NamedTuple):
    """An axis of a domain, on which a point has the coordinate `point // stride % extent`."""

    stride: Size
    extent: Size

    @property
    def span(self) -> Size:
        return self.stride * self.extent

    def holds(self, other: Axis) -> bool:
        """Return whether `other` is this axis or a part of it."""
        return divides(self.stride, other.stride) and divides(other.span, self.span)


class Index(NamedTuple):
    """An affine index: `offset`, plus a multiple of each axis's coordinate and of each pick."""

    axes: tuple[tuple[Axis, Size], ...] = ()
    offset: Size = 0
    # A pick is an indirect index, which is read from data as in Gather. Each entry has the pick's
    # expression, the length of the axis that it indexes, and its multiple.
    picks: tuple[tuple[Any, Size, Size], ...] = ()

    def cuts(self) -> set[Size]:
        """Return the strides at which the domain must be split into loops for this index."""
        return {cut for axis, _ in self.axes for cut in (axis.stride, axis.span)}

    def step(self, axis: Axis) -> Size:
        """Return the index's stride along an axis. No cut of the index may fall inside the axis."""
        for enclosing, multiple in self.axes:
            if enclosing.holds(axis):
                return multiple * (quotient(axis.stride, enclosing.stride) or 0)
        return 0

    def shifted(self, amount: Size) -> Index:
        return self._replace(offset=self.offset + amount)


def identity(count: Size) -> Index:
    return Index(((Axis(1, count), 1),) * (count != 1))


def combine(parts: Iterable[tuple[Index, Size]]) -> Index:
    """Return the sum of the indices times their factors, in a canonical form."""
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


def flatten(coordinates: Sequence[Index], shape: Sequence[Size]) -> Index:
    """Return the row-major index of the element with these coordinates."""
    return combine((at, product(shape[i + 1 :])) for i, at in enumerate(coordinates))


def unflatten(index: Index, shape: Sequence[Size]) -> list[Index]:
    """Return the coordinates in `shape` of the element at a row-major `index`."""
    coordinates = []
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            coordinates.append(Index())
        elif product(shape[:axis]) == 1:
            coordinates.append(index)
        else:
            index, at = _divide(index, shape[axis])
            coordinates.append(at)
    return coordinates[::-1]


def _divide(index: Index, length: Size) -> tuple[Index, Index]:
    """Return the quotient and remainder of an index. Raise `Unaligned` unless both are affine."""
    high: list[tuple[Axis, Size]] = []
    low: list[tuple[Axis, Size]] = []
    for axis, multiple in index.axes:
        sign = 1 if never_negative(multiple) else -1
        fits = quotient(length, multiple * sign)
        if (exact := quotient(multiple, length)) is not None:
            high.append((axis, exact))
        elif fits is not None and (rest := quotient(axis.extent, fits)) is not None:
            low.append((Axis(axis.stride, fits), multiple))
            high.append((Axis(axis.stride * fits, rest), sign))
        else:
            low.append((axis, multiple))
    low_picks = tuple(pick for pick in index.picks if not divides(length, pick[2]))
    high_picks = tuple(
        (x, n, q) for x, n, m in index.picks if (q := quotient(m, length)) is not None
    )
    reaches = [(m, (axis.extent - 1) * m) for axis, m in low] + [
        (m, (n - 1) * m) for _, n, m in low_picks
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
    parts = Index(tuple(high), carried, high_picks), Index(tuple(low), offset, low_picks)
    return combine([(parts[0], 1)]), combine([(parts[1], 1)])


def broadcast(index: Index, shape: Sequence[Size], source: Sequence[Size]) -> Index:
    """Map an index into `shape` to an index into the shape `source`, which is broadcast to it."""
    aligned = [1] * (len(shape) - len(source)) + list(source)
    nontrivial = [
        (size, source_size != 1)
        for size, source_size in zip(shape, aligned, strict=True)
        if size != 1
    ]
    runs = [
        (product(n for n, _ in run), kept)
        for kept, run in itertools.groupby(nontrivial, lambda p: p[1])
    ]
    coordinates = unflatten(index, [size for size, _ in runs])
    kept = [(at, size) for at, (size, kept) in zip(coordinates, runs, strict=True) if kept]
    return flatten([at for at, _ in kept], [size for _, size in kept])


def loops(cuts: Iterable[Size], count: Size) -> list[Axis] | None:
    """Return the axes between the cuts, innermost first, or None unless each divides the next."""
    axes = []
    for low, high in itertools.pairwise(sorted({1, count, *cuts}, key=magnitude)):
        if (extent := quotient(high, low)) is None:
            return None
        axes.append(Axis(low, extent))
    return axes or [Axis(1, 1)]
