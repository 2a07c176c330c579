"""Finding the rows that a product needs, at run time, and listing them first."""

from __future__ import annotations

import math
from collections.abc import Callable

from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import BOOL, I32, I64, Cell, Int, Lanes, Var, where
from ortgrad.kernels.memory import Pointer

Row = Callable[[Int, Lanes], Var]  # From a column to the vector that starts there.


class LiveRows:
    """A numbering in which the `count` live rows come first, in their order."""

    @staticmethod
    def room(rows: Int) -> Int:
        """Its memory, in elements of four bytes or more."""
        return 3 * rows + 4

    def __init__(
        self, k: Kernel, memory: Pointer, rows: Int, is_live: Callable[[Int], Var], work: Int
    ) -> None:
        self._order = order = memory.of(I64)
        flags = (order + (rows + 2)).of(I32)
        for i in k.share(rows, work):
            flags[i] = is_live(i).to(I32)
        live, dead = Cell(k.index(0)), Cell(k.index(rows))
        for i in k.loop(rows):
            flag = flags[i].to(I64)
            dead.value -= 1 - flag
            order[where(flag > 0, live.value, dead.value)] = k.index(i)
            live.value += flag
        self.count = live.value

    def __call__(self, position: Int) -> Var:
        return self._order[position]


def is_nonzero(k: Kernel, row: Row, length: Int, lanes: int) -> Var:
    """The first vector nearly always settles it for a live row."""
    first = k.first(length, lanes)
    found = Cell(first.holding(row(0, first).differs(0)))
    with k.when(~found.value.any()):
        found.value = _anywhere(k, row, length, lanes, lambda x: x.differs(0))
    return found.value.any()


def is_finite(k: Kernel, row: Row, length: Int, lanes: int) -> Var:
    return ~_anywhere(k, row, length, lanes, lambda x: ~(abs(x) < math.inf)).any()


def _anywhere(k: Kernel, row: Row, length: Int, lanes: int, test: Callable[[Var], Var]) -> Var:
    found = Cell(k.constant(False, BOOL, lanes))
    for j, active in k.vectors(length, lanes):
        found.value |= active.holding(test(row(j, active)))
    return found.value
