"""An embedding's gradient: rows added into zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dims, dtype, inputs, rank
from ortgrad.kernels.definitions import checked
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import SCALAR
from ortgrad.kernels.matrices import Matrix
from ortgrad.kernels.members import Member, Operands, Schedule
from ortgrad.kernels.memory import REGISTERS
from ortgrad.kernels.sizes import Sizes
from ortgrad.passes.row_index import row_indices


class AddRows(Schedule):
    """Each worker owns some of the result's rows, so equal indices add up in their own order."""

    name = "AddRows"

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        updates, y, indices = inputs(node)[0], node.outputs[0], row_indices(node)
        real = y.dtype in (DataType.FLOAT, DataType.DOUBLE)
        if not real or rank(y) != 2 or attribute(node, "axis") != 0 or not sizes.knows(indices):
            return False
        return dims(indices) == (dims(updates)[0], 1) and dims(y)[1] == dims(updates)[1]

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        updates, indices, _ = inputs(node)
        self.y, self.shape = outputs[0], r.sizes.shape(updates)
        self.length = r.sizes.shape(self.y)[0]
        row, _valid = checked(r.operand(indices, self.shape, [-1]), self.length, None)
        self.operands = [r.operand(updates, self.shape, [-1]), row]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        count, width, length = map(k.size, (*self.shape, self.length))
        updates, rows = (Matrix(k, x, self.shape, (0, 1)) for x in self.operands)
        result, lanes = k.write(self.y), k.processor.lanes(REGISTERS[dtype(self.y)])
        workers = k.workers(length, (count + length) * width)
        for worker in k.parallel(workers):
            first, last = portion(length, worker, workers)
            for j, active in k.vectors((last - first) * width, lanes):
                (result + (first * width + j)).store(0, active)
            for i in k.loop(count):
                row = rows.along_row(i, 0, SCALAR)
                with k.when((row >= first) & (row < last)):
                    for j, active in k.vectors(width, lanes):
                        place = result + (row * width + j)
                        place.store(place.load(active) + updates.along_row(i, j, active), active)
