"""The schedule for matrix products.

Each worker computes a rectangle of the result. It packs a block of the right operand that fits the
L2 cache, and multiplies the left operand's rows by that block. The order of each sum is independent
of the rectangles, and thus of the number of threads.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs, rank
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    BITS,
    F64,
    Int,
    Lanes,
    Mutable,
    ceil_div,
    larger,
    round_up,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer
from ortgrad.kernels.codegen.reducers import Accumulator, Sum
from ortgrad.kernels.fuser.element_rules import broadcasts
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.matmul.epilogues import Result, TileEpilogue
from ortgrad.kernels.schedules.matmul.micro_kernel import (
    FMAS_PER_WORK_UNIT,
    MAX_DEPTH,
    Prefetcher,
    Tile,
    multiply_tile,
)
from ortgrad.kernels.schedules.matmul.operands import (
    BAND,
    LeftOperand,
    ProductOperand,
    RightOperand,
)
from ortgrad.kernels.schedules.matmul.skipping import (
    Skips,
    UnwantedRows,
    ZeroRows,
    ZeroSteps,
    is_worth_searching,
)
from ortgrad.kernels.schedules.matrix_views import Block, Matrix
from ortgrad.kernels.symbolic.polynomial import Size, estimate, product
from ortgrad.kernels.symbolic.sizes import Sizes

# Partial results are kept for at most this many rows between blocks of the depth.
_MAX_PARTIAL_ROWS = 11 * BAND
_SEGMENT = 2**14  # A longer depth is split into segments, whose sums are added in float64.
PACKING_COST = 24  # Packing an element takes as long as this many rows or columns of FMAs.


class Product(Schedule):
    """The schedule for Gemm, GemmOnRows and MatMul.

    An optional second output has the sum of each row of the left operand, which is a bias's
    gradient.
    """

    name, rereads = "Product", (0, 1)

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        (a, b, bias, _), y = _operands(node), node.outputs[0]
        if a.dtype not in (DataType.FLOAT, DataType.DOUBLE) or min(rank(a), rank(b)) < 2:
            return False
        *batch, rows, columns = sizes.shape(y)
        left, right = _shapes(sizes, node)
        fits = left[-2:] == [rows, right[-2]] and right[-1] == columns
        fits = fits and all(broadcasts(shape[:-2], batch) for shape in (left, right))
        # With so few rows, packing the right operand would cost more than the product.
        thin = isinstance(rows, int) and rows < 4 and estimate(product(right[-2:])) > 2**12
        return fits and not thin and (bias is None or broadcasts(sizes.shape(bias), sizes.shape(y)))

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        (a, b, bias, wanted), (y, *self.sums) = _operands(node), outputs
        *batch, rows, columns = shape = r.sizes.shape(y)
        self.depth, self.kind = _shapes(r.sizes, node)[0][-1], REGISTERS[dtype(y)]
        self.a = ProductOperand(r, a, batch, _transposes(node)[0], by_row=bool(wanted))
        self.b = ProductOperand(r, b, batch, _transposes(node)[1])
        self.wanted = wanted and r.operand(wanted, [rows, 1], [-1])
        added = bias and r.operand(bias, shape, [-1])
        scales = attribute(node, "alpha", 1), attribute(node, "beta", 1)
        self.result = Result(y, product(batch), rows, columns, *scales, added)
        self.operands = [self.a.expression, self.b.expression, *filter(None, [added, self.wanted])]

    def can_fuse(self, members: Sequence[Member]) -> bool:
        reduces = any(member.reducer for member in members)
        return not (self.wanted and reduces) and self.result.can_fuse(members)

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        Writer(self, k, members, needed).write()


def _operands(node: Node) -> list[Any]:
    """Return the two matrices, the bias, and the mask of the rows to compute."""
    a, b, third, fourth = inputs(node, 4)
    return [a, b, fourth, third] if node.op_type == "GemmOnRows" else [a, b, third, None]


def _transposes(node: Node) -> tuple[bool, bool]:
    return attribute(node, "transA"), attribute(node, "transB") or attribute(node, "flipped")


def _shapes(sizes: Sizes, node: Node) -> list[list[Size]]:
    pairs = zip(inputs(node, 2), _transposes(node), strict=True)
    return [sizes.shape(x)[:: -1 if flipped else 1] for x, flipped in pairs]


def _is_large(count: Size) -> bool:
    """Return whether a tensor with this many elements is worth prefetching."""
    return estimate(count) >= 2**15


class Writer:
    """Emits the loops of a `Product`."""

    def __init__(self, p: Product, k: Kernel, members: Sequence[Member], needed: Container[Value]):
        self.p, self.k, result = p, k, p.result
        self.rows, self.columns, self.depth = map(k.size, (result.rows, result.columns, p.depth))
        self.tile = tile = Tile.best(k, p.kind, result.rows, result.columns)
        self.a, self.b = LeftOperand(k, p.a, tile), RightOperand(k, p.b, tile, result.rows)
        self.epilogue = TileEpilogue(k, result, tile, members, needed)
        cache = k.processor.cache_bytes
        max_depth = cache // (512 if self.a.in_place else 1024)
        # A deep product is split into blocks along its depth, and keeps partial results.
        self.is_deep = not isinstance(self.depth, int) or self.depth > max_depth
        self.is_long = self.depth > _SEGMENT
        step = max_depth if self.a.in_place else MAX_DEPTH
        self.block_depth = larger(smaller(self.depth, step), 1) if self.is_deep else self.depth
        self.packed_depth = round_up(self.block_depth, tile.lanes)
        panels = larger(cache * 8 // BITS[p.kind] // tile.columns // self.packed_depth, 1)
        panels = smaller(
            smaller(panels, 8 if self.is_deep else 16), ceil_div(self.columns, tile.columns)
        )
        self.block_width = larger(panels, 1) * tile.columns
        self.skips = Skips(k, self.a, self.b, (self.rows, self.columns, self.depth))

    def write(self) -> None:
        k, tile, batch = self.k, self.tile, self.k.size(self.p.result.batch)
        grain = tile.rows if self.epilogue.run is None else larger(self.epilogue.run, 1)
        row_units, column_units = ceil_div(self.rows, grain), ceil_div(self.columns, tile.columns)
        work = batch * self.rows * self.columns * (self.depth + 16) // FMAS_PER_WORK_UNIT
        workers = k.workers(batch * row_units * column_units, work)
        self.skips = skips = self._skips()
        memory, arrays = k.shared_scratch(self.p.kind, skips.scratch_size, workers, *self.lengths())
        self.rows, self.depth = skips.find(memory, batch)
        row_units = ceil_div(self.rows, grain)
        row_parts, column_parts = self._grid(
            ceil_div(workers, larger(batch, 1)), row_units, grain, column_units
        )
        for worker in k.parallel(workers):
            self.use(arrays(worker))
            first, last = portion(batch * row_parts * column_parts, worker, workers)
            for part in k.loop(last, start=first):
                top, bottom = (
                    n * grain
                    for n in portion(row_units, part // column_parts % row_parts, row_parts)
                )
                left, right = (
                    n * tile.columns
                    for n in portion(column_units, part % column_parts, column_parts)
                )
                sizes = smaller(bottom, self.rows) - top, smaller(right, self.columns) - left
                item = part // (row_parts * column_parts)
                self.first_row = item * self.rows
                for operand in (self.a, self.b):
                    operand.matrix.move({0: item})
                self.rectangle(Block(top, left, *sizes))
        skips.finish(self.epilogue)

    def lengths(self) -> list[Int]:
        """Return the lengths of each worker's scratch arrays, in the order that `use` expects."""
        tile, height = self.tile, round_up(smaller(self.rows, _MAX_PARTIAL_ROWS), BAND)
        return [
            0 if self.b.in_place else self.block_width * self.packed_depth,
            self.a.scratch_size(self.packed_depth),
            height * self.block_width if self.is_deep else tile.rows * tile.columns,
            where(self.is_long, 2 * height * self.block_width, 0),
            *[2 * height * len(self.p.sums)] * 2,
            *[2 * self.block_width] * 2 * len(self.epilogue.reducers),
        ]

    def use(self, arrays: Sequence[Pointer]) -> None:
        self.packed_b, self.packed_a, self.partial, self.totals, high, low, *self.states = arrays
        total = Sum(self.p.kind)
        self.sums = Accumulator(total, [high, low][: len(total.start)])

    def _skips(self) -> Skips:
        p, result = self.p, self.p.result
        parts = self.k, self.a, self.b, (self.rows, self.columns, self.depth)
        if p.wanted:
            return UnwantedRows(*parts, Matrix(self.k, p.wanted, [result.rows, 1], (0, 1)))
        if result.batch != 1 or self.epilogue.reducers:
            return Skips(*parts)
        if self.a.by_row:
            is_worthwhile = not p.sums and is_worth_searching(result.rows, result.columns, p.depth)
            return (ZeroRows if is_worthwhile else Skips)(*parts)
        packed = self.b.by_row and not self.a.in_place and not self.b.in_place
        if packed and is_worth_searching(p.depth, result.rows, result.columns):
            return ZeroSteps(*parts, sums_left=bool(p.sums))
        return Skips(*parts)

    def _grid(self, parts: Int, row_units: Int, grain: Int, column_units: Int) -> tuple[Any, Any]:
        """Return how many ways to split the rows and the columns, to minimise the slowest part."""
        if isinstance(parts, int):
            return 1, 1
        k = self.k
        best, best_time = Mutable(k.index(1)), Mutable(k.index(2**62))
        for column_parts in k.loop(parts + 1, start=1):
            height = ceil_div(row_units, parts // column_parts) * grain
            width = ceil_div(column_units, column_parts) * self.tile.columns
            time = (height + PACKING_COST) * (width + PACKING_COST // (1 + self.a.in_place))
            with k.when(time < best_time.value):
                best.value, best_time.value = column_parts, time
        return parts // best.value, best.value

    def rectangle(self, area: Block) -> None:
        """Compute one rectangle of the result. Its rows count from `first_row`."""
        k = self.k
        # A product without columns still has row sums, so it gets one empty block.
        stop = larger(area.right, 1) if self.p.sums else area.right
        for left in k.loop(stop, start=area.left, step=self.block_width):
            block = area._replace(left=left, width=smaller(area.right - left, self.block_width))
            ahead = [] if self.is_deep else self._prepare_right(block, 0, self.depth, area.right)
            for run in self.epilogue.runs(block, self.states, self.first_row):
                step = larger(run.height, 1)
                if self.is_deep or self.p.sums:
                    step = round_up(ceil_div(step, ceil_div(step, _MAX_PARTIAL_ROWS)), BAND)
                for top in k.loop(run.bottom, start=run.top, step=step):
                    part = run._replace(top=top, height=smaller(run.bottom - top, step))
                    self._block(part, ahead, area.right)

    def _block(self, block: Block, ahead: list[Prefetcher], right: Int) -> None:
        for start in self.k.loop(larger(self.depth, 1), step=self.block_depth):
            depth = smaller(self.depth - start, self.block_depth)
            if isinstance(self.depth, int) and self.depth % self.block_depth == 0:
                depth = self.block_depth
            if self.is_deep:
                ahead = self._prepare_right(block, start, depth, right)
            for top in self.k.loop(block.bottom, start=block.top, step=BAND):
                band = Block(top, start, smaller(block.bottom - top, BAND), depth)
                self.a.prepare(self.packed_a, self.packed_depth, band)
                for total in self.p.sums:
                    with self.k.when(self.k.index(block.left).equals(0)):
                        self._sum_rows(total, band, top - block.top)
                self._band(block, band, ahead + self._left_prefetchers(block, band))

    def _band(self, block: Block, band: Block, ahead: list[Prefetcher]) -> None:
        k, tile, is_last = self.k, self.tile, self._is_last(band)
        order = self.a.matrix.row_order
        for i in k.loop(band.height, step=tile.rows):
            a = self.a.tile_rows(i, aligned=self.epilogue.run is None)
            row, count = self.first_row + band.top + i, smaller(band.height - i, tile.rows)
            for j in k.loop(block.width, step=tile.columns):
                at = (band.top - block.top + i) * self.block_width + j * tile.rows
                sums, prefetchers = self.partial + (at if self.is_deep else 0), ahead
                if _is_large(self.p.result.total):
                    prefetchers = ahead + self.epilogue.prefetchers(
                        order(row), block.left + j, where(is_last, count, 0)
                    )
                operands = band.width, a, self.b.panel(j), (sums, tile.columns)
                for vectors in tile.widths(k, block.width - j, self.p.result.columns):
                    multiply_tile(tile, vectors, *operands, band.left % _SEGMENT > 0, prefetchers)
                if self.is_long is not False:
                    self._add_segment(band, sums, self.totals.of(F64) + at)
                with k.when(is_last):
                    position = Block(row, block.left + j, count, block.width - j)
                    self.epilogue.write(sums, position, j, order)
                    self.skips.after_tile(sums, position)

    def _add_segment(self, band: Block, sums: Pointer, totals: Pointer) -> None:
        """If the band ends a segment, add its sums to the totals, and copy the totals back."""
        k, lanes = self.k, Lanes(self.tile.lanes)
        ends = k.index(band.right % _SEGMENT).equals(0) | self._is_last(band)
        with k.when(ends & self.is_long):
            for n in k.loop(self.tile.rows * self.tile.columns, step=lanes.width):
                before = where(band.left >= _SEGMENT, (totals + n).load(lanes), 0)
                total = before + (sums + n).load(lanes).to(F64)
                (totals + n).store(total, lanes)
                (sums + n).store(total.to(self.p.kind), lanes)

    def _is_last(self, band: Block) -> Any:
        return band.left + self.block_depth >= self.depth

    def _prepare_right(self, block: Block, start: Int, depth: Int, right: Int) -> list[Prefetcher]:
        """Pack one block of the right operand, and return the prefetchers for the next block."""
        self.b.prepare(
            self.packed_b, self.packed_depth, Block(start, block.left, depth, block.width)
        )
        if not _is_large(self.p.depth * self.p.result.columns):
            return []
        deeper = start + self.block_depth < self.depth
        top = where(deeper, start + self.block_depth, 0)
        left = where(deeper, block.left, block.left + self.block_width)
        sizes = smaller(self.depth - top, self.block_depth), smaller(right - left, self.block_width)
        following = Block(top, left, sizes[0], larger(sizes[1], 0))
        return self.b.matrix.prefetchers(following, self.b.by_row, 2)

    def _left_prefetchers(self, block: Block, band: Block) -> list[Prefetcher]:
        """Return the prefetchers for the next band, which may be in the next depth block."""
        if not _is_large(self.p.result.rows * self.p.depth):
            return []
        lower = band.top + BAND < block.bottom
        top = where(lower, band.top + BAND, block.top)
        left = where(lower, band.left, where(self._is_last(band), 0, band.left + self.block_depth))
        sizes = smaller(block.bottom - top, BAND), smaller(self.depth - left, self.block_depth)
        panels = self.block_width // self.tile.columns if isinstance(self.block_width, int) else 4
        rate = ceil_div(self.tile.rows, max(panels // 2, 2))
        return self.a.matrix.prefetchers(Block(top, left, *sizes), self.a.by_row, rate)

    def _sum_rows(self, total: Value, band: Block, at: Int) -> None:
        k, lanes, reducer = self.k, Lanes(self.tile.lanes), self.sums.reducer
        read = band.reader(self.a.matrix.along_column)
        for i in k.loop(band.height, step=lanes.width):
            active = k.first_lanes(band.height - i, lanes.width)
            with k.when(k.index(band.left).equals(0)):
                self.sums.clear(at + i, lanes)
            state = reducer.fold(
                self.sums.get(at + i, lanes),
                ([read(i, step, active)] for step in k.loop(band.width)),
                reducer.add,
            )
            self.sums.put(at + i, lanes, state)
            with k.when(self._is_last(band)):
                (k.write(total) + (band.top + i)).store(reducer.results(k, state)[0], active)
