"""A linear layer fused with cross-entropy and their gradients, computed in chunks of live rows.

A chunk's logits are stored as [class, row], so that the lanes run along the rows. The classes are
split into blocks. One pass over the blocks finds each row's softmax, and a second finds the
gradients.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.codegen.elementary import exp_of_negative, log, softmax_shift
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    F64,
    I64,
    SCALAR,
    Int,
    Lanes,
    Mutable,
    Var,
    ceil_div,
    round_up,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.live_rows import LiveRows
from ortgrad.kernels.schedules.matmul.micro_kernel import (
    ANY_WIDTH,
    FMAS_PER_WORK_UNIT,
    Prefetcher,
    Tile,
    block_product,
)
from ortgrad.kernels.schedules.matmul.operands import ProductOperand
from ortgrad.kernels.schedules.matrix_views import Block, Matrix, pack, pack_transposed
from ortgrad.kernels.schedules.scratch import even_block_length, fill, padded_stride
from ortgrad.kernels.symbolic.sizes import Sizes

# The rows in a chunk and the classes in a block. Both are multiples of all tile heights and vector
# widths.
_CHUNK, _BLOCK = 240, 96
_MAX_PARTS = 16  # Blocks are grouped into parts, each with its own partial gradient of the input.
_DEPTH = 512  # This much of a product's depth stays in the cache.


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
        self.w, self.rows = ProductOperand(r, w, [], False), r.sizes.shape(x)[0]
        tensors = {"x": x, "classes": classes, "weights": weights, "bias": bias, "logits": logits}
        self.shapes = {n: [1, *r.sizes.shape(y)][-2:] for n, y in tensors.items() if y is not None}
        self.inputs = {n: r.operand(tensors[n], shape, [-1]) for n, shape in self.shapes.items()}
        self.operands = [self.w.expression, *self.inputs.values()]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        _Writer(self, k, needed).write()


class _Writer:
    def __init__(self, head: LinearCrossEntropy, k: Kernel, needed: Any) -> None:
        self.k, self.head, self.kind = k, head, head.kind
        self.lanes, self.unmasked = (lanes := k.processor.lanes(head.kind)), Lanes(lanes)
        self.inputs = {n: Matrix(k, x, head.shapes[n], (0, 1)) for n, x in head.inputs.items()}
        self.w, (self.classes, self.width) = head.w.matrix(k), map(k.size, head.w.shape[1:])
        self.losses = k.write(head.losses) if head.losses in needed else None
        self.dx, self.dw, self.db = (
            k.write(head.gradients[i]) if head.gradients.get(i) in needed else None
            for i in range(3)
        )
        self.blocks = ceil_div(self.classes, _BLOCK)
        self.parts = min(self.blocks, _MAX_PARTS)
        self.x_stride = padded_stride(self.width, self.kind)
        self.chunk_stride = padded_stride(_CHUNK, self.kind)
        self.logits_tile = Tile.best(k, self.kind, _BLOCK, _CHUNK)
        self.gradient_tile = Tile.best(k, self.kind, _BLOCK, self.width)

    def write(self) -> None:
        k, rows, per_row = self.k, self.k.size(self.head.rows), self.classes * self.width
        products = ("logits" not in self.inputs) + bool(self.dx) + bool(self.dw)
        self.has_gradients = bool(self.dx or self.dw or self.db)
        self.workers = k.workers(self.parts, rows * per_row // FMAS_PER_WORK_UNIT)
        lengths = [
            self.blocks * _BLOCK * self.chunk_stride if self.has_gradients else 0,
            *[self.blocks * self.chunk_stride] * 2,
            self.x_stride * self.chunk_stride, _CHUNK * self.x_stride,
            self.parts * _CHUNK * self.x_stride * bool(self.dx),
            *[2 * self.chunk_stride] * 4,
            LiveRows.scratch_size(rows),
        ]  # fmt: skip
        private = _BLOCK * self.x_stride, _BLOCK * max(self.x_stride, self.chunk_stride)
        memory, self.arrays = k.shared_scratch(self.kind, sum(lengths), self.workers, *private)
        arrays = [memory + sum(lengths[:i]) for i in range(len(lengths))]
        self.exponentials, self.largest, self.totals, self.x_transposed, self.x, self.partial = (
            arrays[:6]
        )
        self.labels, (self.weights, self.label_logits, self.scales) = (
            arrays[6].of(I64),
            arrays[7:10],
        )
        self.live = live = LiveRows(k, arrays[10], rows, self._is_live, 0)
        k.tally(products * rows * per_row, products * (rows - live.count) * per_row)
        self._clear_dead_rows(rows)
        for name in ("x", "classes", "weights", "logits"):
            if name in self.inputs:
                self.inputs[name].row_order = live
        self.w.move({0: 0})
        step = even_block_length(live.count, _CHUNK, self.lanes)
        # Without live rows, one empty chunk still clears the weight's gradient.
        for top in k.loop(where(live.count > 0, live.count, 1), step=step):
            self.top, self.count = top, smaller(live.count - top, step)
            self._gather_rows()
            for _, first, last, arrays in self._parts():
                for block in k.loop(last, start=first):
                    self._exponentiate(block, *arrays)
            self._normalise()
            if self.has_gradients:
                self._gradients()

    def _is_live(self, row: Int) -> Var:
        label = self.inputs["classes"].along_row(row, 0, SCALAR)
        self.k.fail_if((label < -self.classes) | (label >= self.classes))
        return self.inputs["weights"].along_row(row, 0, SCALAR).differs(0)

    def _clear_dead_rows(self, rows: Int) -> None:
        for i in self.k.loop(rows, start=self.live.count):
            if self.losses:
                self.losses[self.live(i)] = 0
            for j, active in self.k.vector_loop(self.width, self.lanes) if self.dx else ():
                (self.dx + (self.live(i) * self.width + j)).store(0, active)

    def _gather_rows(self) -> None:
        k, x = self.k, Block(self.top, 0, self.count, self.width).reader(self.inputs["x"].along_row)
        fill(k, self.weights, self.chunk_stride, self.lanes)
        for i in k.loop(self.count):
            label = self.inputs["classes"].along_row(self.top + i, 0, SCALAR)
            self.labels[i] = where(label < 0, label + self.classes, label)
            self.weights[i] = self.inputs["weights"].along_row(self.top + i, 0, SCALAR)
        if self.dw:
            pack(
                k,
                lambda i, j: self.x + (i * self.x_stride + j),
                x,
                self.count,
                self.width,
                self.lanes,
            )
        if "logits" not in self.inputs:
            self._store_transposed(self.x_transposed, x, self.width)

    def _store_transposed(self, into: Pointer, read: Any, length: Int) -> None:
        """Store the chunk's rows as columns."""

        def address(i: Int, j: Int) -> Pointer:
            return into + (i * self.chunk_stride + j)

        pack_transposed(
            self.k, address, lambda i, j, lanes: read(j, i, lanes), length, self.count, self.lanes
        )

    def _parts(self) -> Iterator[tuple[Int, Int, Int, list[Pointer]]]:
        """Loop over the parts in parallel. Yield each with its blocks and its worker's arrays."""
        for worker in self.k.parallel(self.workers):
            first, last = portion(self.parts, worker, self.workers)
            for part in self.k.loop(last, start=first):
                yield part, *portion(self.blocks, part, self.parts), self.arrays(worker)

    def _block(self, block: Int) -> Block:
        return Block(block * _BLOCK, 0, smaller(self.classes - block * _BLOCK, _BLOCK), self.width)

    def _pack_weights(self, block: Int, into: Pointer) -> list[Prefetcher]:
        """Pack a block of the weight, and return the prefetchers for the next block."""
        classes, by_row = self._block(block), self.head.w.by_row
        read = classes.reader(self.w.along_row if by_row else self.w.along_column)
        (pack if by_row else pack_transposed)(
            self.k, lambda i, j: into + (i * self.x_stride + j), read, *classes[2:], self.lanes
        )
        # Tiles read these padding rows.
        for i in self.k.loop(round_up(classes.height, 24), start=classes.height):
            fill(self.k, into + i * self.x_stride, self.width, self.lanes)
        return self.w.prefetchers(self._block(smaller(block + 1, self.blocks - 1)), by_row, 2)

    def _exponentiate(self, block: Int, w: Pointer, scores: Pointer) -> None:
        """Store a block's exponentials, shifted by the block's largest logit, and their total."""
        k, classes, unmasked = self.k, self._block(block), self.unmasked
        exponentials = (
            self.exponentials + classes.top * self.chunk_stride if self.has_gradients else scores
        )
        if "logits" in self.inputs:
            self._store_transposed(
                scores,
                Block(self.top, classes.top, 0, 0).reader(self.inputs["logits"].along_row),
                classes.height,
            )
        else:
            prefetchers = self._pack_weights(block, w)
            if self.has_gradients:
                prefetchers.append(
                    Prefetcher(exponentials, self.chunk_stride, _BLOCK, self.count, 2)
                )
            step = even_block_length(self.width, _DEPTH, 1)
            for start in k.loop(self.width, step=step):
                sizes = classes.height, self.count, smaller(self.width - start, step)
                operands = (
                    (w + start, self.x_stride, 1),
                    (self.x_transposed + start * self.chunk_stride, self.chunk_stride),
                )
                block_product(
                    self.logits_tile,
                    sizes,
                    ANY_WIDTH,
                    *operands,
                    (scores, self.chunk_stride),
                    start > 0,
                    prefetchers,
                )
        biased = "bias" in self.inputs and "logits" not in self.inputs
        for i in k.loop(classes.height) if biased else ():
            bias = self.inputs["bias"].along_row(0, classes.top + i, SCALAR)
            for j in k.loop(self.count, step=self.lanes):
                address = scores + (i * self.chunk_stride + j)
                address.store(address.load(unmasked) + bias, unmasked)
        for i, label in self._labels_in(classes):
            self.label_logits[i] = scores[label * self.chunk_stride + i]
        for j in k.loop(self.count, step=self.lanes):
            largest = Mutable(k.constant(-math.inf, self.kind, self.lanes))
            for i in k.loop(classes.height):
                score = (scores + (i * self.chunk_stride + j)).load(unmasked)
                largest.value = where(score > largest.value, score, largest.value)
            shift, total = (
                softmax_shift(largest.value),
                Mutable(k.constant(0, self.kind, self.lanes)),
            )
            for i in k.loop(classes.height):
                weight = exp_of_negative(
                    (scores + (i * self.chunk_stride + j)).load(unmasked) - shift
                )
                (exponentials + (i * self.chunk_stride + j)).store(weight, unmasked)
                total.value += weight
            (self.largest + (block * self.chunk_stride + j)).store(largest.value, unmasked)
            (self.totals + (block * self.chunk_stride + j)).store(total.value, unmasked)

    def _labels_in(self, block: Block) -> Iterator[tuple[Int, Int]]:
        """Yield each row whose label is in the block, with the label's position in the block."""
        for i in self.k.loop(self.count):
            label = self.labels[i] - block.top
            with self.k.when((label >= 0) & (label < block.height)):
                yield i, label

    def _normalise(self) -> None:
        """Compute the losses, and replace each block's `largest` by exp(largest - row maximum)."""
        k, unmasked = self.k, self.unmasked
        for vector in k.parallel_loop(
            ceil_div(self.count, self.lanes), self.count * self.blocks * 4
        ):
            j, row_max = vector * self.lanes, Mutable(k.constant(-math.inf, self.kind, self.lanes))
            for block in k.loop(self.blocks):
                block_max = (self.largest + (block * self.chunk_stride + j)).load(unmasked)
                row_max.value = where(block_max > row_max.value, block_max, row_max.value)
            total = Mutable(k.constant(0, F64, self.lanes))
            for block in k.loop(self.blocks):
                at = block * self.chunk_stride + j
                factor = exp_of_negative((self.largest + at).load(unmasked) - row_max.value)
                (self.largest + at).store(factor, unmasked)
                total.value += (factor * (self.totals + at).load(unmasked)).to(F64)
            weights, denominator = (self.weights + j).load(unmasked), total.value.to(self.kind)
            (self.scales + j).store(weights / denominator, unmasked)
            loss = (
                row_max.value - (self.label_logits + j).load(unmasked) + log(denominator)
            ) * weights
            (self.label_logits + j).store(loss, unmasked)
        if self.losses:
            for i in k.loop(self.count):
                self.losses[self.live(self.top + i)] = self.label_logits[i]

    def _gradients(self) -> None:
        k, unmasked, per_part = self.k, self.unmasked, _CHUNK * self.x_stride
        for part, first, last, (w, sums) in self._parts():
            for block in k.loop(last, start=first):
                classes, d_logits = self._block(block), self._logits_gradient(block)
                prefetchers = [
                    Prefetcher(
                        d_logits + _BLOCK * self.chunk_stride,
                        self.chunk_stride,
                        _BLOCK,
                        self.count,
                        2,
                    )
                ]
                if self.dw:
                    self._weight_gradient(classes, d_logits, sums, prefetchers)
                if self.dx:
                    prefetchers = self._pack_weights(block, w) + prefetchers * (not self.dw)
                    operands = (
                        (d_logits, 1, self.chunk_stride),
                        (w, self.x_stride),
                        (self.partial + part * per_part, self.x_stride),
                    )
                    sizes = self.count, self.width, classes.height
                    block_product(
                        self.gradient_tile, sizes, self.width, *operands, block > first, prefetchers
                    )
        for i in (
            k.parallel_loop(self.count, self.count * self.parts * self.width) if self.dx else ()
        ):
            for j, active in k.vector_loop(self.width, self.lanes):
                at = self.partial + (i * self.x_stride + j)
                parts = [(at + part * per_part).load(unmasked) for part in range(self.parts)]
                (self.dx + (self.live(self.top + i) * self.width + j)).store(
                    sum(parts[1:], parts[0]), active
                )

    def _logits_gradient(self, block: Int) -> Pointer:
        """Turn a block's exponentials into its logits' gradient, and sum that for the bias."""
        k, classes, unmasked = self.k, self._block(block), self.unmasked
        d_logits = self.exponentials + classes.top * self.chunk_stride
        for j in k.loop(self.count, step=self.lanes):
            factor = (self.largest + (block * self.chunk_stride + j)).load(unmasked) * (
                self.scales + j
            ).load(unmasked)
            for i in k.loop(classes.height):
                address = d_logits + (i * self.chunk_stride + j)
                address.store(address.load(unmasked) * factor, unmasked)
        for i, label in self._labels_in(classes):
            d_logits[label * self.chunk_stride + i] -= self.weights[i]
        # Tiles read these padding rows.
        for i in k.loop(round_up(classes.height, 24), start=classes.height):
            fill(k, d_logits + i * self.chunk_stride, self.count, self.lanes)
        for i in k.loop(classes.height) if self.db else ():
            total = Mutable(k.constant(0, self.kind, self.lanes))
            for j, active in k.vector_loop(self.count, self.lanes):
                total.value += (d_logits + (i * self.chunk_stride + j)).load(active)
            self._accumulate(
                self.db + (classes.top + i), total.value.reduce_lanes(operator.add), SCALAR
            )
        return d_logits

    def _weight_gradient(
        self, classes: Block, d_logits: Pointer, sums: Pointer, prefetchers: list[Prefetcher]
    ) -> None:
        k, dw = self.k, self.dw + classes.top * self.width
        operands = (d_logits, self.chunk_stride, 1), (self.x, self.x_stride), (sums, self.x_stride)
        prefetchers = [*prefetchers, Prefetcher(dw, self.width, classes.height, self.width, 2)]
        block_product(
            self.gradient_tile,
            (classes.height, self.width, self.count),
            self.width,
            *operands,
            False,
            prefetchers,
        )
        for i in k.loop(classes.height):
            for j, active in k.vector_loop(self.width, self.lanes):
                self._accumulate(
                    dw + (i * self.width + j),
                    (sums + (i * self.x_stride + j)).load(self.unmasked),
                    active,
                )

    def _accumulate(self, address: Pointer, part: Var, lanes: Lanes) -> None:
        """Add this chunk's contribution to those of the earlier chunks."""
        address.store(where(self.top > 0, address.load(lanes), 0) + part, lanes)
