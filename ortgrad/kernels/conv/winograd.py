"""3×3 convolutions by Winograd's F(4×4, 3×3): 36 multiplications for a tile, in place of 144.

With `d` a 6×6 tile of the source and `w` a filter, the result's 4×4 tile is
`Aᵀ [(G w Gᵀ) ⊙ (Bᵀ d B)] A`. Summed over channels, that is a matrix product for each of 36 *planes*.
The weight's gradient is `Gᵀ [(A dy Aᵀ) ⊙ (Bᵀ d B)] G`, summed over tiles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ortgrad.kernels.conv.panels import (
    allocate,
    even_blocks,
    fill,
    panel_product,
    staggered,
)
from ortgrad.kernels.conv.stencils import Geometry, unravel, within
from ortgrad.kernels.conv.weights import PartialSums, filter_taps, lane_numbers, read_taps
from ortgrad.kernels.endings import Ending
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import (
    F32,
    PTR,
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
from ortgrad.kernels.polynomial import estimate
from ortgrad.kernels.tiles import MULTIPLICATIONS_PER_ELEMENT, Tile, block_product

# The polynomials are taken at 0, ±P, ±Q and infinity. These round far less than the usual 1 and 2.
P, Q = 0.625, 1.5
_AT_0, _AT_P, _AT_Q = (
    1 / (P * Q) ** 2,
    1 / (2 * P**2 * (P**2 - Q**2)),
    1 / (2 * Q**2 * (Q**2 - P**2)),
)
_PLANES = 36
_FEWEST_CHANNELS = 16
_TRANSFORM = 120  # Cycles, for one vector of a tile or of a filter.
# A block of the weight's gradient: the tiles that are summed at once, and its side.
_SUMMED, _SIDE = 48, 128

Transform = Callable[..., list[Var]]


def _source(d0: Var, d1: Var, d2: Var, d3: Var, d4: Var, d5: Var) -> list[Var]:
    """Bᵀ d."""
    middle = []
    for point, other in ((P, Q), (Q, P)):
        even, odd = fma(d2, -(other**2), d4), fma(d1, -(other**2), d3)
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    first, last = (
        fma(a, (P * Q) ** 2, fma(b, -(P**2 + Q**2), c)) for a, b, c in ((d0, d2, d4), (d1, d3, d5))
    )
    return [first, *middle, last]


def _filter(w0: Var, w1: Var, w2: Var) -> list[Var]:
    """G w."""
    middle = []
    for point, scale in ((P, _AT_P), (Q, _AT_Q)):
        even = fma(w2, scale * point**2, w0 * scale)
        middle += [fma(w1, scale * point, even), fma(w1, -scale * point, even)]
    return [w0 * _AT_0, *middle, w2]


def _result(m0: Var, m1: Var, m2: Var, m3: Var, m4: Var, m5: Var) -> list[Var]:
    """Aᵀ m."""
    even_p, odd_p, even_q, odd_q = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return [
        m0 + even_p + even_q,
        fma(odd_p, P, odd_q * Q),
        fma(even_p, P**2, even_q * Q**2),
        fma(odd_p, P**3, fma(odd_q, Q**3, m5)),
    ]


def _result_gradient(y0: Var, y1: Var, y2: Var, y3: Var) -> list[Var]:
    """A dy."""
    middle = []
    for point in (P, Q):
        even, odd = fma(y2, point**2, y0), fma(y3, point**2, y1)
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    return [y0, *middle, y3]


def _filter_gradient(m0: Var, m1: Var, m2: Var, m3: Var, m4: Var, m5: Var) -> list[Var]:
    """Gᵀ m."""
    even_p, even_q = (m1 + m2) * _AT_P, (m3 + m4) * _AT_Q
    return [
        fma(m0, _AT_0, even_p + even_q),
        fma(m1 - m2, _AT_P * P, (m3 - m4) * (_AT_Q * Q)),
        fma(even_p, P**2, fma(even_q, Q**2, m5)),
    ]


def _both_ways(
    transform: Transform, side: int, read: Callable[[int], Var], place: Callable[[int], Pointer]
) -> None:
    """Transform a square's columns, then its rows. Elements are numbered row by row."""
    columns = [transform(*(read(i * side + j) for i in range(side))) for j in range(side)]
    for i, row in enumerate(zip(*columns, strict=True)):
        for j, vector in enumerate(transform(*row)):
            place(i * len(columns[0]) + j).store(vector, Lanes(vector.lanes))


def _strided(first: Pointer, step: Int) -> Callable[[Any], Pointer]:
    return lambda n: first + n * step


def _loads(first: Pointer, step: Int, lanes: int) -> Callable[[int], Var]:
    return lambda n: (first + n * step).load(Lanes(lanes))


