"""A linear recurrence along one axis, as in a state-space model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, inputs, rank
from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import Int, ceil_div, smaller
from ortgrad.kernels.codegen.pointers import REGISTERS
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.matrix_views import Matrix
from ortgrad.kernels.symbolic.polynomial import product
from ortgrad.kernels.symbolic.sizes import Sizes

# This many rows advance together, which hides latency and keeps the reads sequential.
_ROWS = 32


class LinearScan(Schedule):
    """Vectors run along the last axis. Each step reads the previous step from the output."""

    name = "LinearScan"

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        y = node.outputs[0]
        return (
            y.dtype in (DataType.FLOAT, DataType.DOUBLE) and attribute(node, "axis") < rank(y) - 1
        )

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.y, self.shape = outputs[0], r.sizes.shape(outputs[0])
        self.axis, self.reverse = attribute(node, "axis"), attribute(node, "reverse")
        self.operands = [r.operand(x, self.shape, [-1]) for x in inputs(node)]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        shape, axis, last = self.shape, self.axis, len(self.shape) - 1
        parts = product(shape[:axis]), shape[axis], product(shape[axis + 1 : -1]), shape[-1]
        count, length, rows, width = map(k.size, parts)
        a, b = (Matrix(k, x, shape, (axis, last)) for x in self.operands)
        y, lanes = k.write(self.y), k.processor.lanes(REGISTERS[self.y.dtype])  # type: ignore[index]
        blocks = ceil_div(rows, _ROWS)

        def digits(number: Int, axes: range) -> dict[int, Int]:
            coordinates = {}
            for dim in reversed(axes):
                number, coordinates[dim] = number // k.size(shape[dim]), number % k.size(shape[dim])
            return coordinates

        def advance(outer: Int, first: Int, t: Int, previous: Int | None) -> None:
            outer_coordinates = digits(outer, range(axis))
            for row in k.loop(smaller(first + _ROWS, rows), start=first):
                for x in (a, b):
                    x.move(outer_coordinates | digits(row, range(axis + 1, last)))
                here, before = (
                    y + ((outer * length + step) * rows + row) * width
                    for step in (t, t if previous is None else previous)
                )
                for j, active in k.vector_loop(width, lanes):
                    value = b.along_row(t, j, active)
                    if previous is not None:
                        gate = a.along_row(previous if self.reverse else t, j, active)
                        value = gate * (before + j).load(active) + value
                    (here + j).store(value, active)

        for unit in k.parallel_loop(count * blocks, count * length * rows * width):
            outer, first = unit // blocks, unit % blocks * _ROWS
            with k.when(length > 0):
                advance(outer, first, length - 1 if self.reverse else 0, None)
            for i in k.loop(length, start=1):
                t = length - 1 - i if self.reverse else i
                advance(outer, first, t, t + 1 if self.reverse else t - 1)
