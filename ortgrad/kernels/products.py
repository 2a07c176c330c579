"""Matrix products. What follows one is done to each tile as it leaves the registers."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs, rank
from ortgrad.kernels import expressions
from ortgrad.kernels.definitions import broadcasts
from ortgrad.kernels.expressions import Load
from ortgrad.kernels.indexing import Axis, broadcast, identity, loops
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import BITS, Cell, Int, Lanes, ceil_div, least, most, round_up, where
from ortgrad.kernels.members import Member, Operands, Schedule
from ortgrad.kernels.memory import REGISTERS, Pointer
from ortgrad.kernels.points import Point, divided
from ortgrad.kernels.polynomial import Size, divides, estimate, product
from ortgrad.kernels.reducers import Accumulator, Extreme, Sum
from ortgrad.kernels.sizes import Sizes
from ortgrad.kernels.sweeps import Plan, formulas, interleaving, store
from ortgrad.kernels.tiles import (
    RUN,
    Matrix,
    Stream,
    Tile,
    multiply,
    pack,
    pack_turned,
    runs_along,
    streams,
)

_BAND = 48  # The rows of the left operand that are packed at once: whole tiles of any height.
_SLIVER = 8  # The lanes that one step of a tile's rows takes up, when packed.
_DEEPEST = 1024
_MOST_ROWS = 11 * _BAND  # Of partial results, while a long sum goes through its blocks.
_PACKING = 24  # Packing an element takes as long as this many rows or columns of multiplications.
_MULTIPLICATIONS_PER_ELEMENT = 24


class Product(Schedule):
    """Gemm and MatMul. A second output is the sum along the left operand's rows: a bias's gradient."""

    name, rereads = "Product", (0, 1)

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        (a, b, bias), y = inputs(node, 3), node.outputs[0]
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
        a, b, bias = inputs(node, 3)
        *batch, self.rows, self.columns = shape = r.sizes.shape(outputs[0])
        self.batch, self.depth = product(batch), _shapes(r.sizes, node)[0][-1]
        self.kind, self.outputs = REGISTERS[dtype(a)], outputs
        self.alpha, self.beta = attribute(node, "alpha", 1), attribute(node, "beta", 1)
        self.operands, self.shapes, self.axes, self.by_row = [], [], [], []
        for x, name in ((a, "transA"), (b, "transB")):
            own = r.sizes.shape(x)[-2:]
            found, flat = r.operand(x, [*batch, *own], []), [self.batch, *own]
            along = 1 if runs_along(found, flat, 1) and not runs_along(found, flat, 2) else 2
            self.operands.append(r.operand(x, [*batch, *own], [along - 3]))
            self.shapes.append(flat)
            self.axes.append((2, 1) if attribute(node, name) else (1, 2))
            self.by_row.append(along == self.axes[-1][1])
        self.bias = bias and r.operand(bias, shape, [-1])
        self.operands += [self.bias] * (bias is not None)

    def can_end_with(self, members: Sequence[Member]) -> bool:
        """Formulas fit, and so do extremes over runs of rows."""
        plan, total = Plan.of(members), self.batch * self.rows * self.columns
        if plan is None or any(m.total != total or plan.levels[m] for m in members):
            return False
        cuts = set().union(*(member.cuts for member in members)) - {1}
        if not all(divides(self.columns, cut) for cut in cuts) or self.columns == 1:
            return False
        if (
            loops({*cuts, *self._bias_cuts(), self.columns, self.rows * self.columns}, total)
            is None
        ):
            return False
        if not all(isinstance(member.reducer, Extreme) for member in plan.reductions):
            return False
        run = _run(plan)
        if not plan.reductions or not divides(run, self.rows):
            return not plan.reductions
        shape = [product(axis.extent for axis in plan.kept[1:]), run, self.columns]
        kept = broadcast(identity(total), shape, [shape[0], 1, shape[2]])
        return plan.store == kept and estimate(plan.rows) >= 256

    def _bias_cuts(self) -> set[Size]:
        return expressions.cuts([self.bias]) if self.bias else set()

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        _Writer(self, k, members, needed).write()


def _shapes(sizes: Sizes, node: Node) -> list[list[Size]]:
    pairs = zip(inputs(node, 2), ("transA", "transB"), strict=True)
    return [sizes.shape(x)[:: -1 if attribute(node, name) else 1] for x, name in pairs]


def _is_large(count: Size) -> bool:
    return estimate(count) >= 2**15


def _run(plan: Plan) -> Size:
    return product(axis.extent for axis in plan.reduced)


class _Writer:
    """Each worker has a rectangle of the result.

    It packs a block of the right operand for the second level of the cache, and passes the left
    one's rows over that. No sum depends on how the rectangles are cut.
    """

    def __init__(self, p: Product, k: Kernel, members: Sequence[Member], needed: Container[Value]):
        self.p, self.k, self.needed = p, k, needed
        self.ends = [member for member in members if not member.schedule]
        self.cuts = p._bias_cuts().union(*(member.cuts for member in self.ends))
        self.extremes = [member for member in members if member.reducer]
        self.run = k.size(_run(Plan.of(members))) if self.extremes else None  # type: ignore[arg-type]
        self.rows, self.columns, self.depth = map(k.size, (p.rows, p.columns, p.depth))
        self.tile = Tile.best(k, p.kind, p.rows, p.columns)
        self.a, self.b = map(Matrix, (k, k), p.operands, p.shapes, p.axes)
        left = p.operands[0]
        self.in_place = (
            isinstance(left, Load)
            and left.tensor.dtype == p.outputs[0].dtype
            and p.by_row[0]
            and runs_along(left, p.shapes[0], p.axes[0][1])
            and left.index.step(Axis(product(p.shapes[0][p.axes[0][1] + 1 :]), p.depth)) == 1
        )
        deepest = (_DEEPEST if self.in_place else 2 * RUN) * k.processor.cache_bytes // 2**19
        self.is_deep = not isinstance(self.depth, int) or self.depth > deepest
        self.block_depth = (
            most(least(self.depth, deepest if self.in_place else RUN), 1)
            if self.is_deep
            else self.depth
        )
        self.padded_depth = round_up(self.block_depth, self.tile.lanes)
        room = k.processor.cache_bytes * 8 // BITS[p.kind] // self.tile.columns
        panels = least(most(room // self.padded_depth, 1), 8 if self.is_deep else 16)
        self.block_width = (
            most(least(panels, ceil_div(self.columns, self.tile.columns)), 1) * self.tile.columns
        )

    def write(self) -> None:
        k, tile, batch = self.k, self.tile, self.k.size(self.p.batch)
        grain = tile.rows if self.run is None else most(self.run, 1)
        down, across = ceil_div(self.rows, grain), ceil_div(self.columns, tile.columns)
        work = batch * self.rows * self.columns * (self.depth + 16) // _MULTIPLICATIONS_PER_ELEMENT
        workers = k.workers(batch * down * across, work)
        tall, wide = self._grid(ceil_div(workers, most(batch, 1)), down, grain, across)
        height = round_up(least(self.rows, _MOST_ROWS), _BAND)
        lengths = [
            self.block_width * self.padded_depth,
            0 if self.in_place else self.padded_depth * _SLIVER * (_BAND // tile.rows),
            height * self.block_width if self.is_deep else tile.rows * tile.columns,
            2 * 2 * height * (len(self.p.outputs) > 1),
            *[2 * self.block_width] * 2 * len(self.extremes),
        ]
        arrays = k.scratch(self.p.kind, workers, *lengths)
        for worker in k.parallel(workers):
            self.packed_b, self.packed_a, self.partial, sums, *states = arrays(worker)
            self.sums = Accumulator(
                total := Sum(self.p.kind), [sums, sums + 2 * height][: len(total.start)]
            )
            self.states = {
                m: Accumulator(m.reducer, states[2 * i :][: len(m.reducer.start)])  # type: ignore[arg-type, union-attr]
                for i, m in enumerate(self.extremes)
            }
            first, last = portion(batch * tall * wide, worker, workers)
            for part in k.loop(last, start=first):
                self.item = part // (tall * wide)
                self.a.at({0: self.item}), self.b.at({0: self.item})
                top, bottom = portion(down, part // wide % tall, tall)
                left, right = portion(across, part % wide, wide)
                rows = top * grain, least(bottom * grain, self.rows)
                self._rectangle(
                    rows, left * tile.columns, least(right * tile.columns, self.columns)
                )

    def _grid(self, parts: Int, down: Int, grain: Int, across: Int) -> tuple[Any, Any]:
        """How many ways to cut the rows and the columns, so that the slowest part is quickest."""
        if isinstance(parts, int):
            return 1, 1
        k = self.k
        best, least_time = Cell(k.index(1)), Cell(k.index(2**62))
        for wide in k.loop(parts + 1, start=1):
            height = ceil_div(down, parts // wide) * grain
            width = ceil_div(across, wide) * self.tile.columns
            time = (height + _PACKING) * (width + _PACKING // (1 + self.in_place))
            with k.when(time < least_time.value):
                best.value, least_time.value = wide, time
        return parts // best.value, best.value

    def _rectangle(self, rows: tuple[Int, Int], left: Int, right: Int) -> None:
        k, self.right, self.top = self.k, right, rows[0]
        for column in k.loop(right, start=left, step=self.block_width):
            self.left, self.width = column, least(right - column, self.block_width)
            if not self.is_deep:
                self._pack_right(0, self.depth)
                self.ahead = self._right_ahead(0, right)
            for top, bottom in self._runs(*rows):
                if not self.is_deep and len(self.p.outputs) == 1:
                    self._rows(top, bottom)
                    continue
                blocks = most(ceil_div(bottom - top, _MOST_ROWS), 1)
                step = most(round_up(ceil_div(bottom - top, blocks), _BAND), _BAND)
                for start in k.loop(bottom, start=top, step=step):
                    self._rows(start, least(start + step, bottom))

    def _runs(self, top: Int, bottom: Int) -> Iterator[tuple[Int, Int]]:
        """The runs of rows that each have extremes of their own."""
        if self.run is None:
            yield top, bottom
            return
        k, lanes = self.k, self.tile.lanes
        for start in k.loop(bottom, start=top, step=self.run):
            for j in k.loop(self.width, step=lanes):
                for state in self.states.values():
                    state.clear(j, Lanes(lanes))
            yield start, start + self.run
            first = (self.item * self.rows + start) // self.run * self.columns + self.left
            for j, active in k.vectors(self.width, lanes):
                for member, state in self.states.items():
                    results = state.reducer.results(k, state.get(j, Lanes(lanes)))
                    for y, result in zip(member.outputs, results, strict=False):
                        if y in self.needed:
                            (k.write(y) + (first + j)).store(result, active)

    def _rows(self, top: Int, bottom: Int) -> None:
        k, tile = self.k, self.tile
        for start in k.loop(most(self.depth, 1), step=self.block_depth):
            depth = least(self.depth - start, self.block_depth)
            if isinstance(self.depth, int) and self.depth % self.block_depth == 0:
                depth = self.block_depth
            if self.is_deep:
                self._pack_right(start, depth)
                self.ahead = self._right_ahead(start, self.right)
            is_last = start + self.block_depth >= self.depth
            for band in k.loop(bottom, start=top, step=_BAND):
                height = least(bottom - band, _BAND)
                if not self.in_place:
                    self._pack_left(band, height, start, depth)
                for total in self.p.outputs[1:]:
                    with k.when(k.index(self.left).equals(0)):
                        self._sum_left(total, band, band - top, height, start, depth, is_last)
                ahead = self.ahead + self._left_ahead(band, top, bottom, start)
                for i in k.loop(height, step=tile.rows):
                    a = self._left_rows(band, i, start)
                    for j in k.loop(self.width, step=tile.columns):
                        b = self.packed_b + j * self.padded_depth, tile.columns
                        c = self.partial
                        if self.is_deep:
                            c += (band - top + i) * self.block_width + j * tile.rows
                        count = least(height - i, tile.rows)
                        ending = self._end_ahead(band + i, self.left + j, where(is_last, count, 0))
                        for vectors in tile.widths(k, self.width - j, self.p.columns):
                            multiply(
                                tile,
                                vectors,
                                depth,
                                a,
                                b,
                                (c, tile.columns),
                                start > 0,
                                ahead + ending,
                            )
                        with k.when(is_last):
                            self._end(c, band + i, count, j)

    def _pack_right(self, start: Int, depth: Int) -> None:
        columns = self.tile.columns

        def place(i: Int, j: Int) -> Pointer:
            return self.packed_b + (
                j // columns * columns * self.padded_depth + i * columns + j % columns
            )

        copy, read = (
            (pack, self.b.along_row) if self.p.by_row[1] else (pack_turned, self.b.along_column)
        )
        copy(
            self.k,
            place,
            lambda i, j, lanes: read(start + i, self.left + j, lanes),
            depth,
            self.width,
            self.tile.lanes,
        )

    def _pack_left(self, band: Int, height: Int, start: Int, depth: Int) -> None:
        k, a, rows = self.k, self.a, self.tile.rows
        if self.p.by_row[0]:

            def read(i: Int, j: Int, lanes: Lanes) -> Any:
                return a.along_row(band + i, start + j, lanes)

            pack(
                k,
                lambda i, j: self.packed_a + (i * self.padded_depth + j),
                read,
                height,
                depth,
                self.tile.lanes,
            )
            return
        tops = range(0, min(_BAND, self.rows) if isinstance(self.rows, int) else _BAND, rows)
        masks = [k.first(self.rows - band - i, _SLIVER) for i in tops]
        for step in k.loop(depth):
            for i, lanes in zip(tops, masks, strict=True):
                place = self.packed_a + (i // rows * self.padded_depth + step) * _SLIVER
                place.store(a.along_column(band + i, start + step, lanes), Lanes(_SLIVER))

    def _left_rows(self, band: Int, i: Int, start: Int) -> tuple[list[Pointer], Int]:
        """Past the last row, a tile repeats that row."""
        rows = self.tile.rows
        exact = isinstance(self.rows, int) and self.rows % rows == 0 and self.run is None
        picks = [i + n if exact else least(i + n, self.rows - 1 - band) for n in range(rows)]
        if self.in_place:
            return [self.a.row_in_memory(band + row) + start for row in picks], 1
        if self.p.by_row[0]:
            return [self.packed_a + row * self.padded_depth for row in picks], 1
        sliver = self.packed_a + i // rows * self.padded_depth * _SLIVER
        return [sliver + n for n in range(rows)], _SLIVER

    def _sum_left(
        self, total: Value, band: Int, at: Int, height: Int, start: Int, depth: Int, is_last: Any
    ) -> None:
        k, lanes = self.k, self.tile.lanes
        for i in k.loop(height, step=lanes):
            active = k.first(height - i, lanes)
            with k.when(k.index(start).equals(0)):
                self.sums.clear(at + i, active)
            cells = list(map(Cell, self.sums.get(at + i, Lanes(lanes))))
            for step in k.loop(depth):
                x = self.a.along_column(band + i, start + step, active)
                for cell, part in zip(
                    cells, self.sums.reducer.add([c.value for c in cells], x), strict=True
                ):
                    cell.value = part
            state = [cell.value for cell in cells]
            self.sums.put(at + i, Lanes(lanes), state)
            with k.when(is_last):
                (k.write(total) + (band + i)).store(*self.sums.reducer.results(k, state), active)

    def _point(self, row: Int, column: Int, lanes: Lanes, local: Any = None) -> Point:
        p, along = self.p, Axis(1, self.p.columns)
        every = Axis(p.columns, p.batch * p.rows)
        at = divided(self.k, every, self.item * self.rows + row, self.cuts) | {along: column}
        return Point(self.k, at, along, lanes, local)

    def _right_ahead(self, start: Int, right: Int) -> list[Stream]:
        """The block of the right operand that will be packed next."""
        if not _is_large(self.p.depth * self.p.columns):
            return []
        deeper = start + self.block_depth < self.depth
        start = where(deeper, start + self.block_depth, 0)
        left = where(deeper, self.left, self.left + self.block_width)
        rows = start, least(self.depth - start, self.block_depth)
        columns = left, most(least(right - left, self.block_width), 0)
        return self.b.streams(rows, columns, self.p.by_row[1], 2)

    def _left_ahead(self, band: Int, top: Int, bottom: Int, start: Int) -> list[Stream]:
        """The next band of the left operand. After the last comes the first, one block deeper."""
        if not _is_large(self.p.rows * self.p.depth):
            return []
        lower, deeper = band + _BAND < bottom, start + self.block_depth < self.depth
        band = where(lower, band + _BAND, top)
        start = where(lower, start, where(deeper, start + self.block_depth, 0))
        rows, columns = (
            (band, least(bottom - band, _BAND)),
            (start, least(self.depth - start, self.block_depth)),
        )
        panels = self.block_width // self.tile.columns if isinstance(self.block_width, int) else 4
        return self.a.streams(
            rows, columns, self.p.by_row[0], ceil_div(self.tile.rows, max(panels // 2, 2))
        )

    def _end_ahead(self, row: Int, column: Int, count: Int) -> list[Stream]:
        """What the tile's ending will read and write."""
        total, y = self.p.batch * self.p.rows * self.p.columns, self.p.outputs[0]
        if not _is_large(total):
            return []
        made = [y, *formulas(self.ends)]
        loads = {x.tensor: x for m in self.ends for x in m.loads if x.tensor not in made}
        large = [x for x in loads.values() if self.k.sizes.count(x.tensor) == total]
        large += [Load(y, identity(total)) for y in made if y in self.needed]
        ends = [self._point(row + i, column, Lanes()) for i in range(2)]
        return streams(ends, large, count, self.tile.columns, 2)

    def _end(self, sums: Pointer, top: Int, count: Int, j: Int) -> None:
        k, p, tile, y = self.k, self.p, self.tile, self.p.outputs[0]
        stored = [m for m in self.ends if not m.reducer and m.outputs[0] in self.needed]
        for i in k.loop(count):
            for n, lanes in self._end_vectors(j):
                local = formulas(self.ends)
                point = self._point(top + i, self.left + j + n, lanes, local)
                result = (sums + (i * tile.columns + n)).load(Lanes(lanes.count))
                result = result if p.alpha == 1 else result * p.alpha
                if p.bias and p.beta:
                    result += point.value(p.bias) * p.beta
                local[y] = lambda _, result=result: result
                if y in self.needed:
                    place = (self.item * self.rows + top + i) * self.columns + self.left + j + n
                    (k.write(y) + place).store(result, lanes)
                for member in stored:
                    store(point, member)
                for member, state in self.states.items():
                    state.add(j + n, Lanes(lanes.count), *map(point.vector, member.operands))

    def _end_vectors(self, j: Int) -> Iterator[tuple[Int, Lanes]]:
        """The vectors of one row of the tile that starts at column `j` of the block."""
        k, columns = self.k, self.tile.columns
        lanes = self.tile.lanes * math.gcd(self.tile.vectors, interleaving(k, self.ends))
        width = least(self.width - j, columns)
        if not isinstance(self.columns, int):
            return k.vectors(width, lanes)
        if self.columns <= columns or self.columns % columns == 0:
            return k.vectors(min(self.columns, columns), lanes)
        if self.columns % lanes:
            return k.vectors(width, lanes)
        return ((n, Lanes(lanes)) for n in k.loop(width, step=lanes))
