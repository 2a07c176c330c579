"""Matrix products.

Each worker has a rectangle of the result. It packs a block of the right operand for the second
level of the cache, and passes the left one's rows over that. No sum depends on the rectangles.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs, rank
from ortgrad.kernels.definitions import broadcasts
from ortgrad.kernels.endings import Result, TileEnding
from ortgrad.kernels.factors import BAND, Factor, Left, Right
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import (
    BITS,
    F64,
    Cell,
    Int,
    Lanes,
    ceil_div,
    least,
    most,
    round_up,
    where,
)
from ortgrad.kernels.matrices import Block, Matrix
from ortgrad.kernels.members import Member, Operands, Schedule
from ortgrad.kernels.memory import REGISTERS, Pointer
from ortgrad.kernels.polynomial import Size, estimate, product
from ortgrad.kernels.reducers import Accumulator, Sum
from ortgrad.kernels.sizes import Sizes
from ortgrad.kernels.skips import Skips, UnwantedRows, ZeroRows, ZeroSteps, is_worth_a_search
from ortgrad.kernels.tiles import MULTIPLICATIONS_PER_ELEMENT, RUN, Stream, Tile, multiply

_MOST_ROWS = 11 * BAND  # Of partial results, while a long sum goes through its blocks.
_STRETCH = 2**14  # Of the depth. The sums of such stretches are added up in float64.
PACKING = 24  # Packing an element takes as long as this many rows or columns of multiplications.


class Product(Schedule):
    """Gemm, GemmOnRows and MatMul.

    A second output sums each row of the left operand: a bias's gradient.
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
        # For so few rows, packing the right operand would cost more than the product.
        thin = isinstance(rows, int) and rows < 4 and estimate(product(right[-2:])) > 2**12
        return fits and not thin and (bias is None or broadcasts(sizes.shape(bias), sizes.shape(y)))

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        (a, b, bias, wanted), (y, *self.sums) = _operands(node), outputs
        *batch, rows, columns = shape = r.sizes.shape(y)
        self.depth, self.kind = _shapes(r.sizes, node)[0][-1], REGISTERS[dtype(y)]
        self.a = Factor(r, a, batch, _flips(node)[0], by_row=bool(wanted))
        self.b = Factor(r, b, batch, _flips(node)[1])
        self.wanted = wanted and r.operand(wanted, [rows, 1], [-1])
        added = bias and r.operand(bias, shape, [-1])
        scales = attribute(node, "alpha", 1), attribute(node, "beta", 1)
        self.result = Result(y, product(batch), rows, columns, *scales, added)
        self.operands = [self.a.expression, self.b.expression, *filter(None, [added, self.wanted])]

    def can_end_with(self, members: Sequence[Member]) -> bool:
        reduces = any(member.reducer for member in members)
        return not (self.wanted and reduces) and self.result.can_end_with(members)

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        Writer(self, k, members, needed).write()


def _operands(node: Node) -> list[Any]:
    """The factors, the bias, and the flags of the rows that are wanted."""
    a, b, third, fourth = inputs(node, 4)
    return [a, b, fourth, third] if node.op_type == "GemmOnRows" else [a, b, third, None]


def _flips(node: Node) -> tuple[bool, bool]:
    return attribute(node, "transA"), attribute(node, "transB") or attribute(node, "flipped")


def _shapes(sizes: Sizes, node: Node) -> list[list[Size]]:
    pairs = zip(inputs(node, 2), _flips(node), strict=True)
    return [sizes.shape(x)[:: -1 if flipped else 1] for x, flipped in pairs]


def _is_large(count: Size) -> bool:
    """Whether so many elements are worth fetching ahead."""
    return estimate(count) >= 2**15


