"""Products on groups of rows: a plain product for each group, on that group's rows alone.

The groups' sizes are data, so each call shares out their panels of columns by what they cost.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.endings import Result
from ortgrad.kernels.factors import Factor
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import (
    SCALAR,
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
from ortgrad.kernels.members import Member, Operands
from ortgrad.kernels.memory import REGISTERS
from ortgrad.kernels.products import PACKING, Product, Writer
from ortgrad.kernels.sizes import Sizes
from ortgrad.kernels.tiles import MULTIPLICATIONS_PER_ELEMENT


class GroupedProduct(Product):
    """GroupedProduct, whose groups divide the rows, and GroupedOuter, whose divide the depth."""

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
        self.a = Factor(r, a, [], self.is_outer)
        self.b = Factor(r, b, r.sizes.shape(b)[:-2], attribute(node, "flipped"))
        self.ends = r.operand(ends, [1, self.groups], [-1])
        batch, (rows, columns) = self.groups if self.is_outer else 1, r.sizes.shape(y)[-2:]
        self.result, self.sums = Result(y, batch, rows, columns, 1, 1, None), []
        self.operands = [self.a.expression, self.b.expression, self.ends]

    def can_end_with(self, members: Sequence[Member]) -> bool:
        return not any(member.reducer for member in members) and self.result.can_end_with(members)

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        _GroupWriter(self, k, members, needed).write()


class _GroupWriter(Writer):
    p: GroupedProduct

    def write(self) -> None:
        k, p, tile = self.k, self.p, self.tile
        across, length = ceil_div(self.columns, tile.columns), k.size(p.length)
        each = self.columns * (self.rows if p.is_outer else self.depth)
        work = (length + k.size(p.groups) * PACKING) * each // MULTIPLICATIONS_PER_ELEMENT
        workers = k.workers(k.size(p.groups) * across, work)
        line = round_up(self.columns, tile.lanes) + 8 * tile.lanes
        zeros, arrays = k.shared_scratch(p.kind, line, workers, *self.lengths())
        total, covered = Cell(k.index(0)), Cell(k.index(0))
        for _, start, count in self._groups():
            total.value, covered.value = total.value + self._cost(count) * across, start + count
        whole, done = total.value, covered.value
        k.tally(done * each)
        for worker in k.parallel(workers):
            self.use(arrays(worker))
            share, spent = portion(whole, worker, workers), Cell(k.index(0))
            for group, start, count in self._groups():
                cost, before = self._cost(count), spent.value
                spent.value = before + cost * across
                panels = (ceil_div(most(end - before, 0), most(cost, 1)) for end in share)
                left, right = (least(n * tile.columns, self.columns) for n in panels)
                with k.when((left < right) & (cost > 0)):
                    self._select(group, start, count)
                    self.rectangle(Block(0, left, self.rows, right - left))
        if not p.is_outer:
            with k.when(done < length):
                for j in k.loop(line, step=tile.lanes):
                    (zeros + j).store(0, Lanes(tile.lanes))
                for i in k.share(length - done, (length - done) * self.columns):
                    self.ending.finish_run(zeros, done + i, 0, self.columns, self.columns)

    def _groups(self) -> Iterator[tuple[Int, Any, Any]]:
        """Each group's number, first row and count of rows. No end can lead out of the tensors."""
        k, p = self.k, self.p
        ends, last = Matrix(k, p.ends, [1, p.groups], (0, 1)), Cell(k.index(0))
        for group in k.loop(k.size(p.groups)):
            start = last.value
            last.value = least(most(ends.along_row(0, group, SCALAR), start), k.size(p.length))
            yield group, start, last.value - start

    def _cost(self, count: Any) -> Any:
        """Of one panel, in rows. An empty group's matrix is not read, but its sums are written."""
        return count + (PACKING if self.p.is_outer else where(count > 0, PACKING, 0))

    def _select(self, group: Int, start: Int, count: Int) -> None:
        """Make the operands and the result those of one group."""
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
