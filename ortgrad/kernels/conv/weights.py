"""Between a weight's own layout, with taps innermost, and vectors that run along its filters."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ortgrad.kernels.conv.stencils import Geometry
from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import Cell, Int, Lanes, Var, ceil_div, least, most, round_up
from ortgrad.kernels.matrices import transposed
from ortgrad.kernels.memory import Pointer

_MOST_CHUNKS, _MOST_PARTIAL_SUMS = 64, 2**20


def filter_taps(w: Pointer, g: Geometry, group: Any, channel: Any, number: Any) -> Pointer:
    """Where a filter's taps for one channel are."""
    if g.transposed:
        return w + ((group * g.depth + channel) * g.filters + number) * g.taps
    return w + ((group * g.filters + number) * g.depth + channel) * g.taps


def lane_numbers(first: Any, lanes: int, count: int) -> list[Any]:
    """A vector's filters, out of `count`. The last one stands for any that are missing."""
    return [first + n if count % lanes == 0 else least(first + n, count - 1) for n in range(lanes)]


def read_taps(filters: Sequence[Pointer], taps: int) -> Iterator[tuple[Any, Var]]:
    """Each tap's number, and a vector that has a lane for each of the filters."""
    lanes = len(filters)
    for tap, active in filters[0].k.vectors(taps, lanes):
        square = transposed([(first + tap).load(active) for first in filters])
        for n, vector in enumerate(square[: lanes if active.mask is None else taps % lanes]):
            yield tap + n, vector


class PartialSums:
    """A weight's gradient from each chunk of the pixels: [chunk, group, tap, channel, filter].

    Only sizes decide the chunks, so the sum is the same on any number of threads.
    """

    def __init__(self, k: Kernel, g: Geometry, lanes: int, units: int, parts: Int) -> None:
        """The work is in so many `units` anyway. The pixels may be cut in at most `parts`."""
        self.k, self.g, self.lanes, self.step = k, g, lanes, round_up(g.filters, lanes)
        self._each = g.groups * g.taps * g.depth * self.step
        allowed = min(_MOST_CHUNKS // units, _MOST_PARTIAL_SUMS // self._each)
        allowed = max(allowed, 2 if units % 2 and units < 8 else 1)
        # A power of two is shared evenly by the usual numbers of cores.
        powers = (2**n for n in range(1, allowed.bit_length()))
        self.chunks: Any = functools.reduce(
            lambda chunks, n: most(chunks, least(parts // n, 1) * n), powers, 1
        )
        self.size = self.chunks * self._each

    def row(self, memory: Pointer, chunk: Any, group: Any, row: Any) -> Pointer:
        """Rows count through the taps, and through the channels within each."""
        return memory + (
            chunk * self._each + (group * self.g.taps * self.g.depth + row) * self.step
        )

    def finish(self, memory: Pointer, dw: Pointer) -> None:
        k, g, lanes = self.k, self.g, Lanes(self.lanes)
        length, across = g.depth * g.taps, ceil_div(g.filters, self.lanes)
        down = ceil_div(length, self.lanes)
        for unit in k.share(g.groups * down * across, self.size):
            group, start = unit // (down * across), unit // across % down * self.lanes
            first = unit % across * self.lanes
            places = (least(start + n, length - 1) for n in range(self.lanes))
            rows = [self.row(memory, 0, group, i % g.taps * g.depth + i // g.taps) for i in places]
            sums = [Cell((row + first).load(lanes)) for row in rows]
            for chunk in k.loop(self.chunks, start=1):
                for cell, row in zip(sums, rows, strict=True):
                    cell.value += (row + (chunk * self._each + first)).load(lanes)
            active = lanes if length % self.lanes == 0 else k.first(length - start, self.lanes)
            for n, vector in enumerate(transposed([cell.value for cell in sums])):
                with k.when(g.filters % self.lanes == 0 or first + n < g.filters):
                    (dw + ((group * g.filters + first + n) * length + start)).store(vector, active)
