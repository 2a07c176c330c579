"""The schedules for channels-last convolutions and pools, and the choice of an algorithm."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.conv import depthwise, direct, pooling, winograd
from ortgrad.kernels.schedules.conv.stencils import Geometry
from ortgrad.kernels.schedules.matmul.epilogues import Epilogue, Result
from ortgrad.kernels.symbolic.expressions import Load
from ortgrad.kernels.symbolic.indexing import identity
from ortgrad.kernels.symbolic.polynomial import product
from ortgrad.kernels.symbolic.sizes import Sizes


class _Windowed(Schedule):
    """A sliding-window operator. Its first `tensors` inputs are reread, so they are not inlined."""

    tensors = 2

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        return inputs(node)[0].dtype in (DataType.FLOAT, DataType.DOUBLE)

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.outputs, self.kind = outputs, REGISTERS[dtype(outputs[0])]
        self._loads = [
            Load(r.in_memory(x), identity(product(r.sizes.shape(x))))
            for x in inputs(node, self.tensors)
        ]
        self.operands = list(self._loads)

    def _memory(self, k: Kernel) -> list[Pointer]:
        return [k.read(load.tensor) for load in self._loads]

    def _algorithm(self, k: Kernel, g: Geometry) -> Any:
        lanes, positions = k.processor.lanes(self.kind), g.source if g.transposed else g.result
        k.tally(k.size(product(positions[:-1])) * g.groups * g.depth * g.filters * g.taps)
        if depthwise.applies(g, lanes):
            self.name += "Depthwise"
            return depthwise
        if winograd.is_faster(g, self.kind, lanes):
            self.name += "Winograd"
            return winograd
        return direct


def _geometry(
    r: Operands, node: Node, source: Value, result: Value, kernel: Any, transposed: bool
) -> Geometry:
    window = (attribute(node, name) for name in ("strides", "dilations", "pads"))
    strides, dilations, pads = window
    shapes, groups = (r.sizes.shape(source), r.sizes.shape(result)), attribute(node, "group", 1)
    return Geometry(*shapes, kernel, strides, dilations, pads[: len(kernel)], groups, transposed)


class _Image(_Windowed):
    """A sliding-window operator whose result is an image, which can have an epilogue."""

    geometry: Geometry

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        super().__init__(r, node, outputs)
        *pixels, channels = shape = r.sizes.shape(outputs[0])
        bias = inputs(node, 4)[3]
        added = bias and r.operand(bias, shape, [-1])
        self.operands += filter(None, [added])
        self.result = Result(outputs[0], 1, product(pixels), channels, 1, 1, added)

    def can_fuse(self, members: Sequence[Member]) -> bool:
        return not any(m.reducer for m in members) and self.result.can_fuse(members)


class Conv(_Image):
    name = "Conv"

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        super().__init__(r, node, outputs)
        (x, w), transposed = inputs(node, 2), bool(attribute(node, "transposed"))
        self.geometry = _geometry(r, node, x, outputs[0], r.sizes.shape(w)[2:], transposed)

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        epilogue = Epilogue(k, self.result, members, needed)
        self._algorithm(k, self.geometry).convolve(k, self.geometry, *self._memory(k), epilogue)


class WeightGrad(_Windowed):
    name = "WeightGrad"

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        super().__init__(r, node, outputs)
        x, dy = inputs(node, 2)
        self.geometry = _geometry(r, node, x, dy, r.sizes.shape(outputs[0])[2:], False)

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        algorithm, dw = self._algorithm(k, self.geometry), k.write(self.outputs[0])
        algorithm.weight_gradient(k, self.geometry, *self._memory(k), dw)


class MaxPool(_Image):
    name, tensors = "MaxPool", 1

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        super().__init__(r, node, outputs)
        kernel = attribute(node, "kernel")
        self.geometry = _geometry(r, node, inputs(node)[0], outputs[0], kernel, False)

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        (x,), epilogue = self._memory(k), Epilogue(k, self.result, members, needed)
        indices = k.write(self.outputs[1]) if self.outputs[1] in needed else None
        pooling.maxima(k, self.geometry, x, indices, epilogue)


class MaxPoolGrad(_Image):
    name = "MaxPoolGrad"

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        super().__init__(r, node, outputs)
        kernel = attribute(node, "kernel")
        self.geometry = _geometry(r, node, inputs(node)[0], outputs[0], kernel, True)

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        dy, indices = self._memory(k)
        pooling.gradient(k, self.geometry, dy, indices, Epilogue(k, self.result, members, needed))
