"""Epilogues: the fused consumers that are applied to each tile of a product before it is stored."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from onnx_ir import Value

from ortgrad.kernels.codegen.evaluation import Locals, Point, split_coordinate
from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import SCALAR, Int, Lanes, ceil_div, smaller
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.reducers import Accumulator, Extreme
from ortgrad.kernels.fuser.group_members import Member
from ortgrad.kernels.schedules.loop_nests import LoopPlan, formulas, interleaving, store
from ortgrad.kernels.schedules.matmul.micro_kernel import Prefetcher, Tile
from ortgrad.kernels.schedules.matrix_views import Block, Order, prefetchers
from ortgrad.kernels.symbolic import expressions
from ortgrad.kernels.symbolic.expressions import Expression, Load
from ortgrad.kernels.symbolic.indexing import Axis, broadcast, identity, loops
from ortgrad.kernels.symbolic.polynomial import Size, divides, estimate, product

_MIN_EXTREMES = 256  # One thread computes each extreme, so threads need this many to share.


class Result(NamedTuple):
    """A schedule's result, `alpha * product + beta * bias`, in the shape [batch, rows, columns]."""

    value: Value
    batch: Size
    rows: Size
    columns: Size
    alpha: float
    beta: float
    bias: Expression | None

    @property
    def total(self) -> Size:
        return self.batch * self.rows * self.columns

    def cuts(self, members: Sequence[Member]) -> set[Size]:
        return expressions.cuts(filter(None, [self.bias])).union(*(m.cuts for m in members))

    def can_fuse(self, members: Sequence[Member]) -> bool:
        """Return whether the members are a valid epilogue.

        An epilogue may have element-wise formulas, and maxima or minima over runs of adjacent rows.
        """
        plan, cuts = LoopPlan.of(members), self.cuts(members) - {1}
        if plan is None or any(m.total != self.total or plan.levels[m] for m in members):
            return False
        if self.columns == 1 or not all(divides(self.columns, cut) for cut in cuts):
            return False
        if loops({*cuts, self.columns, self.rows * self.columns}, self.total) is None:
            return False
        if not plan.reductions:
            return True
        runs, run = product(axis.extent for axis in plan.kept[1:]), _run_length(plan)
        if runs * run * self.columns != self.total:  # The reduction runs within a row.
            return False
        kept = broadcast(identity(self.total), [runs, run, self.columns], [runs, 1, self.columns])
        extremes = all(isinstance(member.reducer, Extreme) for member in plan.reductions)
        regular = plan.store == kept and divides(run, self.rows)
        return extremes and regular and estimate(plan.rows) >= _MIN_EXTREMES


def _run_length(plan: LoopPlan) -> Size:
    return product(axis.extent for axis in plan.reduced)


class Epilogue:
    """An element-wise epilogue. Its row numbers count through the whole batch."""

    def __init__(
        self, k: Kernel, result: Result, members: Sequence[Member], needed: Container[Value]
    ) -> None:
        self.k, self.result, self.needed = k, result, needed
        self.members = [member for member in members if not member.schedule]
        self._cuts = result.cuts(members)

    def apply(self, sums: Pointer, row: Int, column: Int, lanes: Lanes) -> Point:
        """Apply the epilogue to one vector of accumulators, and store the needed values."""
        result, local = self.result, formulas(self.members)
        point = self._point(row, column, lanes, local)
        y = sums.load(Lanes(lanes.width)) * result.alpha
        if result.bias and result.beta:
            y += point.value(result.bias) * result.beta
        local[result.value] = lambda _: y
        if result.value in self.needed:
            (self.k.write(result.value) + point.offset(identity(result.total))).store(y, lanes)
        for member in self.members:
            if not member.reducer and member.outputs[0] in self.needed:
                store(point, member)
        return point

    def apply_to_row(self, sums: Pointer, row: Int, column: Int, length: Int, total: Any) -> None:
        """Apply the epilogue to `length` elements of a row of `total` elements.

        The elements must start at a multiple of the vector width.
        """
        k, lanes = self.k, self.k.processor.lanes(sums.kind)
        if isinstance(length, int):
            lanes *= math.gcd(ceil_div(length, lanes), interleaving(k, self.members))
            total = length
        for j, active in k.vector_loop(length, lanes, total):
            self.apply(sums + j, row, column + j, active)

    def _point(self, row: Int, column: Int, lanes: Lanes, local: Locals) -> Point:
        batch, rows, columns = self.result[1:4]
        at = split_coordinate(self.k, Axis(columns, batch * rows), row, self._cuts)
        return Point(self.k, at | {Axis(1, columns): column}, Axis(1, columns), lanes, local)


