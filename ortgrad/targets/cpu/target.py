"""The CPU targets: one with only ONNX Runtime's kernels, and one with generated kernels too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx_ir import Graph, Node, Value

from ortgrad.kernels.codegen.processor import Processor
from ortgrad.kernels.cpu import OPERATORS, CpuBackend
from ortgrad.kernels.fuser.fusion import fuse
from ortgrad.passes import half
from ortgrad.passes.legalize import legalize
from ortgrad.passes.long_sums import shorten_sums
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import Rule, simplify
from ortgrad.passes.sparse_rows import compact_sparse_rows
from ortgrad.passes.split import Costs
from ortgrad.runtime import bridge
from ortgrad.runtime.c_session import CSession
from ortgrad.runtime.kernel_support import has_kernel
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.probes import standard_session
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Pass
from ortgrad.targets.cpu import fusible, rules
from ortgrad.targets.cpu.conv import conv_rules
from ortgrad.targets.cpu.layout import channels_last
from ortgrad.targets.cpu.nchwc import block_size
from ortgrad.targets.cpu.rows.heads import fuse_heads
from ortgrad.targets.cpu.rows.unused import skip_unused_rows
from ortgrad.targets.devices import DeviceTarget, fused_gradients
from ortgrad.targets.workarounds import repairs
from ortgrad.targets.workarounds.defects import defective_kernels


class StandardCpu(DeviceTarget):
    name, device = "cpu", torch.device("cpu")
    _half_operators = half.EXACT  # These are not widened to float32.

    def key(self) -> Any:
        return super().key(), block_size(), bridge.obstacle()

    def prepare(self, graph: Graph) -> None:
        compact_sparse_rows(graph)

    def passes(self) -> Sequence[Pass]:
        runs = functools.partial(has_kernel, self.device)
        return [
            Pass("simplify", simplify),
            Pass("sparse rows", self.prepare),
            Pass("widen", lambda graph: half.widen(graph, self._half_operators)),
            Pass("narrow", half.narrow),
            *self._generate(),
            Pass("lower", lambda graph: lower(graph, self._stock_rules())),
            Pass("simplify bodies", simplify),
            Pass("sums", lambda graph: shorten_sums(graph, float64=True)),
            Pass("legalize", lambda graph: legalize(graph, runs)),
        ]

    def open(self, graph: Lowered, output_devices: Sequence[torch.device]) -> Session:
        return standard_session(graph, output_devices)

    def _generate(self) -> Sequence[Pass]:
        """The passes that generate kernels, which a subclass supplies."""
        return ()

    def _stock_rules(self) -> dict[str, Rule]:
        repaired = {op_type: repairs.RULES[op_type] for op_type in defective_kernels()}
        return {**rules.RULES, **conv_rules(block_size()), **fused_gradients(), **repaired}


class GeneratedCpu(StandardCpu):
    """Nodes that no generated kernel takes are lowered as for the standard target."""

    costs, seeds_dropout, fuses_updates = Costs(free_views=True), True, True
    _half_operators = half.EXACT | {"Update"}

    def __init__(self, processor: Processor, permits: Callable[[Node], bool] | None = None) -> None:
        """`permits` can keep nodes out of generated kernels, to bisect a wrong result."""
        self.processor, self._permits = processor, permits

    def key(self) -> Any:
        return None if self._permits else (super().key(), self.processor)

    def open(self, graph: Lowered, output_devices: Sequence[torch.device]) -> Session:
        return CSession(graph, self.processor)

    def arrange(self, graph: Graph, wrt: Sequence[Value]) -> None:
        super().arrange(graph, wrt)
        channels_last(graph)
        fuse_heads(graph, wrt)
        skip_unused_rows(graph, wrt)

    def _generate(self) -> Sequence[Pass]:
        backend = CpuBackend(self.processor)
        return [
            Pass("open", lambda graph: lower(graph, fusible.RULES, kept=OPERATORS)),
            Pass("simplify opened", simplify),
            Pass("fuse", lambda graph: fuse(graph, backend, self._permits)),
        ]
