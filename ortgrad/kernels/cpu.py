"""Fusion's backend for the CPU, which writes each kernel in LLVM's text."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_ir import DataType, Graph, Node

from ortgrad.graph.values import dims, is_float
from ortgrad.kernels.fusion import Fusion, Parts, Written
from ortgrad.kernels.grouping import group
from ortgrad.kernels.inlining import FUSIBLE, Inliner
from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.library import SCHEDULES
from ortgrad.kernels.processor import Processor
from ortgrad.kernels.sweeps import Plan, Sweeps

OPERATORS = FUSIBLE.union(SCHEDULES)
_FEW_SIZES = 8


class CpuBackend:
    schedules = SCHEDULES

    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    def size_arithmetic(self, graph: Graph) -> Callable[[Node], bool]:
        return _looks_like_sizes

    def gather(self, graph: Graph, inliner: Inliner) -> Sequence[Parts]:
        return [[home.members] for home in group(graph, inliner, Plan)]

    def write(self, fusion: Fusion) -> Written:
        k = Kernel(self._processor, fusion.sizes, fusion.is_trusted)
        (members,), schedule = fusion.parts, fusion.lead.schedule
        with k.body():
            for y, shape in fusion.outputs.items():
                k.write(y, shape)
            if schedule:
                schedule.write(k, members, fusion.outputs)
                kind = schedule.name
            else:
                plan = Plan.of(members)
                assert plan is not None
                Sweeps(k, plan, fusion.outputs).write()
                kind = "Reduction" if plan.reductions else "Pointwise"
        return Written(kind, list(k.inputs), list(k.outputs), str(k), k.threaded)


def _looks_like_sizes(node: Node) -> bool:
    y = node.outputs[0]
    few = len(dims(y)) < 2 and all(isinstance(n, int) and n <= _FEW_SIZES for n in dims(y))
    given = (x for x in (*node.inputs, *node.outputs) if x is not None)
    return few and y.dtype == DataType.INT64 and not any(map(is_float, given))
