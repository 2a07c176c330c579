"""The target that `Trainer` uses to fuse an exported graph into generated kernels."""

from __future__ import annotations

from collections.abc import Sequence

from ortgrad.graph import inference
from ortgrad.kernels.codegen.processor import Processor
from ortgrad.kernels.cpu import OPERATORS, CpuBackend
from ortgrad.kernels.fuser.fusion import fuse
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import simplify
from ortgrad.targets.base import Pass, Target
from ortgrad.targets.cpu import fusible


class ExportedCpu(Target):
    """Every node of the file has a stock kernel already, so unfused nodes need no rewriting."""

    name = "cpu"

    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    def passes(self) -> Sequence[Pass]:
        return [
            Pass("infer", inference.infer_graph),
            Pass("open", lambda graph: lower(graph, fusible.RULES, kept=OPERATORS)),
            Pass("simplify", simplify),
            Pass("fuse", lambda graph: fuse(graph, CpuBackend(self._processor))),
            Pass("lower", lower),
        ]
