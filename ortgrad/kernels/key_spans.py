"""Which keys each band of queries can see through attention's mask."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import (
    BOOL,
    I32,
    I64,
    SCALAR,
    Cell,
    Int,
    Var,
    ceil_div,
    least,
    most,
    where,
)
from ortgrad.kernels.matrices import Matrix
from ortgrad.kernels.memory import Pointer
from ortgrad.ops.attention import HIDDEN

BAND = 48  # Whole tiles of any height.


class Span(NamedTuple):
    start: Any
    stop: Any

    @property
    def length(self) -> Any:
        return self.stop - self.start


class KeySpans:
    """For each band, the shortest run of whole vectors outside which every weight is zero."""

    def __init__(
        self, k: Kernel, mask: Matrix, sizes: tuple[Int, Int, Int, Int], kind: str, causal: bool
    ) -> None:
        """`sizes` are the scores', with one head if the mask is the same for all."""
        self.k, self.mask, self.kind, self.causal = k, mask, kind, causal
        self.batch, self.heads, self.queries, self.keys = sizes
        self.lanes, self.bands = k.processor.lanes(kind), ceil_div(self.queries, BAND)
        self.count = self.batch * self.heads * self.bands
        self.room = 2 * self.count

    def find(self, memory: Pointer) -> None:
        k, self._table = self.k, memory.of(I32)
        for unit in k.share(self.count, self.count * BAND * self.keys // 4):
            pair, top = unit // self.bands, unit % self.bands * BAND
            self.mask.move({0: pair // self.heads, 1: pair % self.heads})
            start, stop = Cell(k.index(self.keys)), Cell(k.index(0))
            for query in k.loop(least(top + BAND, self.queries), start=top):
                self._widen(query, start, stop)
            self._table[2 * unit] = least(start.value, stop.value).to(I32)
            self._table[2 * unit + 1] = stop.value.to(I32)

    def of(self, item: Int, head: Int, query: Int) -> Span:
        unit = (item * self.heads + head % self.heads) * self.bands + query // BAND
        return Span(*(self._table[2 * unit + i].to(I64) for i in range(2)))

    def _widen(self, query: Int, start: Cell, stop: Cell) -> None:
        k, keys = self.k, least(query + 1, self.keys) if self.causal else self.keys
        with k.when((start.value > 0) | (stop.value < keys)):
            is_boolean = self.mask.along_row(query, 0, SCALAR).kind == BOOL
            top = None if is_boolean else self._largest(query, keys)
            for j, active in k.vectors(keys, self.lanes):
                x = self.mask.along_row(query, j, active)
                visible = x if top is None else ~(top - x.to(self.kind) >= HIDDEN)
                found = active.holding(visible).any()
                start.value = where(found, least(start.value, j), start.value)
                stop.value = where(found, most(stop.value, j + self.lanes), stop.value)

    def _largest(self, query: Int, keys: Int) -> Var:
        top = Cell(self.k.constant(-math.inf, self.kind, self.lanes))
        for j, active in self.k.vectors(keys, self.lanes):
            x = self.mask.along_row(query, j, active).to(self.kind)
            top.value = where(active.holding(x > top.value), x, top.value)
        return top.value.across(most)
