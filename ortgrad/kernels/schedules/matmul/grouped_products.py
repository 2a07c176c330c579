"""Grouped matrix products, in which each group of rows has a product of its own.

The groups' sizes are known only at run time, so each call divides the groups' column panels among
the workers by their cost.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    SCALAR,
    Int,
    Mutable,
    ceil_div,
    larger,
    round_up,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import REGISTERS
from ortgrad.kernels.fuser.group_members import Member, Operands
from ortgrad.kernels.schedules.matmul.epilogues import Result
from ortgrad.kernels.schedules.matmul.gemm import PACKING_COST, Product, Writer
from ortgrad.kernels.schedules.matmul.micro_kernel import FMAS_PER_WORK_UNIT
from ortgrad.kernels.schedules.matmul.operands import ProductOperand
from ortgrad.kernels.schedules.matrix_views import Block, Matrix
from ortgrad.kernels.schedules.scratch import fill
from ortgrad.kernels.symbolic.sizes import Sizes


class GroupedProduct(Product):
    """The schedule for GroupedProduct (groups of rows) and GroupedOuter (groups of the depth)."""

    name = "GroupedProduct"

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        a, b, ends = map(sizes.shape, inputs(node))
        if node.op_type == "GroupedOuter":
            fits = a[0] == b[0]
        else:
            fits = ends == b[:1] and a[1] == b[2 if attribute(node, "flipped") else 1]
        return fits and node.outputs[0].dtype in (DataType.FLOAT, DataType.DOUBLE)

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        (a, b, ends), (y,) = inputs(node), outputs
        self.is_outer, (self.groups,) = node.op_type == "GroupedOuter", r.sizes.shape(ends)
        self.length, width = r.sizes.shape(a)
        self.depth, self.kind = self.length if self.is_outer else width, REGISTERS[dtype(y)]
        self.a = ProductOperand(r, a, [], self.is_outer)
        self.b = ProductOperand(r, b, r.sizes.shape(b)[:-2], attribute(node, "flipped"))
        self.ends = r.operand(ends, [1, self.groups], [-1])
        batch, (rows, columns) = self.groups if self.is_outer else 1, r.sizes.shape(y)[-2:]
        self.result, self.sums = Result(y, batch, rows, columns, 1, 1, None), []
        self.operands = [self.a.expression, self.b.expression, self.ends]

    def can_fuse(self, members: Sequence[Member]) -> bool:
        return not any(member.reducer for member in members) and self.result.can_fuse(members)

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        _GroupWriter(self, k, members, needed).write()


class _GroupWriter(Writer):
    p: GroupedProduct

    def write(self) -> None:
        k, p, tile = self.k, self.p, self.tile
        panel_count, length = ceil_div(self.columns, tile.columns), k.size(p.length)
        per_row = self.columns * (self.rows if p.is_outer else self.depth)
        work = (length + k.size(p.groups) * PACKING_COST) * per_row // FMAS_PER_WORK_UNIT
        workers = k.workers(k.size(p.groups) * panel_count, work)
        row_length = round_up(self.columns, tile.lanes) + 8 * tile.lanes
        zeros, arrays = k.shared_scratch(p.kind, row_length, workers, *self.lengths())
        total, covered = Mutable(k.index(0)), Mutable(k.index(0))
        for _, start, count in self._groups():
            total.value, covered.value = (
                total.value + self._cost(count) * panel_count,
                start + count,
            )
        total_cost, done = total.value, covered.value
        k.tally(done * per_row)
        for worker in k.parallel(workers):
            self.use(arrays(worker))
            share, spent = portion(total_cost, worker, workers), Mutable(k.index(0))
            for group, start, count in self._groups():
                cost, before = self._cost(count), spent.value
                spent.value = before + cost * panel_count
                panels = (ceil_div(larger(end - before, 0), larger(cost, 1)) for end in share)
                left, right = (smaller(n * tile.columns, self.columns) for n in panels)
                with k.when((left < right) & (cost > 0)):
                    self._select(group, start, count)
                    self.rectangle(Block(0, left, self.rows, right - left))
        if not p.is_outer:
            with k.when(done < length):
                fill(k, zeros, row_length, tile.lanes)
                for i in k.parallel_loop(length - done, (length - done) * self.columns):
                    self.epilogue.apply_to_row(zeros, done + i, 0, self.columns, self.columns)

    def _groups(self) -> Iterator[tuple[Int, Any, Any]]:
        """Yield each group's number, first row and row count, clamped to the tensors' bounds."""
        k, p = self.k, self.p
        ends, last = Matrix(k, p.ends, [1, p.groups], (0, 1)), Mutable(k.index(0))
        for group in k.loop(k.size(p.groups)):
            start = last.value
            last.value = smaller(larger(ends.along_row(0, group, SCALAR), start), k.size(p.length))
            yield group, start, last.value - start

    def _cost(self, count: Any) -> Any:
        """Return the cost of one of a group's panels, in rows.

        An empty group costs nothing, except in GroupedOuter, which still has to write its zeros.
        """
        return count + (PACKING_COST if self.p.is_outer else where(count > 0, PACKING_COST, 0))

    def _select(self, group: Int, start: Int, count: Int) -> None:
        """Point the operands and the result at one group."""
        a, b = self.a.matrix, self.b.matrix
        a.move({0: 0})
        if self.p.is_outer:
            b.move({0: 0})
            a.corner, b.corner = (0, start), (start, 0)
            self.first_row, self.depth = group * self.rows, count
        else:
            b.move({0: group})
            a.corner, self.first_row = (start, 0), start
            self.rows = self.a.rows = count
