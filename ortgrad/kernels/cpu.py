"""Fusion's backend for the CPU, which writes each kernel in LLVM's text."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_ir import DataType, Graph, Node

from ortgrad.graph.values import dims, is_float
from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.processor import Processor
from ortgrad.kernels.fuser.fusion import Fusion, Parts, Written
from ortgrad.kernels.fuser.grouping import group
from ortgrad.kernels.fuser.inlining import FUSIBLE, Inliner
from ortgrad.kernels.schedules.loop_nests import LoopNest, LoopPlan
from ortgrad.kernels.schedules.registry import SCHEDULES

OPERATORS = FUSIBLE.union(SCHEDULES)
_FEW_SIZES = 8


class CpuBackend:
    schedules = SCHEDULES

    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    def size_arithmetic(self, graph: Graph) -> Callable[[Node], bool]:
        return _looks_like_sizes

    def gather(self, graph: Graph, inliner: Inliner) -> Sequence[Parts]:
        return [[home.members] for home in group(graph, inliner, LoopPlan)]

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
                plan = LoopPlan.of(members)
                assert plan is not None
                LoopNest(k, plan, fusion.outputs).write()
                kind = "Reduction" if plan.reductions else "Pointwise"
        return Written(kind, list(k.inputs), list(k.outputs), str(k), k.threaded)


def _looks_like_sizes(node: Node) -> bool:
    y = node.outputs[0]
    few = len(dims(y)) < 2 and all(isinstance(n, int) and n <= _FEW_SIZES for n in dims(y))
    given = (x for x in (*node.inputs, *node.outputs) if x is not None)
    return few and y.dtype == DataType.INT64 and not any(map(is_float, given))