class TileEpilogue(Epilogue):
    """An epilogue for tiles of adjacent rows, which can also find extremes over runs of rows."""

    def __init__(
        self,
        k: Kernel,
        result: Result,
        tile: Tile,
        members: Sequence[Member],
        needed: Container[Value],
    ) -> None:
        super().__init__(k, result, members, needed)
        self.tile, self._columns = tile, k.size(result.columns)
        self.reducers = {member: member.reducer for member in members if member.reducer}
        plan = LoopPlan.of(members)
        # The number of rows that each extreme covers, or None if there are no extremes.
        self.run: Int | None = k.size(_run_length(plan)) if plan and self.reducers else None

    def runs(self, block: Block, arrays: Sequence[Pointer], first: Int) -> Iterator[Block]:
        """Yield each run of rows in the block, and then store the run's extremes.

        The block's rows count from row `first`. `arrays` has two scratch arrays per extreme.
        """
        k, lanes = self.k, Lanes(self.tile.lanes)
        self._states = {
            member: Accumulator(reducer, arrays[2 * i : 2 * i + len(reducer.start)])
            for i, (member, reducer) in enumerate(self.reducers.items())
        }
        if self.run is None:
            yield block
            return
        for top in k.loop(block.bottom, start=block.top, step=self.run):
            for j in k.loop(block.width, step=lanes.width):
                for state in self._states.values():
                    state.clear(j, lanes)
            yield block._replace(top=top, height=self.run)
            offset = (first + top) // self.run * self._columns + block.left
            for j, active in k.vector_loop(block.width, lanes.width):
                for member, state in self._states.items():
                    results = state.reducer.results(k, state.get(j, lanes))
                    for y, extreme in zip(member.outputs, results, strict=False):
                        if y in self.needed:
                            (k.write(y) + (offset + j)).store(extreme, active)

    def prefetchers(self, row: Int, column: Int, rows: Int) -> list[Prefetcher]:
        """Return prefetchers for the memory that a tile's epilogue will read and write."""
        total, produced = self.result.total, [self.result.value, *formulas(self.members)]
        loads = {x.tensor: x for m in self.members for x in m.loads if x.tensor not in produced}
        large = [x for x in loads.values() if self.k.sizes.count(x.tensor) == total]
        large += [Load(y, identity(total)) for y in produced if y in self.needed]
        row_starts = [self._point(row + i, column, SCALAR, {}) for i in range(2)]
        return prefetchers(row_starts, large, rows, self.tile.columns, 2)

    def write(self, sums: Pointer, tile: Block, j: Int, order: Order) -> None:
        """Apply the epilogue to the tile that starts at column `j` of its block.

        `tile.width` extends to the block's right edge.
        """
        for i in self.k.loop(tile.height):
            row = order(tile.top + i)
            for n, lanes in self._vectors(tile.width):
                at = sums + (i * self.tile.columns + n)
                point = self.apply(at, row, tile.left + n, lanes)
                for member, state in self._states.items():
                    state.add(j + n, Lanes(lanes.width), *map(point.vector, member.operands))

    def _vectors(self, remaining: Int) -> Iterator[tuple[Int, Lanes]]:
        k, total, columns = self.k, self._columns, self.tile.columns
        together = (
            1 if self.reducers else math.gcd(self.tile.vectors, interleaving(k, self.members))
        )
        lanes, width = self.tile.lanes * together, smaller(remaining, columns)
        if isinstance(total, int) and (total <= columns or total % columns == 0):
            return k.vector_loop(min(total, columns), lanes)
        return k.vector_loop(width, lanes, total)