class Writer:
    def __init__(self, p: Product, k: Kernel, members: Sequence[Member], needed: Container[Value]):
        self.p, self.k, result = p, k, p.result
        self.rows, self.columns, self.depth = map(k.size, (result.rows, result.columns, p.depth))
        self.tile = tile = Tile.best(k, p.kind, result.rows, result.columns)
        self.a, self.b = Left(k, p.a, tile), Right(k, p.b, tile, result.rows)
        self.ending = TileEnding(k, result, tile, members, needed)
        cache = k.processor.cache_bytes
        deepest = cache // (512 if self.a.in_place else 1024)
        # A deep product goes through blocks of its depth, and keeps partial results between them.
        self.is_deep = not isinstance(self.depth, int) or self.depth > deepest
        self.is_long = self.depth > _STRETCH
        step = deepest if self.a.in_place else RUN
        self.block_depth = most(least(self.depth, step), 1) if self.is_deep else self.depth
        self.room = round_up(self.block_depth, tile.lanes)
        panels = most(cache * 8 // BITS[p.kind] // tile.columns // self.room, 1)
        panels = least(
            least(panels, 8 if self.is_deep else 16), ceil_div(self.columns, tile.columns)
        )
        self.block_width = most(panels, 1) * tile.columns
        self.skips = Skips(k, self.a, self.b, (self.rows, self.columns, self.depth))

    def write(self) -> None:
        k, tile, batch = self.k, self.tile, self.k.size(self.p.result.batch)
        grain = tile.rows if self.ending.run is None else most(self.ending.run, 1)
        down, across = ceil_div(self.rows, grain), ceil_div(self.columns, tile.columns)
        work = batch * self.rows * self.columns * (self.depth + 16) // MULTIPLICATIONS_PER_ELEMENT
        workers = k.workers(batch * down * across, work)
        self.skips = skips = self._skips()
        memory, arrays = k.shared_scratch(self.p.kind, skips.room, workers, *self.lengths())
        self.rows, self.depth = skips.find(memory, batch)
        down = ceil_div(self.rows, grain)
        tall, wide = self._grid(ceil_div(workers, most(batch, 1)), down, grain, across)
        for worker in k.parallel(workers):
            self.use(arrays(worker))
            first, last = portion(batch * tall * wide, worker, workers)
            for part in k.loop(last, start=first):
                top, bottom = (n * grain for n in portion(down, part // wide % tall, tall))
                left, right = (n * tile.columns for n in portion(across, part % wide, wide))
                sizes = least(bottom, self.rows) - top, least(right, self.columns) - left
                item = part // (tall * wide)
                self.first_row = item * self.rows
                for factor in (self.a, self.b):
                    factor.matrix.move({0: item})
                self.rectangle(Block(top, left, *sizes))
        skips.finish(self.ending)

    def lengths(self) -> list[Int]:
        """Of the arrays that each worker needs."""
        tile, height = self.tile, round_up(least(self.rows, _MOST_ROWS), BAND)
        return [
            0 if self.b.in_place else self.block_width * self.room,
            self.a.room(self.room),
            height * self.block_width if self.is_deep else tile.rows * tile.columns,
            where(self.is_long, 2 * height * self.block_width, 0),
            *[2 * height * len(self.p.sums)] * 2,
            *[2 * self.block_width] * 2 * len(self.ending.reducers),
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
        if result.batch != 1 or self.ending.reducers:
            return Skips(*parts)
        if self.a.by_row:
            worth = not p.sums and is_worth_a_search(result.rows, result.columns, p.depth)
            return (ZeroRows if worth else Skips)(*parts)
        packed = self.b.by_row and not self.a.in_place and not self.b.in_place
        if packed and is_worth_a_search(p.depth, result.rows, result.columns):
            return ZeroSteps(*parts, sums_left=bool(p.sums))
        return Skips(*parts)

    def _grid(self, parts: Int, down: Int, grain: Int, across: Int) -> tuple[Any, Any]:
        """How many ways to cut the rows and the columns, so that the slowest part is quickest."""
        if isinstance(parts, int):
            return 1, 1
        k = self.k
        best, least_time = Cell(k.index(1)), Cell(k.index(2**62))
        for wide in k.loop(parts + 1, start=1):
            height = ceil_div(down, parts // wide) * grain
            width = ceil_div(across, wide) * self.tile.columns
            time = (height + PACKING) * (width + PACKING // (1 + self.a.in_place))
            with k.when(time < least_time.value):
                best.value, least_time.value = wide, time
        return parts // best.value, best.value

    def rectangle(self, whole: Block) -> None:
        """Multiply for a part of the result, whose rows count from `first_row`."""
        k = self.k
        # The sums are due even from a product with no columns, which then has one empty block.
        stop = most(whole.right, 1) if self.p.sums else whole.right
        for left in k.loop(stop, start=whole.left, step=self.block_width):
            block = whole._replace(left=left, width=least(whole.right - left, self.block_width))
            ahead = [] if self.is_deep else self._prepare_right(block, 0, self.depth, whole.right)
            for run in self.ending.runs(block, self.states, self.first_row):
                step = most(run.height, 1)
                if self.is_deep or self.p.sums:
                    step = round_up(ceil_div(step, ceil_div(step, _MOST_ROWS)), BAND)
                for top in k.loop(run.bottom, start=run.top, step=step):
                    part = run._replace(top=top, height=least(run.bottom - top, step))
                    self._block(part, ahead, whole.right)

    def _block(self, block: Block, ahead: list[Stream], right: Int) -> None:
        for start in self.k.loop(most(self.depth, 1), step=self.block_depth):
            depth = least(self.depth - start, self.block_depth)
            if isinstance(self.depth, int) and self.depth % self.block_depth == 0:
                depth = self.block_depth
            if self.is_deep:
                ahead = self._prepare_right(block, start, depth, right)
            for top in self.k.loop(block.bottom, start=block.top, step=BAND):
                band = Block(top, start, least(block.bottom - top, BAND), depth)
                self.a.prepare(self.packed_a, self.room, band)
                for total in self.p.sums:
                    with self.k.when(self.k.index(block.left).equals(0)):
                        self._sum_rows(total, band, top - block.top)
                self._band(block, band, ahead + self._left_ahead(block, band))

    def _band(self, block: Block, band: Block, ahead: list[Stream]) -> None:
        k, tile, is_last = self.k, self.tile, self._is_last(band)
        order = self.a.matrix.row_order
        for i in k.loop(band.height, step=tile.rows):
            a = self.a.tile_rows(i, aligned=self.ending.run is None)
            row, count = self.first_row + band.top + i, least(band.height - i, tile.rows)
            for j in k.loop(block.width, step=tile.columns):
                at = (band.top - block.top + i) * self.block_width + j * tile.rows
                sums, streams = self.partial + (at if self.is_deep else 0), ahead
                if _is_large(self.p.result.total):
                    streams = ahead + self.ending.streams(
                        order(row), block.left + j, where(is_last, count, 0)
                    )
                operands = band.width, a, self.b.panel(j), (sums, tile.columns)
                for vectors in tile.widths(k, block.width - j, self.p.result.columns):
                    multiply(tile, vectors, *operands, band.left % _STRETCH > 0, streams)
                if self.is_long is not False:
                    self._add_stretch(band, sums, self.totals.of(F64) + at)
                with k.when(is_last):
                    place = Block(row, block.left + j, count, block.width - j)
                    self.ending.write(sums, place, j, order)
                    self.skips.see(sums, place)

    def _add_stretch(self, band: Block, sums: Pointer, totals: Pointer) -> None:
        """If the band ends a stretch, add its sums to the totals. Both then hold the result."""
        k, lanes = self.k, Lanes(self.tile.lanes)
        ends = k.index(band.right % _STRETCH).equals(0) | self._is_last(band)
        with k.when(ends & self.is_long):
            for n in k.loop(self.tile.rows * self.tile.columns, step=lanes.width):
                before = where(band.left >= _STRETCH, (totals + n).load(lanes), 0)
                total = before + (sums + n).load(lanes).to(F64)
                (totals + n).store(total, lanes)
                (sums + n).store(total.to(self.p.kind), lanes)

    def _is_last(self, band: Block) -> Any:
        return band.left + self.block_depth >= self.depth

    def _prepare_right(self, block: Block, start: Int, depth: Int, right: Int) -> list[Stream]:
        """Pack one block of the right operand, and return what fetches the next."""
        self.b.prepare(self.packed_b, self.room, Block(start, block.left, depth, block.width))
        if not _is_large(self.p.depth * self.p.result.columns):
            return []
        deeper = start + self.block_depth < self.depth
        top = where(deeper, start + self.block_depth, 0)
        left = where(deeper, block.left, block.left + self.block_width)
        sizes = least(self.depth - top, self.block_depth), least(right - left, self.block_width)
        following = Block(top, left, sizes[0], most(sizes[1], 0))
        return self.b.matrix.streams(following, self.b.by_row, 2)

    def _left_ahead(self, block: Block, band: Block) -> list[Stream]:
        """What fetches the next band. After the last comes the first, one block deeper."""
        if not _is_large(self.p.result.rows * self.p.depth):
            return []
        lower = band.top + BAND < block.bottom
        top = where(lower, band.top + BAND, block.top)
        left = where(lower, band.left, where(self._is_last(band), 0, band.left + self.block_depth))
        sizes = least(block.bottom - top, BAND), least(self.depth - left, self.block_depth)
        panels = self.block_width // self.tile.columns if isinstance(self.block_width, int) else 4
        rate = ceil_div(self.tile.rows, max(panels // 2, 2))
        return self.a.matrix.streams(Block(top, left, *sizes), self.a.by_row, rate)

    def _sum_rows(self, total: Value, band: Block, at: Int) -> None:
        k, lanes, reducer = self.k, Lanes(self.tile.lanes), self.sums.reducer
        read = band.reader(self.a.matrix.along_column)
        for i in k.loop(band.height, step=lanes.width):
            active = k.first(band.height - i, lanes.width)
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
