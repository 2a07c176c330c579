"""Attention, a band of queries at a time. Only that band's scores ever exist."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.definitions import broadcasts
from ortgrad.kernels.elementary import exp_of_negative
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.key_spans import BAND, KeySpans, Span
from ortgrad.kernels.language import (
    BOOL,
    I32,
    Cell,
    Int,
    Lanes,
    Var,
    ceil_div,
    fma,
    least,
    most,
    round_up,
    where,
)
from ortgrad.kernels.live_rows import is_nonzero
from ortgrad.kernels.matrices import Matrix, pack, pack_turned
from ortgrad.kernels.members import Member, Operands, Schedule
from ortgrad.kernels.memory import REGISTERS, Pointer
from ortgrad.kernels.polynomial import variable
from ortgrad.kernels.sizes import Sizes
from ortgrad.kernels.tiles import Tile, block_product

_ANY_WIDTH = variable(0)


class Attention(Schedule):
    name = "Attention"
    rereads: ClassVar[Sequence[int]] = (0, 1, 2)

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        query, key, value, *masks = _operands(node)
        (batch, length, heads, width), k, v = map(sizes.shape, (query, key, value))
        fits = k[:3] == v[:3] and (k[0], k[3]) == (batch, width) and 0 not in k
        scores = [batch, heads, length, k[1]]
        real = query.dtype in (DataType.FLOAT, DataType.DOUBLE)
        return real and fits and all(x is None or broadcasts(sizes.shape(x), scores) for x in masks)

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        query, key, value, mask, keep = _operands(node)
        self.node, self.outputs, self.kind = node, outputs, REGISTERS[dtype(query)]
        batch, length, heads, _ = r.sizes.shape(query)
        scores = [batch, heads, length, r.sizes.shape(key)[1]]
        given = {"query": query, "key": key, "value": value, "mask": mask, "keep": keep}
        given["dy"] = inputs(node)[0] if node.op_type == "AttendGrad" else None
        self.shapes = {
            n: scores if n in ("mask", "keep") else r.sizes.shape(x) for n, x in given.items() if x
        }
        self.masks_heads_alike = mask is not None and [1, 1, 1, *r.sizes.shape(mask)][-3] == 1
        self.operands = [r.operand(given[name], shape, [-1]) for name, shape in self.shapes.items()]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        _Writer(self, k).forward()


class AttentionGrad(Attention):
    name, rereads = "AttentionGrad", (0, 1, 2, 3)

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        _Writer(self, k).backward()


def _operands(node: Node) -> list[Any]:
    return inputs(node, 6)[node.op_type == "AttendGrad" :][:5]


class _Writer:
    def __init__(self, schedule: Attention, k: Kernel) -> None:
        self.k, self.kind, self.outputs, shapes = (
            k,
            schedule.kind,
            schedule.outputs,
            schedule.shapes,
        )
        self.scale, self.causal, self.boost = (
            attribute(schedule.node, name) for name in ("scale", "causal", "boost")
        )
        self.given = {
            name: Matrix(k, x, shape, (2, 3) if name in ("mask", "keep") else (1, 3))
            for (name, shape), x in zip(shapes.items(), schedule.operands, strict=True)
        }
        self.batch, self.length, self.heads, self.width = map(k.size, shapes["query"])
        _, self.keys, self.key_heads, self.value_width = map(k.size, shapes["value"])
        self.lanes = k.processor.lanes(self.kind)
        self.static = {"query": shapes["query"][3], "value": shapes["value"][3]}
        self.key_count = _ANY_WIDTH if self.causal or "mask" in shapes else shapes["key"][1]
        self.spans = None
        if "mask" in shapes:
            heads = 1 if schedule.masks_heads_alike else self.heads
            scores = self.batch, heads, self.length, self.keys
            self.spans = KeySpans(k, self.given["mask"], scores, self.kind, self.causal)
        # Rows of scratch memory. An odd number of vectors keeps them off the same cache sets.
        self.line = (ceil_div(self.keys + 8, self.lanes) | 1) * self.lanes
        self.wide = {name: round_up(k.size(size), self.lanes) for name, size in self.static.items()}
        self.work = self.batch * self.heads * self.length * self.keys * (self.width // 8 + 2)

    def forward(self) -> None:
        k, wide, bands = self.k, self.wide, ceil_div(self.length, BAND)
        units = self.batch * self.heads * bands
        workers = k.workers(units, self.work)
        sizes = [wide["query"] * self.line, self.line * wide["value"]]
        sizes += [BAND * n for n in (wide["query"], self.line, wide["value"], 1)]
        arrays = self._start(workers, sizes)
        for worker in k.parallel(workers):
            keys, values, queries, weights, result, inverses = self._cleared(arrays(worker), sizes)
            first, last = portion(units, worker, workers)
            for unit in k.loop(last, start=first):
                pair, band = unit // bands, unit % bands * BAND
                item, head = pair // self.heads, pair % self.heads
                self._go_to(item, head)
                with k.when(k.index(band).equals(0) | k.index(unit).equals(first)):
                    self._pack_turned("key", keys, self.width)
                    self._pack("value", values, 0, self.keys)
                rows = least(self.length - band, BAND)
                seen = self._seen(item, head, band, rows, 1)
                self._pack("query", queries, band, rows, self.scale)
                self._over_keys(rows, seen, self.width, (queries, wide["query"]), keys, weights)
                for i in k.loop(rows):
                    row = weights + i * self.line
                    inverses[i] = self._exponentials(row, band + i, seen, drops=True)
                self._to_queries("value", rows, seen, weights, values, result)
                place = self._place(
                    self.outputs[0], item * self.length + band, head, self.heads, "value"
                )
                self._unpack(place, result, rows, "value", lambda i, inverses=inverses: inverses[i])

    def backward(self) -> None:
        k, wide, line = self.k, self.wide, self.line
        units, group = self.batch * self.key_heads, self.heads // most(self.key_heads, 1)
        workers = k.workers(units, 2 * self.work)
        sizes = [line * wide[name] for name in ("query", "query", "query", "value", "value")]
        sizes += [BAND * n for n in (wide["query"], wide["query"], wide["value"], line, line)]
        arrays = self._start(workers, sizes)
        for worker in k.parallel(workers):
            keys, keys_turned, dk, values, dv, *rest = self._cleared(arrays(worker), sizes)
            queries, dq, dy, weights, d_scores = rest
            first, last = portion(units, worker, workers)
            for unit in k.loop(last, start=first):
                item, key_head = unit // self.key_heads, unit % self.key_heads
                self._go_to(item, key_head * group)
                self._pack("key", keys, 0, self.keys)
                self._pack_turned("key", keys_turned, self.width)
                self._pack_turned("value", values, self.value_width)
                self._cleared([dk, dv], [sizes[2], sizes[4]])
                for head in k.loop((key_head + 1) * group, start=key_head * group):
                    self._go_to(item, head)
                    for band, rows in self._live_bands(item, head):
                        seen = self._seen(item, head, band, rows, 2)
                        self._pack("query", queries, band, rows, self.scale)
                        self._pack("dy", dy, band, rows)
                        self._over_keys(
                            rows, seen, self.width, (queries, wide["query"]), keys_turned, weights
                        )
                        self._over_keys(
                            rows, seen, self.value_width, (dy, wide["value"]), values, d_scores
                        )
                        for i in k.loop(rows):
                            self._through_softmax(
                                weights + i * line, d_scores + i * line, band + i, seen
                            )
                            for output in self.outputs[3:]:
                                number = (item * self.heads + head) * self.length + band + i
                                self._copy_scores(
                                    k.write(output) + number * self.keys, d_scores + i * line, seen
                                )
                        self._to_queries("query", rows, seen, d_scores, keys, dq)
                        self._to_keys("query", rows, seen, d_scores, queries, dk)
                        self._to_keys("value", rows, seen, weights, dy, dv)
                        place = self._place(
                            self.outputs[0], item * self.length + band, head, self.heads, "query"
                        )
                        self._unpack(place, dq, rows, "query", lambda _: self.scale)
                for output, sums, name in zip(
                    self.outputs[1:], (dk, dv), ("query", "value"), strict=False
                ):
                    place = self._place(output, item * self.keys, key_head, self.key_heads, name)
                    self._unpack(place, sums, self.keys, name, lambda _: 1)

    def _start(self, workers: Int, sizes: Sequence[Int]) -> Callable[[Int], list[Pointer]]:
        room = self.spans.room if self.spans else 0
        table, arrays = self.k.shared_scratch(self.kind, room, workers, *sizes)
        if self.spans:
            self.spans.find(table)
        return arrays

    def _cleared(self, arrays: list[Pointer], sizes: Sequence[Int]) -> list[Pointer]:
        """Whole tiles read past the edges, where stray subnormals would be slow."""
        for array, size in zip(arrays, sizes, strict=True):
            for i in self.k.loop(size, step=self.lanes):
                (array + i).store(0, Lanes(self.lanes))
        return arrays

    def _go_to(self, item: Int, head: Int) -> None:
        for name, matrix in self.given.items():
            own = head // (self.heads // self.key_heads) if name in ("key", "value") else head
            matrix.move({0: item, 1 if name in ("mask", "keep") else 2: own})

    def _live_bands(self, item: Int, head: Int) -> Iterator[tuple[Int, Int]]:
        """Each band's first query and its count, less the zero cotangents at either end."""
        k = self.k
        for top in k.loop(self.length, step=BAND):
            bottom = least(top + BAND, self.length)
            if self.outputs[3:]:
                yield top, bottom - top
                continue
            start, stop = Cell(k.index(bottom)), Cell(k.index(top))
            for i in k.loop(bottom, start=top):
                row = functools.partial(self.given["dy"].along_row, i)
                with k.when(is_nonzero(k, row, self.value_width, self.lanes)):
                    start.value, stop.value = least(start.value, i), i + 1
            place = self._place(self.outputs[0], item * self.length, head, self.heads, "query")
            for i in k.loop(bottom, start=top):
                with k.when((start.value > i) | (stop.value <= i)):
                    for j, lanes in k.vectors(self.width, self.lanes):
                        place(i, j).store(0, lanes)
            rows = most(stop.value - start.value, 0)
            spared = (
                (bottom - top - rows) * self._reach(bottom) * 2 * (self.width + self.value_width)
            )
            k.tally(spared, spared)
            with k.when(rows > 0):
                yield start.value, rows

    def _reach(self, bottom: Int) -> Any:
        """How many keys the queries above this one could see, with no mask."""
        return least(bottom, self.keys) if self.causal else self.keys

    def _seen(self, item: Int, head: Int, top: Int, rows: Int, passes: int) -> Span:
        """The keys that these queries see. `passes` counts their products, for the report."""
        seen = whole = Span(0, self._reach(top + rows))
        if self.spans:
            start, stop = self.spans.of(item, head, top)
            seen = Span(start, most(least(stop, whole.stop), start))
        each = rows * passes * (self.width + self.value_width)
        self.k.tally(each * whole.length, each * (whole.length - seen.length) if self.spans else 0)
        return seen

    def _pack(self, name: str, into: Pointer, start: Int, rows: Int, scale: float = 1) -> None:
        matrix, like = self.given[name], "query" if name in ("query", "key") else "value"

        def read(i: Int, j: Int, lanes: Lanes) -> Var:
            return matrix.along_row(start + i, j, lanes) * scale

        width = self.k.size(self.static[like])
        pack(self.k, lambda i, j: into + (i * self.wide[like] + j), read, rows, width, self.lanes)

    def _pack_turned(self, name: str, into: Pointer, width: Int) -> None:
        def read(i: Int, j: Int, lanes: Lanes) -> Var:
            return self.given[name].along_row(j, i, lanes)

        pack_turned(
            self.k, lambda i, j: into + (i * self.line + j), read, width, self.keys, self.lanes
        )

    def _over_keys(self, rows: Int, seen: Span, depth: Int, a: Any, b: Pointer, c: Pointer) -> None:
        tile = Tile.best(self.k, self.kind, BAND, self.key_count)
        operands = (a[0], a[1], 1), (b + seen.start, self.line), (c + seen.start, self.line)
        block_product(tile, (rows, seen.length, depth), self.key_count, *operands)

    def _to_queries(
        self, like: str, rows: Int, seen: Span, a: Pointer, b: Pointer, c: Pointer
    ) -> None:
        scores = a + seen.start, self.line, 1
        self._over_width(like, rows, seen.length, scores, b + seen.start * self.wide[like], c)

    def _to_keys(
        self, like: str, rows: Int, seen: Span, a: Pointer, b: Pointer, c: Pointer
    ) -> None:
        scores = a + seen.start, 1, self.line
        self._over_width(like, seen.length, rows, scores, b, c + seen.start * self.wide[like], True)

    def _over_width(
        self, like: str, rows: Int, depth: Int, a: Any, b: Pointer, c: Pointer, adds: bool = False
    ) -> None:
        width, step = self.static[like], self.wide[like]
        tile = Tile.best(self.k, self.kind, BAND, width)
        block_product(tile, (rows, self.k.size(width), depth), width, a, (b, step), (c, step), adds)

    def _vectors(self, seen: Span) -> Iterator[tuple[Int, Lanes]]:
        """Scratch rows have room for whole vectors, so only the masks' loads need the lanes."""
        exact = isinstance(self.keys, int) and self.keys % self.lanes == 0
        for j in self.k.loop(seen.stop, start=seen.start, step=self.lanes):
            yield j, Lanes(self.lanes) if exact else self.k.first(self.keys - j, self.lanes)

    def _exponentials(self, row: Pointer, query: Int, seen: Span, *, drops: bool) -> Var:
        """Turn scores into unnormalised weights, and return what normalises them."""
        k, whole = self.k, Lanes(self.lanes)
        largest = Cell(k.constant(-math.inf, self.kind, self.lanes))
        for j, lanes in self._vectors(seen):
            score = (row + j).load(whole)
            if "mask" in self.given:
                mask = self.given["mask"].along_row(query, j, lanes)
                hidden = k.constant(-math.inf, self.kind)
                score += where(mask, 0, hidden) if mask.kind == BOOL else mask.to(self.kind)
            if self.causal:
                lanes = lanes.within(k.vector(range(self.lanes), I32) <= k.index(query - j).to(I32))
            if lanes.mask is not None:
                score = where(lanes.mask, score, -math.inf)
            (row + j).store(score, whole)
            largest.value = where(score > largest.value, score, largest.value)
        top = largest.value.across(most)
        top = where(top.equals(-math.inf), 0, top)  # A row that sees nothing gives zeros.
        total = Cell(k.constant(0, self.kind, self.lanes))
        for j, lanes in self._vectors(seen):
            weight = exp_of_negative((row + j).load(whole) - top)
            total.value += weight
            (row + j).store(weight * self._kept(query, j, lanes) if drops else weight, whole)
        found = total.value.across(operator.add)
        return where(found.equals(0), 0, 1 / found)

    def _kept(self, query: Int, j: Int, lanes: Lanes) -> Any:
        if "keep" not in self.given:
            return 1
        keep = self.given["keep"].along_row(query, j, lanes)
        return where(keep, self.k.constant(self.boost, self.kind), 0)

    def _through_softmax(self, weights: Pointer, slopes: Pointer, query: Int, seen: Span) -> None:
        """From scores and the gradient of the dropped weights, to those weights and the scores'."""
        k, whole = self.k, Lanes(self.lanes)
        inverse = self._exponentials(weights, query, seen, drops=False)
        overlap = Cell(k.constant(0, self.kind, self.lanes))
        for j, lanes in self._vectors(seen):
            weight, slope = (weights + j).load(whole) * inverse, (slopes + j).load(whole)
            slope = slope if lanes.mask is None else where(lanes.mask, slope, 0)
            kept = self._kept(query, j, lanes)
            overlap.value = fma(weight, slope * kept, overlap.value)
            (slopes + j).store(slope * kept, whole)
            # The sign remembers which weights were dropped, to save drawing them again.
            (weights + j).store(where(kept > 0, weight, -weight), whole)
        mean = overlap.value.across(operator.add)
        for j, _ in self._vectors(seen):
            weight = (weights + j).load(whole)
            (slopes + j).store(abs(weight) * ((slopes + j).load(whole) - mean), whole)
            if "keep" in self.given:
                (weights + j).store(where(weight < 0, 0, weight * self.boost), whole)
        for row in (weights, slopes):  # The last tile of the keys' gradients reads past the span.
            (row + seen.stop).store(0, Lanes(8))

    def _copy_scores(self, output: Pointer, row: Pointer, seen: Span) -> None:
        for j, lanes in self.k.vectors(self.keys, self.lanes):
            left = where(j < seen.start, 0, seen.stop - j)
            (output + j).store((row + j).load(self.k.first(left, self.lanes)), lanes)

    def _place(self, y: Value, row: Int, head: Int, heads: Int, like: str) -> Any:
        width = self.k.size(self.static[like])
        return lambda i, j: self.k.write(y) + (((row + i) * heads + head) * width + j)

    def _unpack(self, place: Any, sums: Pointer, rows: Int, like: str, factor: Any) -> None:
        for i in self.k.loop(rows):
            scale = factor(i)
            for j, lanes in self.k.vectors(self.k.size(self.static[like]), self.lanes):
                place(i, j).store(
                    (sums + (i * self.wide[like] + j)).load(Lanes(self.lanes)) * scale, lanes
                )
