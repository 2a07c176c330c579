"""Convolutions with one channel in each group. The lanes run along the channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ortgrad.kernels.conv.panels import allocate, even_blocks, fill
from ortgrad.kernels.conv.stencils import Geometry, Phase, Stencil, unravel, within
from ortgrad.kernels.conv.weights import PartialSums, read_taps
from ortgrad.kernels.endings import Ending
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import (
    BITS,
    PTR,
    Cell,
    Int,
    Lanes,
    Var,
    ceil_div,
    fma,
    least,
    round_up,
    where,
)
from ortgrad.kernels.memory import Pointer

_LONGEST_LINE = 15  # A line is unrolled.


class _Strips:
    """A strip is a few adjacent results. They stay in registers, and share the pixels they read."""

    def __init__(self, k: Kernel, g: Geometry, x: Pointer) -> None:
        self.k, self.x, self.channels, self.lanes = k, x, g.groups, k.processor.lanes(x.kind)
        self.stencil = stencil = Stencil(k, g, _LONGEST_LINE)
        self.room, width = round_up(g.groups, self.lanes), stencil.grid[-1]
        longest = 8 if k.processor.registers > 16 else 6
        self.length = even_blocks(width, longest, 1) if isinstance(width, int) else longest
        self.grid = [*stencil.grid[:-1], ceil_div(width, self.length)]
        self.count = math.prod(self.grid)
        self.work = k.size(g.pixels) * self.room * (1 + stencil.lines * stencil.span // 8)
        # For each pixel that a line of the strip reads, the results and the taps that read it.
        self.readers: dict[int, list[tuple[int, int]]] = {}
        for i in range(self.length):
            for tap in range(stencil.span):
                self.readers.setdefault(i * stencil.steps[-1] + tap, []).append((i, tap))
        self.table_room = stencil.lines * len(self.readers) * 64 // BITS[x.kind]

    def point(self, strip: Int) -> list[Any]:
        *outer, last = unravel(strip, self.grid)
        return [*outer, last * self.length]

    def locate(self, point: list[Any], phase: Phase, table: Pointer, zeros: Pointer) -> None:
        """List the address of each pixel, once for all channels. Padding reads the zeros."""
        k, self._table = self.k, table.of(PTR)
        for line in k.loop(phase.last - phase.first):
            row, exists, place = self.stencil.read(point, phase.first + line)
            first = self.x + (row + place) * self.channels
            for n, offset in enumerate(self.readers):
                inside = exists & within(k, place + offset, self.stencil.width)
                address = where(inside, (first + offset * self.channels).address, zeros.address)
                self._table[line * len(self.readers) + n] = address

    def terms(self, line: Int, channel: Int, lanes: Lanes) -> Iterator[tuple[Var, int, int]]:
        """Each pixel of a line, with a result and a tap that it belongs to."""
        for n, readers in enumerate(self.readers.values()):
            start = Pointer(self._table[line * len(self.readers) + n], self.x.kind)
            pixel = (start + channel).load(lanes)
            yield from ((pixel, i, tap) for i, tap in readers)


def _as_one_group(g: Geometry) -> Geometry:
    """The same weight, seen as filters of one channel."""
    return g._replace(source=[*g.source[:-1], 1], groups=1, transposed=False)


def convolve(k: Kernel, g: Geometry, x: Pointer, w: Pointer, ending: Ending) -> None:
    strips = _Strips(k, g, x)
    stencil, room, whole = strips.stencil, strips.room, Lanes(strips.lanes)
    workers, zero = k.workers(strips.count, strips.work), k.constant(0, x.kind, strips.lanes)
    lengths = strips.table_room, room, strips.length * room
    packed, arrays = allocate(k, x.kind, g.taps * room, workers, *lengths)
    for j in k.loop(g.groups, step=strips.lanes):
        top = packed + j * g.taps
        read_taps(
            w, _as_one_group(g), (0, 0, j), lambda tap: top + stencil.slots[tap] * whole.width
        )  # noqa: B023
    for worker in k.parallel(workers):
        table, zeros, results = arrays(worker)
        fill(k, zeros, room, strips.lanes)
        first, last = portion(strips.count, worker, workers)
        for strip in k.loop(last, start=first):
            point = strips.point(strip)
            for phase in stencil.phases():
                strips.locate(point, phase, table, zeros)
                for j, active in k.vectors(g.groups, strips.lanes):
                    sums = [Cell(zero) for _ in range(strips.length)]
                    for line in k.loop(phase.last - phase.first):
                        own = packed + (
                            j * g.taps + (phase.first + line) * stencil.span * whole.width
                        )
                        taps = [(own + n * whole.width).load(whole) for n in range(stencil.span)]
                        for pixel, i, tap in strips.terms(line, j, active):
                            sums[i].value = fma(pixel, taps[tap], sums[i].value)
                    for i, cell in enumerate(sums):
                        (results + (i * room + j)).store(cell.value, whole)
                for i in k.loop(least(stencil.grid[-1] - point[-1], strips.length)):
                    pixel, exists = stencil.target([*point[:-1], point[-1] + i], phase)
                    with k.when(exists):
                        for j, active in k.vectors(g.groups, strips.lanes):
                            ending.finish(results + (i * room + j), pixel, j, active)


def weight_gradient(k: Kernel, g: Geometry, x: Pointer, dy: Pointer, dw: Pointer) -> None:
    strips = _Strips(k, g, x)
    stencil, room, whole = strips.stencil, strips.room, Lanes(strips.lanes)
    partial = PartialSums(k, _as_one_group(g), strips.lanes, 1, strips.count // 16)
    workers, zero = k.workers(partial.chunks, strips.work), k.constant(0, x.kind, strips.lanes)
    memory, arrays = allocate(k, x.kind, partial.size, workers, strips.table_room, room)
    (phase,) = stencil.phases()
    for worker in k.parallel(workers):
        table, zeros = arrays(worker)
        fill(k, zeros, room, strips.lanes)
        first, last = portion(partial.chunks, worker, workers)
        for chunk in k.loop(last, start=first):
            totals = partial.row(memory, chunk, 0, 0)
            fill(k, totals, g.taps * room, strips.lanes)
            start, stop = portion(strips.count, chunk, partial.chunks)
            for strip in k.loop(stop, start=start):
                point = strips.point(strip)
                strips.locate(point, phase, table, zeros)
                own = dy + stencil.target(point, phase)[0] * g.groups
                real = [k.index(point[-1] + i) < stencil.grid[-1] for i in range(strips.length)]
                rows = [
                    Pointer(where(exists, (own + i * g.groups).address, zeros.address), x.kind)
                    for i, exists in enumerate(real)
                ]
                for j, active in k.vectors(g.groups, strips.lanes):
                    slopes = [(row + j).load(active) for row in rows]
                    for line in k.loop(stencil.lines):
                        sums = [zero] * stencil.span
                        for pixel, i, tap in strips.terms(line, j, active):
                            sums[tap] = fma(pixel, slopes[i], sums[tap])
                        for tap, part in enumerate(sums):
                            total = totals + ((line * stencil.span + tap) * room + j)
                            total.store(total.load(whole) + part, whole)
    partial.finish(memory, dw)
