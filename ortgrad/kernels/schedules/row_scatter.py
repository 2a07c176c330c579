"""Scatters of whole rows, such as an embedding's gradient, `index_add` and `index_copy`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dims, dtype, inputs, rank
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import SCALAR
from ortgrad.kernels.codegen.pointers import REGISTERS
from ortgrad.kernels.fuser.element_rules import bounds_checked
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.matrix_views import Matrix
from ortgrad.kernels.symbolic.sizes import Sizes
from ortgrad.passes.row_index import row_indices


class AddRows(Schedule):
    """The schedule for Spread and ScatterElements on whole rows.

    Each worker owns a range of the result's rows, so duplicate indices are applied in their
    original order.
    """

    name = "AddRows"

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        updates, y, indices = _operands(node)[1], node.outputs[0], row_indices(node)
        is_float = y.dtype in (DataType.FLOAT, DataType.DOUBLE)
        if (
            not is_float
            or rank(y) != 2
            or attribute(node, "axis", 0) % 2
            or not sizes.knows(indices)
        ):
            return False
        if attribute(node, "reduction", "none") not in ("none", "add"):
            return False
        return dims(indices) == (dims(updates)[0], 1) and dims(y)[1] == dims(updates)[1]

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        (data, updates), indices = _operands(node), inputs(node)[1]
        self.adds = data is None or attribute(node, "reduction") == "add"
        self.y, self.shape = outputs[0], r.sizes.shape(updates)
        self.length = r.sizes.shape(self.y)[0]
        row, _valid = bounds_checked(r.operand(indices, self.shape, [-1]), self.length, None)
        self.operands = [r.operand(updates, self.shape, [-1]), row]
        self.operands += [r.operand(data, r.sizes.shape(self.y), [-1])] if data else []

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        count, width, length = map(k.size, (*self.shape, self.length))
        updates, rows = (Matrix(k, x, self.shape, (0, 1)) for x in self.operands[:2])
        result, lanes = k.write(self.y), k.processor.lanes(REGISTERS[dtype(self.y)])
        workers = k.workers(length, (count + length) * width)
        for worker in k.parallel(workers):
            first, last = portion(length, worker, workers)
            for data in self.operands[2:]:
                read = Matrix(k, data, [self.length, self.shape[1]], (0, 1)).along_row
                for i in k.loop(last, start=first):
                    for j, active in k.vector_loop(width, lanes):
                        (result + (i * width + j)).store(read(i, j, active), active)
            for j, active in (
                () if self.operands[2:] else k.vector_loop((last - first) * width, lanes)
            ):
                (result + (first * width + j)).store(0, active)
            for i in k.loop(count):
                row = rows.along_row(i, 0, SCALAR)
                with k.when((row >= first) & (row < last)):
                    for j, active in k.vector_loop(width, lanes):
                        address, x = result + (row * width + j), updates.along_row(i, j, active)
                        address.store(address.load(active) + x if self.adds else x, active)


def _operands(node: Node) -> tuple[Value | None, Value]:
    """Return the result's initial value, or None for zeros, and the rows to scatter."""
    first, _, last = inputs(node)
    return (None, first) if node.op_type == "Spread" else (first, last)