def is_quicker(g: Geometry, kind: str, lanes: int) -> bool:
    """Whether it applies, and takes fewer cycles than the direct product by enough to matter."""
    plain = (g.kernel, g.strides, g.dilations, g.groups) == ([3, 3], [1, 1], [1, 1], 1)
    if not plain or kind != F32 or min(g.depth, g.filters) < _FEWEST_CHANNELS:
        return False
    batch, height, width = (estimate(size, 32) for size in g.result[:-1])
    tiles, across = batch * ceil_div(height, 4) * ceil_div(width, 4), ceil_div(g.filters, lanes)
    direct = (batch * height * width + 8) * 9 * g.depth * across / 2
    transforms = tiles * (ceil_div(g.depth, lanes) + across) + 2 * g.depth * across
    return tiles * _PLANES * g.depth * across / 2 + transforms * _TRANSFORM < 0.9 * direct


class _Tiles:
    def __init__(self, k: Kernel, g: Geometry) -> None:
        self.k, self.g, self.lanes = k, g, k.processor.lanes(F32)
        batch, height, width = map(k.size, g.result[:-1])
        self.grid = [batch, ceil_div(height, 4), ceil_div(width, 4)]
        self.count = math.prod(self.grid)

    def pixels(self, tile: Int, side: int) -> list[tuple[Any, Var]]:
        """The source's 6×6 pixels, or the result's 4×4, and whether each exists."""
        k, g, (image, row, column) = self.k, self.g, unravel(tile, self.grid)
        height, width = map(k.size, (g.source if side == 6 else g.result)[1:3])
        top, left = (g.reads(axis, 0)[0][0] if side == 6 else 0 for axis in range(2))
        rows = [(row * 4 + top + i) for i in range(side)]
        columns = [(column * 4 + left + j) for j in range(side)]
        down = [((image * height + i) * width, within(k, i, height)) for i in rows]
        across = [(j, within(k, j, width)) for j in columns]
        return [(i + j, a & b) for (i, a), (j, b) in itertools.product(down, across)]

    def transform(
        self,
        tile: Int,
        side: int,
        memory: Sequence[Pointer],
        channels: Int,
        out: Pointer,
        step: Int,
    ) -> None:
        """`memory` is the first channel of the source or of `dy`, and as many zeros."""
        k, (image, zeros) = self.k, memory
        whole = (self.g.source if side == 6 else self.g.result)[-1]
        starts = Pointer.on_stack(k, PTR, side * side)
        for n, (pixel, exists) in enumerate(self.pixels(tile, side)):
            starts[n] = where(exists, (image + pixel * whole).address, zeros.address)
        for j, active in k.vectors(channels, self.lanes, whole):
            _both_ways(
                _source if side == 6 else _result_gradient,
                side,
                lambda n: (Pointer(starts[n], F32) + j).load(active),  # noqa: B023
                _strided(out + j, step),
            )


def convolve(k: Kernel, g: Geometry, x: Pointer, w: Pointer, ending: Ending) -> None:
    tiles, tile = _Tiles(k, g), Tile.best(k, F32, 48, g.filters)
    lanes, room, across = (
        tile.lanes,
        round_up(g.depth, tile.lanes),
        round_up(g.filters, tile.columns),
    )
    # Small filters stay in the cache beside a short block. Large ones want many tiles to read them.
    longest = 24 if _PLANES * g.depth * across * 4 <= k.processor.cache_bytes else 48
    height = even_blocks(tiles.count, longest, tile.rows)
    blocks = ceil_div(tiles.count, height)
    work = tiles.count * _PLANES * (g.depth + 32) * across // MULTIPLICATIONS_PER_ELEMENT
    workers, room = k.workers(blocks, work), room if room < 256 else staggered(room, F32)
    source_step, filter_step, sum_step = (
        staggered(n, F32) for n in (longest * room, g.depth * tile.columns, longest * tile.columns)
    )
    shared = across // tile.columns * _PLANES * filter_step
    lengths = _PLANES * source_step, _PLANES * sum_step, room
    filters, arrays = allocate(k, F32, shared, workers, *lengths)

    def panel(first: Any) -> Pointer:
        return filters + first // tile.columns * (_PLANES * filter_step)

    panels = across // tile.columns
    for unit in k.share(panels * g.depth, shared):
        number, channel = unravel(unit, [panels, g.depth])
        taps, left = Pointer.on_stack(k, F32, 9 * lanes), number * tile.columns
        for j in k.loop(least(g.filters - left, tile.columns), step=lanes):
            numbers = lane_numbers(left + j, lanes, g.filters)
            for tap, vector in read_taps([filter_taps(w, g, 0, channel, n) for n in numbers], 9):
                (taps + (8 - tap if g.transposed else tap) * lanes).store(vector, Lanes(lanes))
            out = _strided(panel(left) + (channel * tile.columns + j), filter_step)
            _both_ways(_filter, 3, _loads(taps, lanes, lanes), out)
    for worker in k.parallel(workers):
        sources, sums, zeros = arrays(worker)
        results = Pointer.on_stack(k, F32, 16 * tile.columns)
        fill(k, zeros, room, lanes)
        first, last = portion(blocks, worker, workers)
        for block in k.loop(last, start=first):
            top = block * height
            count = least(tiles.count - top, height)
            for i in k.loop(round_up(count, tile.rows)):
                number = least(top + i, tiles.count - 1)
                tiles.transform(number, 6, (x, zeros), g.depth, sources + i * room, source_step)
            for j in k.loop(g.filters, step=tile.columns):
                for width in tile.widths(k, g.filters - j, g.filters):
                    for plane in k.loop(_PLANES):
                        a, b = sources + plane * source_step, panel(j) + plane * filter_step
                        panel_product(
                            tile, width, count, g.depth, (a, room), b, sums + plane * sum_step
                        )
                used = tile.used(g.filters, j)
                for i in k.loop(count):
                    for n in k.loop(used, step=lanes):
                        read = _loads(sums + (i * tile.columns + n), sum_step, lanes)
                        _both_ways(_result, 6, read, _strided(results + n, tile.columns))
                    _write_tile(tiles, top + i, (results, tile.columns), j, used, ending)


