"""Interleaving real and imaginary parts into a complex tensor.

The generic loop nest would vectorise along the last axis, of length 2, and leave most lanes idle.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import dtype, inputs
from ortgrad.kernels.codegen.evaluation import Point, digits
from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import Lanes, ceil_div, smaller
from ortgrad.kernels.codegen.pointers import REGISTERS
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.symbolic import expressions
from ortgrad.kernels.symbolic.indexing import identity, loops
from ortgrad.kernels.symbolic.polynomial import product
from ortgrad.kernels.symbolic.sizes import Sizes

_TILE = 2048


class Interleave(Schedule):
    """The schedule for Pair. It computes a vector of each part, and shuffles the two together."""

    name = "Interleave"

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        y = node.outputs[0]
        fits = all(sizes.shape(x) == sizes.shape(y)[:-1] for x in inputs(node))
        return fits and dtype(y) in (DataType.FLOAT, DataType.DOUBLE)

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.y, self.total = outputs[0], product(r.sizes.shape(outputs[0])[:-1])
        self.operands = [r.at(x, identity(self.total)) for x in inputs(node)]
        if loops(expressions.cuts(self.operands), self.total) is None:
            stored = [r.in_memory(x) for x in inputs(node)]
            self.operands = [expressions.Load(x, identity(self.total), None) for x in stored]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        inner, *outer = loops(expressions.cuts(self.operands), self.total) or []
        result, lanes = k.write(self.y), k.processor.lanes(REGISTERS[dtype(self.y)])
        order = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
        width = k.size(inner.extent)
        across = ceil_div(width, _TILE)
        units = across * k.size(product(axis.extent for axis in outer))
        for unit in k.parallel_loop(units, 2 * k.size(self.total)):
            is_one_tile = isinstance(across, int) and across == 1
            start, at = (
                0 if is_one_tile else unit % across * _TILE,
                digits(k, unit // across, outer),
            )
            for i, active in k.vector_loop(smaller(width - start, _TILE), lanes, inner.extent):
                point = Point(k, at | {inner: start + i}, inner, active)
                real, imaginary = map(point.vector, self.operands)
                both = Lanes(
                    2 * lanes,
                    None if active.mask is None else active.mask.shuffle(active.mask, order),
                )
                (result + 2 * point.offset(identity(self.total))).store(
                    real.shuffle(imaginary, order), both
                )
