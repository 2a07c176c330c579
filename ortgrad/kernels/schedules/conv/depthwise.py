"""Convolutions whose groups are narrower than a vector, such as depthwise ones.

The lanes run along the result's channels, across several groups. Shuffles give each lane the source
channels of its own group, one after another.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    BITS,
    PTR,
    Int,
    Lanes,
    Mutable,
    Var,
    ceil_div,
    fma,
    round_up,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.conv.stencils import Geometry, Phase, Stencil, unravel, within
from ortgrad.kernels.schedules.conv.weight_layout import (
    PartialSums,
    filter_taps,
    lane_numbers,
    read_taps,
)
from ortgrad.kernels.schedules.matmul.epilogues import Epilogue
from ortgrad.kernels.schedules.scratch import even_block_length, fill

# These limits bound the code's size, since lines and a group's channels are unrolled.
_MAX_LINE = 15
_MAX_DEPTH, _MAX_TERMS = 8, 64


def applies(g: Geometry, lanes: int) -> bool:
    """Return whether a vector holds whole groups of the result that read at most two vectors."""
    narrow = g.groups > 1 and g.filters < lanes and lanes % g.filters == 0
    return narrow and g.depth <= min(2 * g.filters, _MAX_DEPTH)


class _Strips:
    """A strip is a few adjacent result pixels, which stay in registers and share their loads."""

    def __init__(self, k: Kernel, g: Geometry, x: Pointer) -> None:
        self.k, self.g, self.x, self.lanes = k, g, x, k.processor.lanes(x.kind)
        self.stencil = stencil = Stencil(k, g, min(_MAX_LINE, _MAX_TERMS // g.depth))
        self.channels, self.filters = g.groups * g.depth, g.groups * g.filters
        self.padded_filters, width = round_up(self.filters, self.lanes), stencil.grid[-1]
        self.zeros_size = max(self.padded_filters, self.channels)
        longest = 8 if k.processor.registers > 16 else 6
        self.length = even_block_length(width, longest, 1) if isinstance(width, int) else longest
        self.grid = [*stencil.grid[:-1], ceil_div(width, self.length)]
        self.count = math.prod(self.grid)
        self.work = (
            k.size(g.pixels)
            * self.padded_filters
            * (1 + g.depth * stencil.lines * stencil.span // 8)
        )
        # Maps each source pixel of a line to the pairs of result and tap that read it.
        self.readers: dict[int, list[tuple[int, int]]] = {}
        for i in range(self.length):
            for tap in range(stencil.span):
                self.readers.setdefault(i * stencil.steps[-1] + tap, []).append((i, tap))
        self.table_size = stencil.lines * len(self.readers) * 64 // BITS[x.kind]

    def point(self, strip: Int) -> list[Any]:
        *outer, last = unravel(strip, self.grid)
        return [*outer, last * self.length]

    def locate(self, point: list[Any], phase: Phase, table: Pointer, zeros: Pointer) -> None:
        """Tabulate each source pixel's address once for all channels. Padding points to `zeros`."""
        k, self._table = self.k, table.of(PTR)
        for line in k.loop(phase.last - phase.first):
            row, exists, column = self.stencil.read(point, phase.first + line)
            first = self.x + (row + column) * self.channels
            for n, offset in enumerate(self.readers):
                inside = exists & within(k, column + offset, self.stencil.width)
                address = where(inside, (first + offset * self.channels).address, zeros.address)
                self._table[line * len(self.readers) + n] = address

    def terms(
        self, line: Int, first: Any, lanes: Lanes, channel: int
    ) -> Iterator[tuple[Var, int, int]]:
        """Yield each source pixel of a line, once for each result and tap that read it.

        The lanes are the filters from `first` on. Each lane gets `channel` of its own group.
        """
        g, width = self.g, self.lanes // self.g.filters * self.g.depth
        count = width if lanes.mask is None else self.filters % self.lanes // g.filters * g.depth
        read = self.k.first_lanes(count, self.lanes if width <= self.lanes else 2 * self.lanes)
        positions = [lane // g.filters * g.depth + channel for lane in range(self.lanes)]
        for n, readers in enumerate(self.readers.values()):
            start = Pointer(self._table[line * len(self.readers) + n], self.x.kind)
            pixel = (start + first // g.filters * g.depth).load(read)
            pixel = pixel.shuffle(pixel, positions)
            yield from ((pixel, i, tap) for i, tap in readers)


def convolve(k: Kernel, g: Geometry, x: Pointer, w: Pointer, epilogue: Epilogue) -> None:
    strips = _Strips(k, g, x)
    stencil, padded_filters, unmasked = strips.stencil, strips.padded_filters, Lanes(strips.lanes)
    workers, zero = k.workers(strips.count, strips.work), k.constant(0, x.kind, strips.lanes)
    lengths = strips.table_size, strips.zeros_size, strips.length * padded_filters
    packed, arrays = k.shared_scratch(x.kind, g.taps * g.depth * padded_filters, workers, *lengths)

    def weights(first: Any, slot: Any, channel: Any) -> Pointer:
        return packed + (first * (g.taps * g.depth) + (slot * g.depth + channel) * unmasked.width)

    for j in k.loop(strips.filters, step=strips.lanes):
        numbers = lane_numbers(j, strips.lanes, strips.filters)
        for c in k.loop(g.depth):
            filters = [filter_taps(w, g, n // g.filters, c, n % g.filters) for n in numbers]
            for tap, vector in read_taps(filters, g.taps):
                weights(j, stencil.slots[tap], c).store(vector, unmasked)
    for worker in k.parallel(workers):
        table, zeros, results = arrays(worker)
        fill(k, zeros, strips.zeros_size, strips.lanes)
        first, last = portion(strips.count, worker, workers)
        for strip in k.loop(last, start=first):
            point = strips.point(strip)
            for phase in stencil.phases():
                strips.locate(point, phase, table, zeros)
                for j, active in k.vector_loop(strips.filters, strips.lanes):
                    sums = [Mutable(zero) for _ in range(strips.length)]
                    for line in k.loop(phase.last - phase.first):
                        slots = [
                            (phase.first + line) * stencil.span + n for n in range(stencil.span)
                        ]
                        for c in range(g.depth):
                            taps = [weights(j, slot, c).load(unmasked) for slot in slots]
                            for pixel, i, tap in strips.terms(line, j, active, c):
                                sums[i].value = fma(pixel, taps[tap], sums[i].value)
                    for i, cell in enumerate(sums):
                        (results + (i * padded_filters + j)).store(cell.value, unmasked)
                for i in k.loop(smaller(stencil.grid[-1] - point[-1], strips.length)):
                    pixel, exists = stencil.target([*point[:-1], point[-1] + i], phase)
                    with k.when(exists):
                        epilogue.apply_to_row(
                            results + i * padded_filters, pixel, 0, *[strips.filters] * 2
                        )


def weight_gradient(k: Kernel, g: Geometry, x: Pointer, dy: Pointer, dw: Pointer) -> None:
    strips = _Strips(k, g, x)
    stencil, padded_filters, unmasked = strips.stencil, strips.padded_filters, Lanes(strips.lanes)
    # The weight has the same layout as with one group.
    one_group = g._replace(source=[*g.source[:-1], g.depth], groups=1)
    partial = PartialSums(k, one_group, strips.lanes, 1, strips.count // 16)
    workers, zero = k.workers(partial.chunks, strips.work), k.constant(0, x.kind, strips.lanes)
    memory, arrays = k.shared_scratch(
        x.kind, partial.size, workers, strips.table_size, strips.zeros_size
    )
    (phase,) = stencil.phases()
    for worker in k.parallel(workers):
        table, zeros = arrays(worker)
        fill(k, zeros, strips.zeros_size, strips.lanes)
        first, last = portion(partial.chunks, worker, workers)
        for chunk in k.loop(last, start=first):
            totals = partial.row(memory, chunk, 0, 0)
            fill(k, totals, g.taps * g.depth * padded_filters, strips.lanes)
            start, stop = portion(strips.count, chunk, partial.chunks)
            for strip in k.loop(stop, start=start):
                point = strips.point(strip)
                strips.locate(point, phase, table, zeros)
                first_dy = dy + stencil.target(point, phase)[0] * strips.filters
                in_bounds = [
                    k.index(point[-1] + i) < stencil.grid[-1] for i in range(strips.length)
                ]
                rows = [
                    Pointer(
                        where(exists, (first_dy + i * strips.filters).address, zeros.address),
                        x.kind,
                    )
                    for i, exists in enumerate(in_bounds)
                ]
                for j, active in k.vector_loop(strips.filters, strips.lanes):
                    grads = [(row + j).load(active) for row in rows]
                    for line in k.loop(stencil.lines):
                        for c in range(g.depth):
                            sums = [zero] * stencil.span
                            for pixel, i, tap in strips.terms(line, j, active, c):
                                sums[tap] = fma(pixel, grads[i], sums[tap])
                            for tap, part in enumerate(sums):
                                row = (line * stencil.span + tap) * g.depth + c
                                total = totals + (row * padded_filters + j)
                                total.store(total.load(unmasked) + part, unmasked)
    partial.finish(memory, dw)
