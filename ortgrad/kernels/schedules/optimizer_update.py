"""An optimizer's update of many parameters, in one pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from onnx_ir import Node, Value

from ortgrad.graph.values import attribute, attributes, dtype, inputs
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import I64, PTR, larger, smaller
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer, converted
from ortgrad.kernels.codegen.pointwise import FORMULAS
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.symbolic.expressions import Load
from ortgrad.kernels.symbolic.indexing import Index
from ortgrad.kernels.symbolic.sizes import Sizes
from ortgrad.ops.optimizer_update import rule_of, step


class Update(Schedule):
    """Each element is read before it is written, so the outputs may alias the inputs."""

    name = "Update"

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        tensors = inputs(node)[2:]
        static = all(isinstance(sizes.count(x), int) for x in tensors)
        return static and len({x.dtype for x in tensors}) == 1

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.node, self.outputs, self.rule = node, outputs, rule_of(attributes(node))
        self.inputs = [x and r.in_memory(x) for x in inputs(node)]
        self.operands = [Load(x, Index()) for x in self.inputs if x]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        coefficients, clip, *tensors = self.inputs
        stored, count = dtype(tensors[0]), len(self.outputs) - len(self.rule.slots)
        kind, first = REGISTERS[stored], attribute(self.node, "first")
        names = enumerate(attribute(self.node, "names"), first)
        scalars = {name: k.read(coefficients)[i].to(kind) for i, name in names}
        scale = k.read(clip)[0].to(kind) if clip else 1
        lengths: list[Any] = [k.sizes.count(y) for y in self.outputs[:count]]
        table, starts = Pointer.on_stack(k, PTR, 3 * count), Pointer.on_stack(k, I64, count + 1)
        pointers = [*map(k.read, tensors[: 2 * count]), *map(k.write, self.outputs[:count])]
        for i, pointer in enumerate(pointers):
            table[i] = pointer.address
        for i, before in enumerate(itertools.accumulate(lengths, initial=0)):
            starts[i] = before
        slots = list(map(k.read, tensors[2 * count :])), list(map(k.write, self.outputs[count:]))
        workers = k.workers(sum(lengths), sum(lengths) // 2, per_thread=4)
        for worker in k.parallel(workers):
            low, high = portion(sum(lengths), worker, workers)
            for parameter in k.loop(count):
                start = starts[parameter]
                begin, end = larger(low, start), smaller(high, starts[parameter + 1])
                g, p, new = (
                    Pointer(table[parameter + i * count], stored) + (begin - start)
                    for i in range(3)
                )
                for j, lanes in k.vector_loop(larger(end - begin, 0), k.processor.lanes(kind)):
                    state = [(x + j).load(lanes) for x in (p, *(slot + begin for slot in slots[0]))]
                    gradient = (g + j).load(lanes) * scale
                    results = step(
                        SimpleNamespace(**FORMULAS), self.rule, scalars, gradient, *state
                    )
                    for y, result in zip(
                        (new, *(slot + begin for slot in slots[1])), results, strict=True
                    ):
                        (y + j).store(converted(result, stored), lanes)
