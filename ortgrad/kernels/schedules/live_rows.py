"""Finding at run time the live rows of a product, which are those that cannot be skipped."""

from __future__ import annotations

import math
from collections.abc import Callable

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import BOOL, I32, I64, Int, Lanes, Mutable, Var, where
from ortgrad.kernels.codegen.pointers import Pointer

Row = Callable[[Int, Lanes], Var]  # Maps a column to the vector that starts there.


class LiveRows:
    """A permutation of the rows that puts the `count` live rows first, in their original order."""

    @staticmethod
    def scratch_size(rows: Int) -> Int:
        """Return the scratch memory needed, in elements of at least four bytes."""
        return 3 * rows + 4

    def __init__(
        self, k: Kernel, memory: Pointer, rows: Int, is_live: Callable[[Int], Var], work: Int
    ) -> None:
        self._order = order = memory.of(I64)
        flags = (order + (rows + 2)).of(I32)
        for i in k.parallel_loop(rows, work):
            flags[i] = is_live(i).to(I32)
        live, dead = Mutable(k.index(0)), Mutable(k.index(rows))
        for i in k.loop(rows):
            flag = flags[i].to(I64)
            dead.value -= 1 - flag
            order[where(flag > 0, live.value, dead.value)] = k.index(i)
            live.value += flag
        self.count = live.value

    def __call__(self, position: Int) -> Var:
        return self._order[position]


def is_nonzero(k: Kernel, row: Row, length: Int, lanes: int) -> Var:
    """Return whether a row has a nonzero element. The first vector nearly always settles it."""
    first = k.first_lanes(length, lanes)
    matches = Mutable(first.satisfying(row(0, first).differs(0)))
    with k.when(~matches.value.any()):
        matches.value = _anywhere(k, row, length, lanes, lambda x: x.differs(0))
    return matches.value.any()


def is_finite(k: Kernel, row: Row, length: Int, lanes: int) -> Var:
    return ~_anywhere(k, row, length, lanes, lambda x: ~(abs(x) < math.inf)).any()


def _anywhere(k: Kernel, row: Row, length: Int, lanes: int, test: Callable[[Var], Var]) -> Var:
    matches = Mutable(k.constant(False, BOOL, lanes))
    for j, active in k.vector_loop(length, lanes):
        matches.value |= active.satisfying(test(row(j, active)))
    return matches.value
