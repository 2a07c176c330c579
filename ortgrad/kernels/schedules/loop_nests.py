"""The loop nest of a kernel that has only element-wise formulas and reductions.

A unit of work is a tile of the kept axes. One thread sweeps over the tile once per level of
reductions, while the tile stays in the cache. A softmax or a norm is thus a single kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Sequence
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.graph.values import dtype
from ortgrad.kernels.codegen.evaluation import Coordinates, Point, digits
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    F32,
    F64,
    I64,
    SCALAR,
    Int,
    Lanes,
    Var,
    ceil_div,
    larger,
    smaller,
)
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.pointwise import COSTLY
from ortgrad.kernels.codegen.reducers import Accumulator, Reducer
from ortgrad.kernels.fuser.group_members import Member
from ortgrad.kernels.fuser.iteration_domains import Domain
from ortgrad.kernels.symbolic.indexing import Axis
from ortgrad.kernels.symbolic.polynomial import product

_TILE, _REDUCING_TILE = 4096, 256
# With fewer tiles than this, a long reduction is split into chunks that run in parallel. The split
# depends only on sizes, so the result is the same on any number of threads.
_FEW_TILES, _CHUNK, _MAX_CHUNKS = 8, 2**14, 64


class LoopPlan(Domain):
    """A domain, with the way that it is divided among a CPU's threads and vector lanes."""

    def _is_consistent(self) -> bool:
        if not super()._is_consistent():
            return False
        waits = any(self.levels[member] for member in (*self.full, *self.reductions))
        return not (waits and self.is_chunked)

    @property
    def tile(self) -> int:
        """The number of rows in a tile, or 0 if the lanes run along a reduced axis."""
        return 0 if self.axes[0] in self.reduced else _REDUCING_TILE if self.reduced else _TILE

    @functools.cached_property
    def is_chunked(self) -> bool:
        if not self.reduced or not isinstance(rows := self.rows, int):
            return False
        width = self.axes[0].extent if self.tile else 1
        assert isinstance(width, int)
        tiles = rows // width * ceil_div(width, self.tile or 1)
        return tiles < _FEW_TILES and not (isinstance(self.total, int) and self.total < 4 * _CHUNK)


def lane_count(k: Kernel, members: Sequence[Member]) -> int:
    values = [x for m in members for x in (*m.outputs, *(load.tensor for load in m.loads))]
    lanes = k.processor.lanes(F64 if any(x.dtype == DataType.DOUBLE for x in values) else F32)
    return lanes * interleaving(k, members)


def interleaving(k: Kernel, members: Sequence[Member]) -> int:
    """Return how many vectors to compute side by side, to hide the latency of long formulas."""
    costly = _costly_count(members)
    return 1 if not 0 < costly < 4 else k.processor.registers // 8


def _costly_count(members: Sequence[Member]) -> int:
    return sum(node.op_type in COSTLY for member in members for node in member.fused_nodes)


def formulas(members: Sequence[Member]) -> dict[Value, Any]:
    """Return the `Locals` that compute each element-wise member's value where it is read."""
    plain = (member for member in members if not (member.reducer or member.schedule))
    return {m.outputs[0]: functools.partial(Point.value, x=m.operands[0]) for m in plain}


def store(point: Point, member: Member) -> None:
    value = point.value(member.operands[0])
    (point.k.write(member.outputs[0]) + point.offset(member.store)).store(value, point.lanes)


