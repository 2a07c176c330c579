"""The Triton kernels that are written for one operator."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.codegen.language import ceil_div, where
from ortgrad.kernels.codegen.pointers import REGISTERS, converted
from ortgrad.kernels.codegen.pointwise import FORMULAS
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.optimizer_update import Update
from ortgrad.kernels.symbolic import expressions
from ortgrad.kernels.symbolic.indexing import Axis, identity, loops
from ortgrad.kernels.symbolic.polynomial import product
from ortgrad.kernels.symbolic.sizes import Sizes
from ortgrad.kernels.triton.evaluation import BlockAxis, BlockPoint
from ortgrad.kernels.triton.kernel import WARP, GlobalPointer
from ortgrad.ops.optimizer_update import step

_UPDATED = 16  # Elements for each thread, which share the cost of finding their parameter.


class TritonUpdate(Update):
    """An optimizer's update of many parameters in one launch. Each block serves one parameter."""

    def write(self, k: Any, members: Sequence[Member], needed: Any) -> None:
        coefficients, clip, *tensors = self.inputs
        stored, count = dtype(tensors[0]), len(self.outputs) - len(self.rule.slots)
        kind, block = REGISTERS[stored], k.warps * WARP * _UPDATED
        lengths = [k.sizes.count(y) for y in self.outputs[:count]]
        firsts = [0, *itertools.accumulate(ceil_div(length, block) * block for length in lengths)]
        with k.part((firsts.pop(), block)) as (start,):
            reached = [start >= first for first in firsts[1:]]

            def own(pointers: Sequence[GlobalPointer]) -> GlobalPointer:
                return GlobalPointer(k, k.choose(reached, [p.address for p in pointers]), stored)

            positions = k.block(start - k.choose(reached, firsts), block, 0, 1)
            mask = positions < k.choose(reached, lengths)
            before = k.choose(reached, [0, *itertools.accumulate(lengths[:-1])])
            given, made = list(map(k.read, tensors)), list(map(k.write, self.outputs))
            sources = [own(given[:count]), own(given[count : 2 * count])]
            sources += [slot + before for slot in given[2 * count :]]
            g, *state = ((x + positions).load(mask) for x in sources)
            names = enumerate(attribute(self.node, "names"), attribute(self.node, "first"))
            scalars = {name: (k.read(coefficients) + i).load().to(kind) for i, name in names}
            g = g * k.read(clip).load().to(kind) if clip else g
            results = step(SimpleNamespace(**FORMULAS), self.rule, scalars, g, *state)
            targets = [own(made[:count]), *(slot + before for slot in made[count:])]
            for y, result in zip(targets, results, strict=True):
                (y + positions).store(converted(result, stored), mask)


class TritonLinearScan(Schedule):
    """A linear recurrence. Each thread takes one series through all its steps."""

    name = "LinearScan"

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        return node.outputs[0].dtype in (DataType.FLOAT, DataType.DOUBLE)

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.y, self.shape = outputs[0], r.sizes.shape(outputs[0])
        self.axis, self.reverse = attribute(node, "axis"), attribute(node, "reverse")
        self.operands = [r.operand(x, self.shape, [self.axis]) for x in inputs(node)]

    def write(self, k: Any, members: Sequence[Member], needed: Any) -> None:
        shape, block = self.shape, k.warps * WARP
        time, total = Axis(product(shape[self.axis + 1 :]), shape[self.axis]), product(shape)
        series, length = product([*shape[: self.axis], time.stride]), k.size(time.extent)

        def others(x: expressions.Expression) -> list[Axis]:
            """The axes other than time, split as this operand's views require."""
            axes = loops({*expressions.cuts([x]), time.stride, time.span}, total)
            assert axes is not None
            return [axis for axis in axes if axis != time]

        with k.part((series, block)) as (start,):
            positions = k.block(start, block, 0, 1)
            mask, kind = k.within(positions, series, block), REGISTERS[dtype(self.y)]
            carried = k.assignable(kind, k.broadcast(k.constant(0, kind), positions).text)
            for i in k.loop(length):
                t = length - 1 - i if self.reverse else i
                points = [
                    BlockPoint(k, [BlockAxis(others(x), positions, mask), BlockAxis([time], t)])
                    for x in self.operands
                ]
                a, b = (point.value(x) for point, x in zip(points, self.operands, strict=True))
                # The first gate is never used, and must not spread a NaN.
                y = where(i > 0, (carried if self.reverse else a * carried) + b, b)
                y = k.broadcast(y, positions)
                points[1].store(self.y, identity(total), y)
                k.assign([carried], [a * y if self.reverse else y])


SCHEDULES: dict[str, type[Schedule]] = {"LinearScan": TritonLinearScan, "Update": TritonUpdate}
