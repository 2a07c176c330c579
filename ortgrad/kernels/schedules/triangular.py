"""Triangular solves and the Cholesky factorisation, computed row by row in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    F64,
    SCALAR,
    Int,
    Lanes,
    Mutable,
    Var,
    ceil_div,
    fma,
    larger,
)
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.matmul.micro_kernel import FMAS_PER_WORK_UNIT
from ortgrad.kernels.schedules.matrix_views import Matrix
from ortgrad.kernels.symbolic.polynomial import estimate, product
from ortgrad.kernels.symbolic.sizes import Sizes

_REGISTERS = 4  # This many independent accumulators hide the latency of an FMA.


class _ByRows(Schedule):
    """Each row of the result is an operand's row minus multiples of the earlier result rows."""

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        a, y = inputs(node)[0], node.outputs[0]
        *batch, rows, _ = sizes.shape(y)
        is_float = y.dtype in (DataType.FLOAT, DataType.DOUBLE)
        return is_float and sizes.shape(a) == [*batch, rows, rows]

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.node, (self.y,) = node, outputs
        shapes = [r.sizes.shape(x) for x in inputs(node)]
        self.operands = [
            r.operand(x, shape, [-1]) for x, shape in zip(inputs(node), shapes, strict=True)
        ]
        self.shapes = [[product(shape[:-2]), *shape[-2:]] for shape in shapes]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        self.k, self.kind, shape = k, REGISTERS[dtype(self.y)], self.shapes[-1]
        self.batch, self.rows, self.columns = map(k.size, shape)
        useful = 1 << (max(estimate(shape[2]), 2) - 1).bit_length()
        self.lanes = Lanes(min(_REGISTERS * k.processor.lanes(F64), useful))
        self.work = (
            self.batch * self.rows * self.columns * (self.rows // FMAS_PER_WORK_UNIT * 4 + 1)
        )
        pairs = zip(self.operands, self.shapes, strict=True)
        self.loops(*(Matrix(k, x, matrix_shape, (1, 2)) for x, matrix_shape in pairs))

    def loops(self, *matrices: Matrix) -> None:
        raise NotImplementedError

    def eliminate(
        self, row: Var, count: Int, factor: Callable[[Int], Var], earlier: Callable[[Int], Pointer]
    ) -> Var:
        total = Mutable(row.to(F64))
        for j in self.k.loop(count):
            total.value = fma(-factor(j).to(F64), earlier(j).load(self.lanes), total.value)
        return total.value


class SolveTriangular(_ByRows):
    """Each worker solves for a strip of columns, which stays in the cache."""

    name, rereads = "SolveTriangular", (0,)

    def loops(self, *matrices: Matrix) -> None:
        k, width, strips = self.k, self.lanes.width, ceil_div(self.columns, self.lanes.width)
        workers = k.workers(self.batch * strips, self.work)
        arrays = k.scratch(F64, workers, self.rows * width)
        for worker in k.parallel(workers):
            first, last = portion(self.batch * strips, worker, workers)
            for unit in k.loop(last, start=first):
                item, left = unit // larger(strips, 1), unit % larger(strips, 1) * width
                for matrix in matrices:
                    matrix.move({0: item})
                for step in k.loop(self.rows):
                    self._solve(matrices, arrays(worker)[0], item, left, step)

    def _solve(
        self, matrices: Sequence[Matrix], done: Pointer, item: Int, left: Int, step: Int
    ) -> None:
        k, (a, b), width = self.k, matrices, self.lanes.width

        def row(step: Int) -> Int:
            return self.rows - 1 - step if attribute(self.node, "upper") else step

        i, active = row(step), k.first_lanes(self.columns - left, width)
        x = self.eliminate(
            b.along_row(i, left, active).splat(width),
            step,
            lambda j: a.along_row(i, row(j), SCALAR),
            lambda j: done + j * width,
        )
        x = x if attribute(self.node, "unit") else x / a.along_row(i, i, SCALAR).to(F64)
        (done + step * width).store(x, self.lanes)
        offset = (item * self.rows + i) * self.columns + left
        (k.write(self.y) + offset).store(x.to(self.kind), active)


class Cholesky(_ByRows):
    name = "Cholesky"

    def loops(self, *matrices: Matrix) -> None:
        k, (a,) = self.k, matrices
        self.stride = self.rows + self.lanes.width
        workers = k.workers(self.batch, self.work)
        arrays = k.scratch(F64, workers, self.rows * self.stride)
        for worker in k.parallel(workers):
            first, last = portion(self.batch, worker, workers)
            for item in k.loop(last, start=first):
                a.move({0: item})
                for i in k.loop(self.rows):
                    result = k.write(self.y) + (item * self.rows + i) * self.rows
                    self._factor(a, arrays(worker)[0], result, i)

    def _factor(self, a: Matrix, done: Pointer, result: Pointer, i: Int) -> None:
        """Compute row `i`. Its vectors start at the diagonal and end in the padding."""
        k, width, stride = self.k, self.lanes.width, self.stride
        row = done + i * stride
        for left in k.loop(self.rows, start=i, step=width):
            source = a.along_row(i, left, k.first_lanes(self.rows - left, width)).splat(width)
            x = self.eliminate(
                source,
                i,
                lambda j: done[j * stride + i],
                lambda j: done + (j * stride + left),  # noqa: B023
            )
            (row + left).store(x, self.lanes)
        (row + self.rows).store(0, self.lanes)
        root = row[i].apply("sqrt")
        for left in k.loop(i, step=width):
            (result + left).store(0, k.first_lanes(i - left, width))
        for left in k.loop(self.rows, start=i, step=width):
            x = (row + left).load(self.lanes) / root
            (row + left).store(x, self.lanes)
            (result + left).store(x.to(self.kind), k.first_lanes(self.rows - left, width))