def _write_tile(
    tiles: _Tiles, tile: Int, results: tuple[Pointer, int], left: Int, used: Int, ending: Ending
) -> None:
    k, (image, row, column) = tiles.k, unravel(tile, tiles.grid)
    height, width = map(k.size, tiles.g.result[1:3])
    for i in k.loop(least(height - row * 4, 4)):
        for j in k.loop(least(width - column * 4, 4)):
            pixel = (image * height + row * 4 + i) * width + column * 4 + j
            sums = results[0] + (i * 4 + j) * results[1]
            ending.finish_run(sums, pixel, left, used, tiles.g.filters)


def weight_gradient(k: Kernel, g: Geometry, x: Pointer, dy: Pointer, dw: Pointer) -> None:
    tiles, tile = _Tiles(k, g), Tile.best(k, F32, min(g.depth, _SIDE), g.filters)
    lanes = tile.lanes
    height = even_blocks(g.depth, _SIDE, lanes)
    width = min(even_blocks(g.filters, _SIDE, tile.columns), round_up(g.filters, lanes))
    grid = [ceil_div(g.depth, height), ceil_div(g.filters, width)]
    partial = PartialSums(k, g, lanes, math.prod(grid), tiles.count // (4 * _SUMMED))
    units, rows = partial.chunks * math.prod(grid), round_up(height, tile.rows)
    work = (tiles.count + 16) * _PLANES * (g.depth + 32) * partial.step
    workers = k.workers(units, work // MULTIPLICATIONS_PER_ELEMENT)
    steps = [staggered(n, F32) for n in (_SUMMED * height + lanes, _SUMMED * width, rows * width)]
    lengths = [*(_PLANES * step for step in steps), max(height, width)]
    memory, arrays = allocate(k, F32, partial.size, workers, *lengths)
    for worker in k.parallel(workers):
        sources, slopes, sums, zeros = arrays(worker)
        fill(k, zeros, lengths[-1], lanes)
        first, last = portion(units, worker, workers)
        for unit in k.loop(last, start=first):
            chunk, down, across = unravel(unit, [partial.chunks, *grid])
            channel, left = down * height, across * width
            depth, used = least(g.depth - channel, height), least(g.filters - left, width)
            start, stop = portion(tiles.count, chunk, partial.chunks)
            each = even_blocks(stop - start, _SUMMED, 1)
            # With no tiles, one empty block clears the sums.
            for top in k.loop(where(stop > start, stop, start + 1), start=start, step=each):
                count = least(stop - top, each)
                for i in k.loop(count):
                    tiles.transform(
                        top + i, 6, (x + channel, zeros), depth, sources + i * height, steps[0]
                    )
                    tiles.transform(
                        top + i, 4, (dy + left, zeros), used, slopes + i * width, steps[1]
                    )
                for plane in k.loop(_PLANES):
                    a, b, c = (
                        m + plane * n for m, n in zip((sources, slopes, sums), steps, strict=True)
                    )
                    operands = (a, 1, height), (b, width), (c, width)
                    block_product(tile, (depth, used, count), g.filters, *operands, top > start)
            for i in k.loop(depth):
                for j in k.loop(used, step=lanes):
                    target = partial.row(memory, chunk, 0, channel + i) + (left + j)
                    read = _loads(sums + (i * width + j), steps[2], lanes)
                    _both_ways(_filter_gradient, 6, read, _strided(target, g.depth * partial.step))
    partial.finish(memory, dw)
