"""Finding the span of keys that each band of queries can see through attention's mask."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import (
    BOOL,
    I32,
    I64,
    SCALAR,
    Int,
    Mutable,
    Var,
    ceil_div,
    larger,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.matrix_views import Matrix
from ortgrad.ops.attention import MASKED_GAP

BAND = 48  # The queries that are processed together. Every tile height divides it.


class Span(NamedTuple):
    start: Any
    stop: Any

    @property
    def length(self) -> Any:
        return self.stop - self.start


class KeySpans:
    """For each band, the shortest run of full vectors of keys that has all nonzero weights."""

    def __init__(
        self, k: Kernel, mask: Matrix, sizes: tuple[Int, Int, Int, Int], kind: str, causal: bool
    ) -> None:
        """`sizes` is the scores' shape, with one head if all heads share the mask."""
        self.k, self.mask, self.kind, self.causal = k, mask, kind, causal
        self.batch, self.heads, self.queries, self.keys = sizes
        self.lanes, self.bands = k.processor.lanes(kind), ceil_div(self.queries, BAND)
        self.count = self.batch * self.heads * self.bands
        self.scratch_size = 2 * self.count

    def find(self, memory: Pointer) -> None:
        k, self._table = self.k, memory.of(I32)
        for unit in k.parallel_loop(self.count, self.count * BAND * self.keys // 4):
            pair, top = unit // self.bands, unit % self.bands * BAND
            self.mask.move({0: pair // self.heads, 1: pair % self.heads})
            start, stop = Mutable(k.index(self.keys)), Mutable(k.index(0))
            for query in k.loop(smaller(top + BAND, self.queries), start=top):
                self._widen(query, start, stop)
            self._table[2 * unit] = smaller(start.value, stop.value).to(I32)
            self._table[2 * unit + 1] = stop.value.to(I32)

    def of(self, item: Int, head: Int, query: Int) -> Span:
        unit = (item * self.heads + head % self.heads) * self.bands + query // BAND
        return Span(*(self._table[2 * unit + i].to(I64) for i in range(2)))

    def _widen(self, query: Int, start: Mutable, stop: Mutable) -> None:
        k, keys = self.k, smaller(query + 1, self.keys) if self.causal else self.keys
        with k.when((start.value > 0) | (stop.value < keys)):
            is_boolean = self.mask.along_row(query, 0, SCALAR).kind == BOOL
            largest = None if is_boolean else self._largest(query, keys)
            for j, active in k.vector_loop(keys, self.lanes):
                x = self.mask.along_row(query, j, active)
                visible = x if largest is None else ~(largest - x.to(self.kind) >= MASKED_GAP)
                any_visible = active.satisfying(visible).any()
                start.value = where(any_visible, smaller(start.value, j), start.value)
                stop.value = where(any_visible, larger(stop.value, j + self.lanes), stop.value)

    def _largest(self, query: Int, keys: Int) -> Var:
        largest = Mutable(self.k.constant(-math.inf, self.kind, self.lanes))
        for j, active in self.k.vector_loop(keys, self.lanes):
            x = self.mask.along_row(query, j, active).to(self.kind)
            largest.value = where(active.satisfying(x > largest.value), x, largest.value)
        return largest.value.reduce_lanes(larger)