class LoopNest:
    """Emits the loops for a plan."""

    def __init__(self, k: Kernel, plan: LoopPlan, needed: Container[Value]) -> None:
        self.k, self.plan, self.needed, self.inner = k, plan, needed, plan.axes[0]
        self.lanes = lane_count(k, plan.members)
        while isinstance(self.inner.extent, int) and self.lanes // 2 >= max(self.inner.extent, 2):
            self.lanes //= 2
        self.full, self.by_row = plan.full, plan.by_row
        self.accumulator_length = plan.tile or self.lanes

    def write(self) -> None:
        k, plan = self.k, self.plan
        width = k.size(self.inner.extent)
        across = ceil_div(width, plan.tile) if plan.tile else 1
        outer = plan.kept[bool(plan.tile) :]
        units = across * k.size(product(axis.extent for axis in outer))
        total, chunks, partials = k.size(plan.total), 1, {}
        if plan.is_chunked:
            chunks = larger(smaller(total // _CHUNK, _MAX_CHUNKS // units), 1)
            parts = [k.size(plan.rows) * _MAX_CHUNKS // units + k.size(plan.rows)] * 2
            arrays = iter(k.scratch(I64, 1, *parts * len(plan.reductions))(0))
            for member in plan.reductions:
                pair = [next(arrays), next(arrays)]
                partials[member] = Accumulator(
                    _reducer(member), pair[: len(_reducer(member).start)]
                )
        costly = _costly_count(plan.members)
        for unit in k.parallel_loop(units * chunks, total * (1 + costly + len(plan.reductions))):
            unit, self.chunk, self.chunks = unit // chunks, unit % chunks if partials else 0, chunks
            is_one_tile = isinstance(across, int) and across == 1
            self.start = 0 if is_one_tile else unit % across * plan.tile
            self.width = width if is_one_tile else smaller(width - self.start, plan.tile)
            self.at = digits(k, unit // across, outer)
            first = {self.inner: self.start} if plan.tile else {}
            self.row = Point(k, self.at | first).offset(plan.store)
            self._write_unit(partials)
        if partials:
            self._combine(partials, chunks)

    def _write_unit(self, partials: dict[Member, Accumulator]) -> None:
        k, plan = self.k, self.plan
        by_row = [y for member in (*plan.reductions, *self.by_row) for y in member.outputs]
        self.results = {y: Pointer.on_stack(k, I64, plan.tile or 1).of(dtype(y)) for y in by_row}
        for level in range(1 if partials else max(plan.levels.values()) + 1):
            members = [member for member in plan.members if plan.levels[member] == level]
            if ready := [member for member in members if member in self.by_row]:
                for j, lanes in self._rows():
                    point = self._row_point(self.row + j, lanes, self._row_results(j, lanes))
                    for member in ready:
                        self._save_row_results(
                            member.outputs, [point.value(member.operands[0])], j, lanes
                        )
            accumulators = {
                m: Accumulator.on_stack(k, m.reducer, self.accumulator_length)
                for m in members
                if m.reducer
            }
            stored = [m for m in members if m in self.full and m.outputs[0] in self.needed]
            if accumulators or stored:
                self._sweep(accumulators, stored)
            for j, lanes in self._rows() if accumulators else ():
                for member, accumulator in accumulators.items():
                    state = accumulator.get(j, Lanes(self.lanes))
                    state = state if plan.tile else accumulator.reducer.across_lanes(state)
                    if partials:
                        slot = self.chunk * k.size(plan.rows) + self.row + j
                        partials[member].put(slot, lanes, state)
                    else:
                        self._save_row_results(
                            member.outputs, accumulator.reducer.results(k, state), j, lanes
                        )

    def _sweep(self, accumulators: dict[Member, Accumulator], stored: Sequence[Member]) -> None:
        for j, _ in self._rows() if accumulators else ():
            for accumulator in accumulators.values():
                accumulator.clear(j, Lanes(self.lanes))
        for at, j, lanes in self._points(self.at, self.plan.reduced[::-1]):
            local = formulas(self.full) | self._row_results(j, lanes if self.plan.tile else SCALAR)
            point = Point(self.k, at, self.inner, lanes, local)
            for member in stored:  # Emit every load before the first store, which might alias it.
                point.value(member.operands[0])
            for member, accumulator in accumulators.items():
                accumulator.add(j, lanes, *map(point.vector, member.operands))
            for member in stored:
                store(point, member)

    def _points(
        self, at: Coordinates, axes: list[Axis]
    ) -> Iterator[tuple[Coordinates, Int, Lanes]]:
        """Yield each vector of the unit: its coordinates, its row in the tile and its lanes."""
        if not axes:
            for j, lanes in self._rows():
                yield at | {self.inner: self.start + j}, j, lanes
            return
        k, axis = self.k, axes[0]
        start, stop = 0, k.size(axis.extent)
        if axis == self.plan.reduced[-1] and self.plan.is_chunked:
            grain = self.lanes if axis == self.inner else 1
            first, last = portion(ceil_div(stop, grain), self.chunk, self.chunks)
            start, stop = smaller(first * grain, stop), smaller(last * grain, stop)
        if axis == self.inner:
            for i, lanes in self._vectors(stop - start):
                yield at | {axis: start + i}, 0, lanes
        else:
            for i in k.loop(stop, start=start):
                yield from self._points(at | {axis: i}, axes[1:])

    def _vectors(self, length: Int) -> Iterator[tuple[Int, Lanes]]:
        return self.k.vector_loop(length, self.lanes, self.inner.extent)

    def _rows(self) -> Iterator[tuple[Int, Lanes]]:
        return self._vectors(self.width) if self.plan.tile else iter([(0, SCALAR)])

    def _row_results(self, j: Int, lanes: Lanes) -> dict[Value, Any]:
        def loader(array: Pointer) -> Any:
            return lambda _: (array + j).load(Lanes(lanes.width))

        return {y: loader(array) for y, array in self.results.items()}

    def _row_point(self, row: Int, lanes: Lanes, local: dict[Value, Any]) -> Point:
        axis = Axis(1, self.plan.rows)
        return Point(self.k, {axis: row}, axis, lanes, local)

    def _save_row_results(
        self, outputs: Sequence[Value], values: Sequence[Var], j: Int, lanes: Lanes
    ) -> None:
        for y, value in zip(outputs, values, strict=False):
            (self.results[y] + j).store(value, Lanes(lanes.width))
            if y in self.needed:
                (self.k.write(y) + (self.row + j)).store(value, lanes)

    def _combine(self, partials: dict[Member, Accumulator], chunks: Int) -> None:
        """Merge the chunks' partial states in order, then compute the members that need them."""
        k, rows = self.k, self.k.size(self.plan.rows)
        for row, lanes in k.vector_loop(rows, self.lanes):
            values: dict[Value, Var] = {}
            for member, accumulator in partials.items():
                reducer, first = accumulator.reducer, accumulator.get(row, lanes)
                rest = (accumulator.get(i * rows + row, lanes) for i in k.loop(chunks, start=1))
                results = reducer.results(k, reducer.fold(first, rest, reducer.merge))
                values.update(zip(member.outputs, results, strict=False))
            local = {y: lambda _, x=x: x for y, x in values.items()} | formulas(self.by_row)
            point = self._row_point(row, lanes, local)
            values.update((m.outputs[0], point.value(m.operands[0])) for m in self.by_row)
            for y in filter(self.needed.__contains__, values):
                (k.write(y) + row).store(values[y], lanes)


def _reducer(member: Member) -> Reducer:
    assert member.reducer
    return member.reducer
