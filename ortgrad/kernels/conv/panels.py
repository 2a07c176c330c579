"""What the convolutions that are products share: their memory, and loops over panels of filters."""

from __future__ import annotations

from typing import Any

from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import BITS, Int, Lanes, Var, ceil_div, least, most, round_up
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.tiles import RUN, Tile, multiply


def staggered(length: Any, kind: str) -> Any:
    """An odd number of cache lines, so that rows this far apart do not evict each other."""
    line = 512 // BITS[kind]
    return (ceil_div(length, line) | 1) * line


def even_blocks(count: Any, longest: Any, grain: int) -> Any:
    """The length of blocks that cover `count` evenly: a multiple of `grain`."""
    blocks = most(ceil_div(count, longest), 1)
    return most(round_up(ceil_div(count, blocks), grain), grain)


def fill(k: Kernel, memory: Pointer, length: Int, lanes: int, number: float = 0) -> None:
    """It writes whole vectors."""
    for j in k.loop(length, step=lanes):
        (memory + j).store(number, Lanes(lanes))


def panel_product(
    tile: Tile,
    width: int,
    rows: Int,
    depth: Any,
    a: tuple[Pointer, Int],
    b: Pointer,
    c: Pointer,
    adds: Var | bool = False,
) -> None:
    """`c = a @ b`, or `c += a @ b`. `b` and `c` are a tile wide, and `width` vectors are used."""
    k, step, exact = b.k, RUN, False
    if isinstance(depth, int):
        step = even_blocks(depth, RUN, 1)
        exact = depth % step == 0
    for start in k.loop(most(depth, 1), step=step):
        length = step if exact and depth else least(depth - start, step)
        for i in k.loop(rows, step=tile.rows):
            lines = [a[0] + (i * a[1] + start) + n * a[1] for n in range(tile.rows)]
            right, sums = (
                (x, tile.columns) for x in (b + start * tile.columns, c + i * tile.columns)
            )
            multiply(tile, width, length, (lines, 1), right, sums, (start > 0) | adds)
