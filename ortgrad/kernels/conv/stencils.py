"""Which pixels of its source each pixel of a result reads.

A transposed convolution with strides is an ordinary one for each *phase*: each of the results that
lie a stride apart. So every kernel here gathers, and none scatters.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import Int, Var, ceil_div
from ortgrad.kernels.polynomial import Size, product


class Geometry(NamedTuple):
    """Shapes are [batch, *image, channels]. If `transposed`, the window slides over the result."""

    source: list[Size]
    result: list[Size]
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]  # At the start of each axis.
    groups: int
    transposed: bool

    @property
    def depth(self) -> Any:
        """The source's channels in one group."""
        channels: Any = self.source[-1]
        return channels // self.groups

    @property
    def filters(self) -> Any:
        """The result's channels in one group."""
        channels: Any = self.result[-1]
        return channels // self.groups

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def is_pointwise(self) -> bool:
        same = self.source[:-1] == self.result[:-1]
        return same and {*self.kernel, *self.strides} == {1} and not any(self.pads)

    @property
    def pixels(self) -> Size:
        return product(self.result[:-1])

    def reads(self, axis: int, phase: int) -> list[tuple[int, int]]:
        """Along one axis, each tap that a phase has: its offset in the source, and its number."""
        step, gap, pad = self.strides[axis], self.dilations[axis], self.pads[axis]
        if not self.transposed:
            return [(tap * gap - pad, tap) for tap in range(self.kernel[axis])]
        shifts = ((phase + pad - tap * gap, tap) for tap in range(self.kernel[axis]))
        return sorted((shift // step, tap) for shift, tap in shifts if shift % step == 0)


class Phase(NamedTuple):
    origin: list[Int]  # Its first pixel in the result.
    first: Any  # Its lines go from this one to just before `last`.
    last: Any


class Stencil:
    """A *line* is `span` taps that read adjacent pixels. Taps are in *slots*, line after line.

    A *point* is an image's number, then a place on the grid that all phases share.
    """

    def __init__(self, k: Kernel, g: Geometry, longest: int = 1) -> None:
        """A line has all the taps of the last axis, if they are at most `longest`, or else one."""
        self.k, axes, ones = k, range(len(g.kernel)), [1] * len(g.kernel)
        self.steps, self._scales = (ones, g.strides) if g.transposed else (g.strides, ones)
        self._source, self._result = ([k.size(n) for n in x[:-1]] for x in (g.source, g.result))
        self.grid = [self._result[0], *map(ceil_div, self._result[1:], self._scales)]
        self.width = self._source[-1]
        adjacent = g.dilations[-1] == self._scales[-1] == 1
        self.span = g.kernel[-1] if adjacent and g.kernel[-1] <= longest else 1
        self._origins = list(itertools.product(*map(range, self._scales)))
        self._starts, offsets, taps = [0], list[int](), list[int]()
        for origin in self._origins:
            for reads in itertools.product(*(g.reads(axis, origin[axis]) for axis in axes)):
                if len(taps) % self.span == 0:
                    offsets += [offset for offset, _ in reads]
                taps.append(sum(reads[i][1] * math.prod(g.kernel[i + 1 :]) for i in axes))
            self._starts.append(len(taps) // self.span)
        self.lines = max(b - a for a, b in itertools.pairwise(self._starts))  # In one phase.
        self._offsets = k.table(offsets)
        self.slots = k.table(sorted(range(len(taps)), key=taps.__getitem__))  # For each tap.

    def phases(self) -> Iterator[Phase]:
        if len(self._origins) == 1:
            yield Phase(list(self._origins[0]), *self._starts)
            return
        starts, count = self.k.table(self._starts), len(self._scales)
        origins = self.k.table([n for origin in self._origins for n in origin])
        for i in self.k.loop(len(self._origins)):
            origin: list[Int] = [origins[i * count + axis] for axis in range(count)]
            yield Phase(origin, starts[i], starts[i + 1])

    def read(self, point: Sequence[Any], line: Int) -> tuple[Any, Var, Any]:
        """The source's row that a line reads: its first pixel, if it exists, the place in it."""
        count = len(self.steps)
        places = [
            point[axis + 1] * step + self._offsets[line * count + axis]
            for axis, step in enumerate(self.steps)
        ]
        row, exists = _pixel(self.k, [point[0], *places[:-1]], self._source[:-1])
        return row * self.width, exists, places[-1]

    def source(self, point: Sequence[Any], line: Int) -> tuple[Any, Var]:
        """The pixel that a line of one tap reads, and whether it exists."""
        row, exists, place = self.read(point, line)
        return row + place, exists & within(self.k, place, self.width)

    def target(self, point: Sequence[Any], phase: Phase) -> tuple[Any, Var]:
        """The result's pixel, and whether it exists."""
        axes = zip(point[1:], self._scales, phase.origin, strict=True)
        places = [place * scale + origin for place, scale, origin in axes]
        return _pixel(self.k, [point[0], *places], self._result)


def within(k: Kernel, place: Int, size: Int) -> Var:
    return (k.index(place) >= 0) & (k.index(place) < size)


def _pixel(k: Kernel, places: Sequence[Any], sizes: Sequence[Any]) -> tuple[Any, Var]:
    pixel, exists = places[0], k.index(0).equals(0)
    for place, size in zip(places[1:], sizes[1:], strict=True):
        pixel, exists = pixel * size + place, exists & within(k, place, size)
    return pixel, exists


def unravel(number: Any, sizes: Sequence[Any]) -> list[Any]:
    """A count through several axes, as a place on each."""
    places = []
    for size in sizes[:0:-1]:
        places.append(number % size)
        number //= size
    return [number, *places[::-1]]
