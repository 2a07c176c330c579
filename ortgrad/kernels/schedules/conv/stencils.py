"""The geometry of sliding windows: which source pixels each result pixel reads.

A *tap* is one position in the window. A strided transposed convolution splits into *phases*: the
sets of result pixels that lie one stride apart. Each phase is an ordinary convolution, so every
kernel here gathers, and none scatters.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import Int, Var, ceil_div
from ortgrad.kernels.symbolic.polynomial import Size, product


class Geometry(NamedTuple):
    """Shapes are [batch, *image, channels]. If `transposed`, the window slides over the result."""

    source: list[Size]
    result: list[Size]
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]  # The padding at the start of each axis.
    groups: int
    transposed: bool

    @property
    def depth(self) -> Any:
        """The number of source channels in one group."""
        channels: Any = self.source[-1]
        return channels // self.groups

    @property
    def filters(self) -> Any:
        """The number of result channels in one group."""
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
        """Return the source offset and the number of each of a phase's taps along one axis."""
        step, gap, pad = self.strides[axis], self.dilations[axis], self.pads[axis]
        if not self.transposed:
            return [(tap * gap - pad, tap) for tap in range(self.kernel[axis])]
        shifts = ((phase + pad - tap * gap, tap) for tap in range(self.kernel[axis]))
        return sorted((shift // step, tap) for shift, tap in shifts if shift % step == 0)


class Phase(NamedTuple):
    origin: list[Int]  # The phase's first pixel in the result.
    first: Any  # The phase has the lines from `first` up to, but excluding, `last`.
    last: Any


class Stencil:
    """Lookup tables for the taps of a window.

    A *line* is `span` taps that read adjacent pixels. A tap's *slot* is its position when the taps
    are listed line by line. A *point* is an image's number followed by coordinates on the grid that
    all phases share.
    """

    def __init__(self, k: Kernel, g: Geometry, longest: int = 1) -> None:
        """A line has all the last axis's taps if there are at most `longest`, or else one tap."""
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
        # The most lines in any phase.
        self.lines = max(b - a for a, b in itertools.pairwise(self._starts))
        self._offsets = k.table(offsets)
        # Maps a tap to its slot.
        self.slots = k.table(sorted(range(len(taps)), key=taps.__getitem__))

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
        """Return the first pixel of a line's source row, whether it exists, and the column."""
        count = len(self.steps)
        positions = [
            point[axis + 1] * step + self._offsets[line * count + axis]
            for axis, step in enumerate(self.steps)
        ]
        row, exists = _pixel(self.k, [point[0], *positions[:-1]], self._source[:-1])
        return row * self.width, exists, positions[-1]

    def source(self, point: Sequence[Any], line: Int) -> tuple[Any, Var]:
        """Return the pixel that a line of one tap reads, and whether it is inside the source."""
        row, exists, position = self.read(point, line)
        return row + position, exists & within(self.k, position, self.width)

    def target(self, point: Sequence[Any], phase: Phase) -> tuple[Any, Var]:
        """Return the result pixel for a point and phase, and whether it is inside the result."""
        axes = zip(point[1:], self._scales, phase.origin, strict=True)
        positions = [position * scale + origin for position, scale, origin in axes]
        return _pixel(self.k, [point[0], *positions], self._result)


def within(k: Kernel, position: Int, size: Int) -> Var:
    return (k.index(position) >= 0) & (k.index(position) < size)


def _pixel(k: Kernel, positions: Sequence[Any], sizes: Sequence[Any]) -> tuple[Any, Var]:
    pixel, exists = positions[0], k.index(0).equals(0)
    for position, size in zip(positions[1:], sizes[1:], strict=True):
        pixel, exists = pixel * size + position, exists & within(k, position, size)
    return pixel, exists


def unravel(number: Any, sizes: Sequence[Any]) -> list[Any]:
    """Split a flat row-major number into coordinates."""
    positions = []
    for size in sizes[:0:-1]:
        positions.append(number % size)
        number //= size
    return [number, *positions[::-1]]
