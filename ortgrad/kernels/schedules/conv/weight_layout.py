"""Converting between a weight's layout, with taps innermost, and vectors along its filters."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import (
    Int,
    Lanes,
    Mutable,
    Var,
    ceil_div,
    larger,
    round_up,
    smaller,
)
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.conv.stencils import Geometry
from ortgrad.kernels.schedules.matrix_views import transpose_square

_MAX_CHUNKS, _MAX_PARTIAL_SUMS = 64, 2**20


def filter_taps(w: Pointer, g: Geometry, group: Any, channel: Any, number: Any) -> Pointer:
    """Return the address of a filter's taps for one channel."""
    if g.transposed:
        return w + ((group * g.depth + channel) * g.filters + number) * g.taps
    return w + ((group * g.filters + number) * g.depth + channel) * g.taps


def lane_numbers(first: Any, lanes: int, count: int) -> list[Any]:
    """Return the filter for each lane. Lanes beyond the `count` filters repeat the last one."""
    return [
        first + n if count % lanes == 0 else smaller(first + n, count - 1) for n in range(lanes)
    ]


def read_taps(filters: Sequence[Pointer], taps: int) -> Iterator[tuple[Any, Var]]:
    """Yield each tap's number, with a vector that has the tap of one filter in each lane."""
    lanes = len(filters)
    for tap, active in filters[0].k.vector_loop(taps, lanes):
        square = transpose_square([(first + tap).load(active) for first in filters])
        for n, vector in enumerate(square[: lanes if active.mask is None else taps % lanes]):
            yield tap + n, vector


class PartialSums:
    """Partial sums of a weight's gradient, as [chunk of pixels, group, tap, channel, filter].

    The chunks depend only on sizes, so the sum is the same on any number of threads.
    """

    def __init__(self, k: Kernel, g: Geometry, lanes: int, units: int, parts: Int) -> None:
        """The work already has `units` parallel units. The pixels allow at most `parts` chunks."""
        self.k, self.g, self.lanes, self.step = k, g, lanes, round_up(g.filters, lanes)
        self._chunk_size = g.groups * g.taps * g.depth * self.step
        allowed = min(_MAX_CHUNKS // units, _MAX_PARTIAL_SUMS // self._chunk_size)
        allowed = max(allowed, 2 if units % 2 and units < 8 else 1)
        # A power of two divides evenly among the usual numbers of cores.
        powers = (2**n for n in range(1, allowed.bit_length()))
        self.chunks: Any = functools.reduce(
            lambda chunks, n: larger(chunks, smaller(parts // n, 1) * n), powers, 1
        )
        self.size = self.chunks * self._chunk_size

    def row(self, memory: Pointer, chunk: Any, group: Any, row: Any) -> Pointer:
        """Return the address of a row. Rows are numbered by tap, and by channel within a tap."""
        return memory + (
            chunk * self._chunk_size + (group * self.g.taps * self.g.depth + row) * self.step
        )

    def finish(self, memory: Pointer, dw: Pointer) -> None:
        """Add up the chunks, and store the total in the weight's layout."""
        k, g, lanes = self.k, self.g, Lanes(self.lanes)
        length, across = g.depth * g.taps, ceil_div(g.filters, self.lanes)
        down = ceil_div(length, self.lanes)
        for unit in k.parallel_loop(g.groups * down * across, self.size):
            group, start = unit // (down * across), unit // across % down * self.lanes
            first = unit % across * self.lanes
            positions = (smaller(start + n, length - 1) for n in range(self.lanes))
            rows = [
                self.row(memory, 0, group, i % g.taps * g.depth + i // g.taps) for i in positions
            ]
            sums = [Mutable((row + first).load(lanes)) for row in rows]
            for chunk in k.loop(self.chunks, start=1):
                for total, row in zip(sums, rows, strict=True):
                    total.value += (row + (chunk * self._chunk_size + first)).load(lanes)
            active = k.lanes_from(start, length, self.lanes)
            for n, vector in enumerate(transpose_square([total.value for total in sums])):
                with k.when(g.filters % self.lanes == 0 or first + n < g.filters):
                    (dw + ((group * g.filters + first + n) * length + start)).store(vector, active)
