"""The target for NVIDIA's GPUs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from onnx_ir import Graph

from ortgrad.passes import half
from ortgrad.passes.legalize import legalize
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import simplify
from ortgrad.runtime.lowered import Lowered, cuda_requirements
from ortgrad.runtime.ort import release
from ortgrad.runtime.python_session import CudaSession
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Pass, Role
from ortgrad.targets.cuda import opsets, pinned, placement, ranks, rules, tensor_cores
from ortgrad.targets.devices import DeviceTarget, fused_gradients


class Cuda(DeviceTarget):
    name = "cuda"
    _half_operators = rules.IN_HALF  # These are not widened to float32.

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def passes(self) -> Sequence[Pass]:
        runs = functools.partial(opsets.runs, self.device)
        return [
            Pass("simplify", simplify),
            Pass("widen", lambda graph: half.widen(graph, self._half_operators)),
            *self._generate(),
            # A backward graph uses the indices that its forward graph has checked.
            Pass("check indices", placement.check_indices, (Role.FORWARD, Role.STEP)),
            Pass("lower", lambda graph: lower(graph, {**rules.RULES, **fused_gradients()})),
            Pass("simplify bodies", simplify),
            Pass("narrow", lambda graph: half.narrow(graph, half.ROUNDED_ONCE)),
            Pass("limit ranks", ranks.limit_ranks),
            Pass("legalize", lambda graph: legalize(graph, runs)),
            Pass("keep tensor cores", tensor_cores.keep_tensor_cores),
            Pass("fold constants", placement.fold_constants),
            Pass("avoid pinned memory", lambda graph: pinned.avoid_pinned_memory(graph, release())),
            Pass("place", placement.place),
            Pass("choose opset", lambda graph: opsets.choose_opset(graph, self.device)),
        ]

    def compile(
        self, graph: Graph, role: Role, after: Callable[[str, Graph], object] | None = None
    ) -> Lowered:
        self.lower(graph, role, after)
        return Lowered.of(graph, cuda_requirements(graph))

    def open(self, graph: Lowered, output_devices: Sequence[torch.device]) -> Session:
        return CudaSession(graph, self.device, output_devices)

    def _generate(self) -> Sequence[Pass]:
        """The passes that generate kernels, which a subclass supplies."""
        return ()
