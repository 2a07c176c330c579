"""Attention and its gradient. Scores are materialised for only one band of queries at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.codegen.elementary import exp_of_negative, softmax_shift
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    BOOL,
    I32,
    Int,
    Lanes,
    Mutable,
    Var,
    ceil_div,
    fma,
    larger,
    round_up,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer
from ortgrad.kernels.fuser.element_rules import broadcasts
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.attention_spans import BAND, KeySpans, Span
from ortgrad.kernels.schedules.live_rows import is_nonzero
from ortgrad.kernels.schedules.matmul.micro_kernel import ANY_WIDTH, Tile, block_product
from ortgrad.kernels.schedules.matrix_views import Matrix, pack, pack_transposed
from ortgrad.kernels.schedules.scratch import fill
from ortgrad.kernels.symbolic.sizes import Sizes


class Attention(Schedule):
    """Queries, keys and values have the shape [batch, position, head, width]."""

    name = "Attention"
    rereads: ClassVar[Sequence[int]] = (0, 1, 2)

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        query, key, value, *masks = _operands(node)
        (batch, length, heads, width), k, v = map(sizes.shape, (query, key, value))
        fits = k[:3] == v[:3] and (k[0], k[3]) == (batch, width) and 0 not in k
        scores = [batch, heads, length, k[1]]
        is_float = query.dtype in (DataType.FLOAT, DataType.DOUBLE)
        return (
            is_float
            and fits
            and all(x is None or broadcasts(sizes.shape(x), scores) for x in masks)
        )

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        query, key, value, mask, keep = _operands(node)
        self.node, self.outputs, self.kind = node, outputs, REGISTERS[dtype(query)]
        batch, length, heads, _ = r.sizes.shape(query)
        scores = [batch, heads, length, r.sizes.shape(key)[1]]
        tensors = {"query": query, "key": key, "value": value, "mask": mask, "keep": keep}
        tensors["dy"] = inputs(node)[0] if node.op_type == "AttendGrad" else None
        self.shapes = {
            n: scores if n in ("mask", "keep") else r.sizes.shape(x)
            for n, x in tensors.items()
            if x
        }
        self.heads_share_mask = mask is not None and [1, 1, 1, *r.sizes.shape(mask)][-3] == 1
        self.operands = [
            r.operand(tensors[name], shape, [-1]) for name, shape in self.shapes.items()
        ]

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
        self.k, self.kind, self.outputs = k, schedule.kind, schedule.outputs
        shapes = schedule.shapes
        self.scale, self.causal, self.keep_scale = (
            attribute(schedule.node, name) for name in ("scale", "causal", "boost")
        )
        self.matrices = {
            name: Matrix(k, x, shape, (2, 3) if name in ("mask", "keep") else (1, 3))
            for (name, shape), x in zip(shapes.items(), schedule.operands, strict=True)
        }
        self.batch, self.length, self.heads, self.width = map(k.size, shapes["query"])
        _, self.keys, self.key_heads, self.value_width = map(k.size, shapes["value"])
        self.lanes = k.processor.lanes(self.kind)
        self.widths = {"query": shapes["query"][3], "value": shapes["value"][3]}
        self.key_count = ANY_WIDTH if self.causal or "mask" in shapes else shapes["key"][1]
        self.spans = None
        if "mask" in shapes:
            heads = 1 if schedule.heads_share_mask else self.heads
            scores = self.batch, heads, self.length, self.keys
            self.spans = KeySpans(k, self.matrices["mask"], scores, self.kind, self.causal)
        # The stride of score rows. An odd number of vectors keeps them out of the same cache sets.
        self.key_stride = (ceil_div(self.keys + 8, self.lanes) | 1) * self.lanes
        self.padded = {
            name: round_up(k.size(size), self.lanes) for name, size in self.widths.items()
        }
        self.work = self.batch * self.heads * self.length * self.keys * (self.width // 8 + 2)

    def forward(self) -> None:
        k, padded, bands = self.k, self.padded, ceil_div(self.length, BAND)
        units = self.batch * self.heads * bands
        workers = k.workers(units, self.work)
        sizes = [padded["query"] * self.key_stride, self.key_stride * padded["value"]]
        sizes += [BAND * n for n in (padded["query"], self.key_stride, padded["value"], 1)]
        arrays = self._allocate(workers, sizes)
        for worker in k.parallel(workers):
            keys, values, queries, weights, result, inverses = self._cleared(arrays(worker), sizes)
            first, last = portion(units, worker, workers)
            for unit in k.loop(last, start=first):
                pair, band = unit // bands, unit % bands * BAND
                item, head = pair // self.heads, pair % self.heads
                self._select_head(item, head)
                with k.when(k.index(band).equals(0) | k.index(unit).equals(first)):
                    self._pack_transposed("key", keys, self.width)
                    self._pack("value", values, 0, self.keys)
                rows = smaller(self.length - band, BAND)
                visible = self._visible_keys(item, head, band, rows, 1)
                self._pack("query", queries, band, rows, self.scale)
                self._product_over_keys(
                    rows, visible, self.width, (queries, padded["query"]), keys, weights
                )
                for i in k.loop(rows):
                    row = weights + i * self.key_stride
                    inverses[i] = self._exponentials(row, band + i, visible, drops=True)
                self._sum_over_keys("value", rows, visible, weights, values, result)
                address = self._output_address(
                    self.outputs[0], item * self.length + band, head, self.heads, "value"
                )
                self._unpack(
                    address, result, rows, "value", lambda i, inverses=inverses: inverses[i]
                )

    def backward(self) -> None:
        k, padded, key_stride = self.k, self.padded, self.key_stride
        units, group = self.batch * self.key_heads, self.heads // larger(self.key_heads, 1)
        workers = k.workers(units, 2 * self.work)
        sizes = [
            key_stride * padded[name] for name in ("query", "query", "query", "value", "value")
        ]
        sizes += [
            BAND * n
            for n in (padded["query"], padded["query"], padded["value"], key_stride, key_stride)
        ]
        arrays = self._allocate(workers, sizes)
        for worker in k.parallel(workers):
            keys, keys_t, dk, values, dv, *rest = self._cleared(arrays(worker), sizes)
            queries, dq, dy, weights, d_scores = rest
            first, last = portion(units, worker, workers)
            for unit in k.loop(last, start=first):
                item, key_head = unit // self.key_heads, unit % self.key_heads
                self._select_head(item, key_head * group)
                self._pack("key", keys, 0, self.keys)
                self._pack_transposed("key", keys_t, self.width)
                self._pack_transposed("value", values, self.value_width)
                self._cleared([dk, dv], [sizes[2], sizes[4]])
                for head in k.loop((key_head + 1) * group, start=key_head * group):
                    self._select_head(item, head)
                    for band, rows in self._live_bands(item, head):
                        visible = self._visible_keys(item, head, band, rows, 2)
                        self._pack("query", queries, band, rows, self.scale)
                        self._pack("dy", dy, band, rows)
                        self._product_over_keys(
                            rows, visible, self.width, (queries, padded["query"]), keys_t, weights
                        )
                        self._product_over_keys(
                            rows, visible, self.value_width, (dy, padded["value"]), values, d_scores
                        )
                        for i in k.loop(rows):
                            self._softmax_gradient(
                                weights + i * key_stride,
                                d_scores + i * key_stride,
                                band + i,
                                visible,
                            )
                            for output in self.outputs[3:]:
                                number = (item * self.heads + head) * self.length + band + i
                                self._copy_scores(
                                    k.write(output) + number * self.keys,
                                    d_scores + i * key_stride,
                                    visible,
                                )
                        self._sum_over_keys("query", rows, visible, d_scores, keys, dq)
                        self._sum_over_queries("query", rows, visible, d_scores, queries, dk)
                        self._sum_over_queries("value", rows, visible, weights, dy, dv)
                        address = self._output_address(
                            self.outputs[0], item * self.length + band, head, self.heads, "query"
                        )
                        self._unpack(address, dq, rows, "query", lambda _: self.scale)
                for output, sums, name in zip(
                    self.outputs[1:], (dk, dv), ("query", "value"), strict=False
                ):
                    address = self._output_address(
                        output, item * self.keys, key_head, self.key_heads, name
                    )
                    self._unpack(address, sums, self.keys, name, lambda _: 1)

    def _allocate(self, workers: Int, sizes: Sequence[Int]) -> Callable[[Int], list[Pointer]]:
        shared = self.spans.scratch_size if self.spans else 0
        table, arrays = self.k.shared_scratch(self.kind, shared, workers, *sizes)
        if self.spans:
            self.spans.find(table)
        return arrays

    def _cleared(self, arrays: list[Pointer], sizes: Sequence[Int]) -> list[Pointer]:
        """Zero the arrays. Tiles read past the edges, where leftover subnormals would be slow."""
        for array, size in zip(arrays, sizes, strict=True):
            fill(self.k, array, size, self.lanes)
        return arrays

    def _select_head(self, item: Int, head: Int) -> None:
        for name, matrix in self.matrices.items():
            index = head // (self.heads // self.key_heads) if name in ("key", "value") else head
            matrix.move({0: item, 1 if name in ("mask", "keep") else 2: index})

    def _live_bands(self, item: Int, head: Int) -> Iterator[tuple[Int, Int]]:
        """Yield each band's first query and row count, trimmed of rows with a zero gradient.

        The gradients of the trimmed queries are set to zero.
        """
        k = self.k
        for top in k.loop(self.length, step=BAND):
            bottom = smaller(top + BAND, self.length)
            if self.outputs[3:]:
                yield top, bottom - top
                continue
            start, stop = Mutable(k.index(bottom)), Mutable(k.index(top))
            for i in k.loop(bottom, start=top):
                row = functools.partial(self.matrices["dy"].along_row, i)
                with k.when(is_nonzero(k, row, self.value_width, self.lanes)):
                    start.value, stop.value = smaller(start.value, i), i + 1
            address = self._output_address(
                self.outputs[0], item * self.length, head, self.heads, "query"
            )
            for i in k.loop(bottom, start=top):
                with k.when((start.value > i) | (stop.value <= i)):
                    for j, lanes in k.vector_loop(self.width, self.lanes):
                        address(i, j).store(0, lanes)
            rows = larger(stop.value - start.value, 0)
            skipped = (
                (bottom - top - rows)
                * self._key_limit(bottom)
                * 2
                * (self.width + self.value_width)
            )
            k.tally(skipped, skipped)
            with k.when(rows > 0):
                yield start.value, rows

    def _key_limit(self, bottom: Int) -> Any:
        """Return how many keys the queries before `bottom` could see without a mask."""
        return smaller(bottom, self.keys) if self.causal else self.keys

    def _visible_keys(self, item: Int, head: Int, top: Int, rows: Int, passes: int) -> Span:
        """Return the keys that these queries see. `passes` counts the products for the report."""
        visible = full = Span(0, self._key_limit(top + rows))
        if self.spans:
            start, stop = self.spans.of(item, head, top)
            visible = Span(start, larger(smaller(stop, full.stop), start))
        per_key = rows * passes * (self.width + self.value_width)
        self.k.tally(
            per_key * full.length, per_key * (full.length - visible.length) if self.spans else 0
        )
        return visible

    def _pack(self, name: str, into: Pointer, start: Int, rows: Int, scale: float = 1) -> None:
        # `like` names the operand whose head width applies.
        matrix, like = self.matrices[name], "query" if name in ("query", "key") else "value"

        def read(i: Int, j: Int, lanes: Lanes) -> Var:
            return matrix.along_row(start + i, j, lanes) * scale

        width = self.k.size(self.widths[like])
        pack(self.k, lambda i, j: into + (i * self.padded[like] + j), read, rows, width, self.lanes)

    def _pack_transposed(self, name: str, into: Pointer, width: Int) -> None:
        def read(i: Int, j: Int, lanes: Lanes) -> Var:
            return self.matrices[name].along_row(j, i, lanes)

        pack_transposed(
            self.k,
            lambda i, j: into + (i * self.key_stride + j),
            read,
            width,
            self.keys,
            self.lanes,
        )

    def _product_over_keys(
        self, rows: Int, visible: Span, depth: Int, a: Any, b: Pointer, c: Pointer
    ) -> None:
        tile = Tile.best(self.k, self.kind, BAND, self.key_count)
        operands = (
            (a[0], a[1], 1),
            (b + visible.start, self.key_stride),
            (c + visible.start, self.key_stride),
        )
        block_product(tile, (rows, visible.length, depth), self.key_count, *operands)

    def _sum_over_keys(
        self, like: str, rows: Int, visible: Span, a: Pointer, b: Pointer, c: Pointer
    ) -> None:
        scores = a + visible.start, self.key_stride, 1
        self._product_over_width(
            like, rows, visible.length, scores, b + visible.start * self.padded[like], c
        )

    def _sum_over_queries(
        self, like: str, rows: Int, visible: Span, a: Pointer, b: Pointer, c: Pointer
    ) -> None:
        scores = a + visible.start, 1, self.key_stride
        self._product_over_width(
            like, visible.length, rows, scores, b, c + visible.start * self.padded[like], True
        )

    def _product_over_width(
        self,
        like: str,
        rows: Int,
        depth: Int,
        a: Any,
        b: Pointer,
        c: Pointer,
        accumulate: bool = False,
    ) -> None:
        width, step = self.widths[like], self.padded[like]
        tile = Tile.best(self.k, self.kind, BAND, width)
        block_product(
            tile, (rows, self.k.size(width), depth), width, a, (b, step), (c, step), accumulate
        )

    def _vectors(self, visible: Span) -> Iterator[tuple[Int, Lanes]]:
        """Loop over visible keys. Scratch rows are padded, so only mask loads need the lanes."""
        for j in self.k.loop(visible.stop, start=visible.start, step=self.lanes):
            yield j, self.k.lanes_from(j, self.keys, self.lanes)

    def _exponentials(self, row: Pointer, query: Int, visible: Span, *, drops: bool) -> Var:
        """Turn a row of scores into unnormalised weights, and return the inverse of their sum."""
        k, unmasked = self.k, Lanes(self.lanes)
        largest = Mutable(k.constant(-math.inf, self.kind, self.lanes))
        for j, lanes in self._vectors(visible):
            score = (row + j).load(unmasked)
            if "mask" in self.matrices:
                mask = self.matrices["mask"].along_row(query, j, lanes)
                hidden = k.constant(-math.inf, self.kind)
                score += where(mask, 0, hidden) if mask.kind == BOOL else mask.to(self.kind)
            if self.causal:
                lanes = lanes.within(k.vector(range(self.lanes), I32) <= k.index(query - j).to(I32))
            if lanes.mask is not None:
                score = where(lanes.mask, score, -math.inf)
            (row + j).store(score, unmasked)
            largest.value = where(score > largest.value, score, largest.value)
        shift = softmax_shift(largest.value.reduce_lanes(larger))
        total = Mutable(k.constant(0, self.kind, self.lanes))
        for j, lanes in self._vectors(visible):
            weight = exp_of_negative((row + j).load(unmasked) - shift)
            total.value += weight
            (row + j).store(
                weight * self._dropout_scale(query, j, lanes) if drops else weight, unmasked
            )
        denominator = total.value.reduce_lanes(operator.add)
        return where(denominator.equals(0), 0, 1 / denominator)

    def _dropout_scale(self, query: Int, j: Int, lanes: Lanes) -> Any:
        if "keep" not in self.matrices:
            return 1
        keep = self.matrices["keep"].along_row(query, j, lanes)
        return where(keep, self.k.constant(self.keep_scale, self.kind), 0)

    def _softmax_gradient(
        self, weights: Pointer, grads: Pointer, query: Int, visible: Span
    ) -> None:
        """Differentiate one row through dropout and the softmax, in place.

        On entry, `weights` has the scores and `grads` has the gradient of the weights after
        dropout. On exit, `weights` has those weights and `grads` has the scores' gradient.
        """
        k, unmasked = self.k, Lanes(self.lanes)
        inverse = self._exponentials(weights, query, visible, drops=False)
        dot = Mutable(k.constant(0, self.kind, self.lanes))
        for j, lanes in self._vectors(visible):
            weight, grad = (weights + j).load(unmasked) * inverse, (grads + j).load(unmasked)
            grad = grad if lanes.mask is None else where(lanes.mask, grad, 0)
            scale = self._dropout_scale(query, j, lanes)
            dot.value = fma(weight, grad * scale, dot.value)
            (grads + j).store(grad * scale, unmasked)
            # The sign marks the dropped weights, which saves drawing the dropout mask again.
            (weights + j).store(where(scale > 0, weight, -weight), unmasked)
        mean = dot.value.reduce_lanes(operator.add)
        for j, _ in self._vectors(visible):
            weight = (weights + j).load(unmasked)
            (grads + j).store(abs(weight) * ((grads + j).load(unmasked) - mean), unmasked)
            if "keep" in self.matrices:
                (weights + j).store(where(weight < 0, 0, weight * self.keep_scale), unmasked)
        for row in (weights, grads):  # The last tile of the keys' gradients reads past the span.
            (row + visible.stop).store(0, Lanes(8))

    def _copy_scores(self, output: Pointer, row: Pointer, visible: Span) -> None:
        for j, lanes in self.k.vector_loop(self.keys, self.lanes):
            remaining = where(j < visible.start, 0, visible.stop - j)
            (output + j).store((row + j).load(self.k.first_lanes(remaining, self.lanes)), lanes)

    def _output_address(self, y: Value, row: Int, head: Int, heads: Int, like: str) -> Any:
        width = self.k.size(self.widths[like])
        return lambda i, j: self.k.write(y) + (((row + i) * heads + head) * width + j)

    def _unpack(self, address: Any, sums: Pointer, rows: Int, like: str, factor: Any) -> None:
        for i in self.k.loop(rows):
            scale = factor(i)
            for j, lanes in self.k.vector_loop(self.k.size(self.widths[like]), self.lanes):
                address(i, j).store(
                    (sums + (i * self.padded[like] + j)).load(Lanes(self.lanes)) * scale, lanes
                )
