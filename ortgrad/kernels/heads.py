"""A linear head with its cross-entropy and their gradients, a chunk of the live rows at a time.

A chunk's logits are held as [class, row], so that the lanes run along the rows. The classes go in
blocks. One sweep over them finds each row's softmax, and a second finds the gradients.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.conv.panels import even_blocks, fill, staggered
from ortgrad.kernels.elementary import exp_of_negative, log
from ortgrad.kernels.factors import Factor
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import (
    F64,
    I64,
    SCALAR,
    Cell,
    Int,
    Lanes,
    Var,
    ceil_div,
    least,
    round_up,
    where,
)
from ortgrad.kernels.live_rows import LiveRows
from ortgrad.kernels.matrices import Block, Matrix, pack, pack_turned
from ortgrad.kernels.members import Member, Operands, Schedule
from ortgrad.kernels.memory import REGISTERS, Pointer
from ortgrad.kernels.polynomial import variable
from ortgrad.kernels.sizes import Sizes
from ortgrad.kernels.tiles import MULTIPLICATIONS_PER_ELEMENT, Stream, Tile, block_product

_CHUNK, _BLOCK = 240, 96  # Rows and classes: whole tiles of any height, and whole vectors.
_MOST_PARTS = 16  # Runs of blocks, each with its own part of the rows' gradient.
_DEPTH = 512  # So much of a product's depth stays in the cache.
_ANY = variable(0)


class LinearCrossEntropy(Schedule):
    name, rereads = "LinearCrossEntropy", (1,)

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        w = inputs(node)[1]
        return w.dtype in (DataType.FLOAT, DataType.DOUBLE) and all(
            isinstance(n, int) and n for n in sizes.shape(w)
        )

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        x, w, classes, weights, bias, logits = inputs(node, 6)
        self.losses, self.kind = outputs[0], REGISTERS[dtype(x)]
        self.gradients = dict(zip(attribute(node, "gradients"), outputs[1:], strict=True))
        self.w, self.rows = Factor(r, w, [], False), r.sizes.shape(x)[0]
        given = {"x": x, "classes": classes, "weights": weights, "bias": bias, "logits": logits}
        self.shapes = {n: [1, *r.sizes.shape(y)][-2:] for n, y in given.items() if y is not None}
        self.given = {n: r.operand(given[n], shape, [-1]) for n, shape in self.shapes.items()}
        self.operands = [self.w.expression, *self.given.values()]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        _Writer(self, k, needed).write()


class _Writer:
    def __init__(self, head: LinearCrossEntropy, k: Kernel, needed: Any) -> None:
        self.k, self.head, self.kind = k, head, head.kind
        self.lanes, self.whole = (lanes := k.processor.lanes(head.kind)), Lanes(lanes)
        self.given = {n: Matrix(k, x, head.shapes[n], (0, 1)) for n, x in head.given.items()}
        self.w, (self.classes, self.width) = head.w.matrix(k), map(k.size, head.w.shape[1:])
        self.losses = k.write(head.losses) if head.losses in needed else None
        self.dx, self.dw, self.db = (
            k.write(head.gradients[i]) if head.gradients.get(i) in needed else None
            for i in range(3)
        )
        self.blocks = ceil_div(self.classes, _BLOCK)
        self.parts = min(self.blocks, _MOST_PARTS)
        self.wide = staggered(self.width, self.kind)
        self.tall = staggered(_CHUNK, self.kind)
        self.along_rows = Tile.best(k, self.kind, _BLOCK, _CHUNK)
        self.along_width = Tile.best(k, self.kind, _BLOCK, self.width)

    def write(self) -> None:
        k, rows, each = self.k, self.k.size(self.head.rows), self.classes * self.width
        products = ("logits" not in self.given) + bool(self.dx) + bool(self.dw)
        self.has_gradients = bool(self.dx or self.dw or self.db)
        self.workers = k.workers(self.parts, rows * each // MULTIPLICATIONS_PER_ELEMENT)
        lengths = [
            self.blocks * _BLOCK * self.tall if self.has_gradients else 0,
            *[self.blocks * self.tall] * 2,
            self.wide * self.tall, _CHUNK * self.wide,
            self.parts * _CHUNK * self.wide * bool(self.dx),
            *[2 * self.tall] * 4,
            LiveRows.room(rows),
        ]  # fmt: skip
        own = _BLOCK * self.wide, _BLOCK * max(self.wide, self.tall)
        memory, self.arrays = k.shared_scratch(self.kind, sum(lengths), self.workers, *own)
        arrays = [memory + sum(lengths[:i]) for i in range(len(lengths))]
        self.exponentials, self.largest, self.totals, self.turned, self.x, self.partial = arrays[:6]
        self.labels, (self.weights, self.picked, self.scales) = arrays[6].of(I64), arrays[7:10]
        self.live = live = LiveRows(k, arrays[10], rows, self._is_live, 0)
        k.tally(products * rows * each, products * (rows - live.count) * each)
        self._clear_dead_rows(rows)
        for name in ("x", "classes", "weights", "logits"):
            if name in self.given:
                self.given[name].row_order = live
        self.w.move({0: 0})
        step = even_blocks(live.count, _CHUNK, self.lanes)
        # With no live rows, one empty chunk clears the weight's gradient.
        for top in k.loop(where(live.count > 0, live.count, 1), step=step):
            self.top, self.count = top, least(live.count - top, step)
            self._gather_rows()
            for _, first, last, arrays in self._parts():
                for block in k.loop(last, start=first):
                    self._exponentiate(block, *arrays)
            self._normalise()
            if self.has_gradients:
                self._gradients()

    def _is_live(self, row: Int) -> Var:
        label = self.given["classes"].along_row(row, 0, SCALAR)
        self.k.fail_if((label < -self.classes) | (label >= self.classes))
        return self.given["weights"].along_row(row, 0, SCALAR).differs(0)

    def _clear_dead_rows(self, rows: Int) -> None:
        for i in self.k.loop(rows, start=self.live.count):
            if self.losses:
                self.losses[self.live(i)] = 0
            for j, active in self.k.vectors(self.width, self.lanes) if self.dx else ():
                (self.dx + (self.live(i) * self.width + j)).store(0, active)

    def _gather_rows(self) -> None:
        k, x = self.k, Block(self.top, 0, self.count, self.width).reader(self.given["x"].along_row)
        fill(k, self.weights, self.tall, self.lanes)
        for i in k.loop(self.count):
            label = self.given["classes"].along_row(self.top + i, 0, SCALAR)
            self.labels[i] = where(label < 0, label + self.classes, label)
            self.weights[i] = self.given["weights"].along_row(self.top + i, 0, SCALAR)
        if self.dw:
            pack(
                k, lambda i, j: self.x + (i * self.wide + j), x, self.count, self.width, self.lanes
            )
        if "logits" not in self.given:
            self._turn(self.turned, x, self.width)

    def _turn(self, into: Pointer, read: Any, length: Int) -> None:
        """Store the chunk's rows as columns."""

        def place(i: Int, j: Int) -> Pointer:
            return into + (i * self.tall + j)

        pack_turned(
            self.k, place, lambda i, j, lanes: read(j, i, lanes), length, self.count, self.lanes
        )

    def _parts(self) -> Iterator[tuple[Int, Int, Int, list[Pointer]]]:
        """Each part with its blocks, on some thread, and that thread's arrays."""
        for worker in self.k.parallel(self.workers):
            first, last = portion(self.parts, worker, self.workers)
            for part in self.k.loop(last, start=first):
                yield part, *portion(self.blocks, part, self.parts), self.arrays(worker)

    def _block(self, block: Int) -> Block:
        return Block(block * _BLOCK, 0, least(self.classes - block * _BLOCK, _BLOCK), self.width)

    def _pack_weights(self, block: Int, into: Pointer) -> list[Stream]:
        """It returns what fetches the next block."""
        own, by_row = self._block(block), self.head.w.by_row
        read = own.reader(self.w.along_row if by_row else self.w.along_column)
        (pack if by_row else pack_turned)(
            self.k, lambda i, j: into + (i * self.wide + j), read, *own[2:], self.lanes
        )
        for i in self.k.loop(round_up(own.height, 24), start=own.height):  # Tiles read these.
            fill(self.k, into + i * self.wide, self.width, self.lanes)
        return self.w.streams(self._block(least(block + 1, self.blocks - 1)), by_row, 2)

    def _exponentiate(self, block: Int, w: Pointer, scores: Pointer) -> None:
        """Keep a block's exponentials, measured from its own largest logit, and their total."""
        k, own, whole = self.k, self._block(block), self.whole
        kept = self.exponentials + own.top * self.tall if self.has_gradients else scores
        if "logits" in self.given:
            self._turn(
                scores,
                Block(self.top, own.top, 0, 0).reader(self.given["logits"].along_row),
                own.height,
            )
        else:
            ahead = self._pack_weights(block, w)
            if self.has_gradients:
                ahead.append(Stream(kept, self.tall, _BLOCK, self.count, 2))
            step = even_blocks(self.width, _DEPTH, 1)
            for start in k.loop(self.width, step=step):
                sizes = own.height, self.count, least(self.width - start, step)
                operands = (w + start, self.wide, 1), (self.turned + start * self.tall, self.tall)
                block_product(
                    self.along_rows, sizes, _ANY, *operands, (scores, self.tall), start > 0, ahead
                )
        biased = "bias" in self.given and "logits" not in self.given
        for i in k.loop(own.height) if biased else ():
            bias = self.given["bias"].along_row(0, own.top + i, SCALAR)
            for j in k.loop(self.count, step=self.lanes):
                place = scores + (i * self.tall + j)
                place.store(place.load(whole) + bias, whole)
        for i, label in self._labels_in(own):
            self.picked[i] = scores[label * self.tall + i]
        for j in k.loop(self.count, step=self.lanes):
            largest = Cell(k.constant(-math.inf, self.kind, self.lanes))
            for i in k.loop(own.height):
                score = (scores + (i * self.tall + j)).load(whole)
                largest.value = where(score > largest.value, score, largest.value)
            top, total = _finite(largest.value), Cell(k.constant(0, self.kind, self.lanes))
            for i in k.loop(own.height):
                weight = exp_of_negative((scores + (i * self.tall + j)).load(whole) - top)
                (kept + (i * self.tall + j)).store(weight, whole)
                total.value += weight
            (self.largest + (block * self.tall + j)).store(largest.value, whole)
            (self.totals + (block * self.tall + j)).store(total.value, whole)

    def _labels_in(self, block: Block) -> Iterator[tuple[Int, Int]]:
        """The rows whose class is in the block, with its place there."""
        for i in self.k.loop(self.count):
            label = self.labels[i] - block.top
            with self.k.when((label >= 0) & (label < block.height)):
                yield i, label

    def _normalise(self) -> None:
        """Find the losses. Each block's `largest` becomes its factor towards the row's largest."""
        k, whole = self.k, self.whole
        for vector in k.share(ceil_div(self.count, self.lanes), self.count * self.blocks * 4):
            j, top = vector * self.lanes, Cell(k.constant(-math.inf, self.kind, self.lanes))
            for block in k.loop(self.blocks):
                own = (self.largest + (block * self.tall + j)).load(whole)
                top.value = where(own > top.value, own, top.value)
            total = Cell(k.constant(0, F64, self.lanes))
            for block in k.loop(self.blocks):
                at = block * self.tall + j
                factor = exp_of_negative((self.largest + at).load(whole) - top.value)
                (self.largest + at).store(factor, whole)
                total.value += (factor * (self.totals + at).load(whole)).to(F64)
            weights, found = (self.weights + j).load(whole), total.value.to(self.kind)
            (self.scales + j).store(weights / found, whole)
            loss = (top.value - (self.picked + j).load(whole) + log(found)) * weights
            (self.picked + j).store(loss, whole)
        if self.losses:
            for i in k.loop(self.count):
                self.losses[self.live(self.top + i)] = self.picked[i]

    def _gradients(self) -> None:
        k, whole, each = self.k, self.whole, _CHUNK * self.wide
        for part, first, last, (w, sums) in self._parts():
            for block in k.loop(last, start=first):
                own, slopes = self._block(block), self._slopes(block)
                ahead = [Stream(slopes + _BLOCK * self.tall, self.tall, _BLOCK, self.count, 2)]
                if self.dw:
                    self._weight_gradient(own, slopes, sums, ahead)
                if self.dx:
                    ahead = self._pack_weights(block, w) + ahead * (not self.dw)
                    operands = (
                        (slopes, 1, self.tall),
                        (w, self.wide),
                        (self.partial + part * each, self.wide),
                    )
                    sizes = self.count, self.width, own.height
                    block_product(
                        self.along_width, sizes, self.width, *operands, block > first, ahead
                    )
        for i in k.share(self.count, self.count * self.parts * self.width) if self.dx else ():
            for j, active in k.vectors(self.width, self.lanes):
                at = self.partial + (i * self.wide + j)
                parts = [(at + part * each).load(whole) for part in range(self.parts)]
                (self.dx + (self.live(self.top + i) * self.width + j)).store(
                    sum(parts[1:], parts[0]), active
                )

    def _slopes(self, block: Int) -> Pointer:
        """Turn a block's exponentials into its logits' gradient, and sum that for the bias."""
        k, own, whole = self.k, self._block(block), self.whole
        slopes = self.exponentials + own.top * self.tall
        for j in k.loop(self.count, step=self.lanes):
            factor = (self.largest + (block * self.tall + j)).load(whole) * (self.scales + j).load(
                whole
            )
            for i in k.loop(own.height):
                place = slopes + (i * self.tall + j)
                place.store(place.load(whole) * factor, whole)
        for i, label in self._labels_in(own):
            slopes[label * self.tall + i] -= self.weights[i]
        for i in k.loop(round_up(own.height, 24), start=own.height):  # Tiles read these.
            fill(k, slopes + i * self.tall, self.count, self.lanes)
        for i in k.loop(own.height) if self.db else ():
            total = Cell(k.constant(0, self.kind, self.lanes))
            for j, active in k.vectors(self.count, self.lanes):
                total.value += (slopes + (i * self.tall + j)).load(active)
            self._add(self.db + (own.top + i), total.value.across(operator.add), SCALAR)
        return slopes

    def _weight_gradient(
        self, own: Block, slopes: Pointer, sums: Pointer, ahead: list[Stream]
    ) -> None:
        k, dw = self.k, self.dw + own.top * self.width
        operands = (slopes, self.tall, 1), (self.x, self.wide), (sums, self.wide)
        ahead = [*ahead, Stream(dw, self.width, own.height, self.width, 2)]
        block_product(
            self.along_width,
            (own.height, self.width, self.count),
            self.width,
            *operands,
            False,
            ahead,
        )
        for i in k.loop(own.height):
            for j, active in k.vectors(self.width, self.lanes):
                self._add(
                    dw + (i * self.width + j), (sums + (i * self.wide + j)).load(self.whole), active
                )

    def _add(self, place: Pointer, part: Var, lanes: Lanes) -> None:
        """Add a chunk's part to the earlier chunks'."""
        place.store(where(self.top > 0, place.load(lanes), 0) + part, lanes)


def _finite(top: Var) -> Var:
    """A block of classes that are all ruled out gives zeros."""
    return where(top.equals(-math.inf), 0, top)
