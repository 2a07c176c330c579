"""The CUDA target with Triton kernels. Nodes that no kernel takes use the standard lowering."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx_ir import Graph, Node, Value

from ortgrad.capture.library_calls import Family
from ortgrad.errors import UnsupportedError
from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import DOMAIN, attribute, attributes, inputs
from ortgrad.kernels.fuser.fusion import fuse
from ortgrad.kernels.fuser.inlining import FUSIBLE
from ortgrad.kernels.launch import Launch
from ortgrad.kernels.triton.backend import TritonBackend
from ortgrad.ops.norms import (
    all_but_channels,
    inverse_deviation,
    moments,
    per_channel,
    rescale,
    widen,
)
from ortgrad.passes import half
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import simplify
from ortgrad.passes.split import Costs
from ortgrad.runtime.gpu import Gpu
from ortgrad.runtime.gpu_operators import WithGpuKernels
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.ort import start_cuda
from ortgrad.runtime.python_session import CudaSession
from ortgrad.runtime.session import RunError, Session
from ortgrad.targets import fusible
from ortgrad.targets.base import Pass, Role
from ortgrad.targets.cpu.target import StandardCpu
from ortgrad.targets.cuda import placement, rules
from ortgrad.targets.cuda.library import families as library
from ortgrad.targets.cuda.reductions import split_reductions
from ortgrad.targets.cuda.target import Cuda
from ortgrad.targets.cuda.trials import Trials
from ortgrad.targets.devices import DeviceTarget


class GeneratedCudaSession(WithGpuKernels, CudaSession):
    pass


class GeneratedCuda(Cuda):
    costs, seeds_dropout, fuses_updates = Costs(free_views=True, stage_payoff=4), True, True
    # A kernel computes in float32, and rounds where the casts say.
    _half_operators = (rules.IN_HALF - FUSIBLE) | half.EXACT | library.IN_HALF | {"Update"}

    def __init__(self, gpu: Gpu, permits: Callable[[Node], bool] | None = None) -> None:
        """`permits` can keep nodes out of the kernels, to find one that is at fault."""
        super().__init__(gpu.device)
        self.gpu, self._permits = gpu, permits
        on_the_cpu = functools.partial(on_stock_kernels, StandardCpu())
        self._library = library.Library(gpu, on_the_cpu, self._untried)

    def offers(self, family: Family, dtype: torch.dtype) -> bool:
        return self._library.offers(family, dtype)

    def _untried(self, calls: library.Library) -> DeviceTarget:
        """A target on which to try these library calls. It generates no kernel."""
        target = copy.copy(self)
        target._library, target._permits = calls, lambda _: False
        return target

    def key(self) -> Any:
        return None if self._permits else (super().key(), self.gpu.identity)

    def open(self, graph: Lowered, output_devices: Sequence[torch.device]) -> Session:
        return GeneratedCudaSession(self.gpu, graph, self.device, output_devices)

    def arrange(self, graph: Graph, wrt: Sequence[Value]) -> None:
        super().arrange(graph, wrt)
        op = Builder(graph)
        for node in graph:
            if (node.domain, node.op_type) == (DOMAIN, "BatchNorm"):
                rewrite(op, node, _batch_norm)

    def _generate(self) -> Sequence[Pass]:
        backend = TritonBackend(self._admit)
        calls = self._library.rules()
        kept = FUSIBLE.union(backend.schedules, rules.RULES)
        return [
            Pass("narrow", half.narrow),
            Pass("open", lambda graph: lower(graph, fusible.RULES | calls, kept=kept)),
            Pass("sort", Graph.sort),  # One call may stand for two nodes.
            Pass("simplify opened", simplify),
            Pass("separate biases", _separate_biases),
            Pass("split reductions", split_reductions),
            Pass("fuse", lambda graph: fuse(graph, backend, self._permits)),
        ]

    def _admit(self, *kernel: Any) -> Launch | None:
        if self.device.type == "cuda":  # A missing library must be an error, not a failed trial.
            start_cuda(self.device)
        return Trials(self.gpu, self._oracle).admit(*kernel)

    def _oracle(self, body: Graph) -> Callable[[list[torch.Tensor]], list[torch.Tensor] | None]:
        """The body on the kernels that would run in its place, or on the CPU if CUDA lacks one."""
        try:
            return on_stock_kernels(
                Cuda(self.device), walk.extract(body, body.inputs, body.outputs)
            )
        except UnsupportedError:
            return on_stock_kernels(StandardCpu(), body)


def on_stock_kernels(target: DeviceTarget, body: Graph) -> Callable[..., Any]:
    """The body as a function, which returns None for a bad index in place of asserting."""
    count = len(body.outputs)
    placement.check_indices(body)
    notes.CHECKED.set(body, False)
    lowered = target.compile(body, Role.BACKWARD)
    session = target.open(lowered, [target.device] * len(lowered.outputs))

    def run(given: list[torch.Tensor]) -> list[torch.Tensor] | None:
        try:
            results = session.run([x.to(target.device) for x in given])
        except RunError:  # The CPU's kernels raise for a bad index.
            return None
        return results[:count] if all(results[count:]) else None

    return run


def _batch_norm(op: Builder, node: Node) -> Any:
    """Decompose batch norm so that backward saves the input, not a centred float32 copy."""
    (x, weight, bias), centred = inputs(node), node.outputs[1]
    if centred.uses() or centred.is_graph_output():
        return None
    mean, variance = moments(op, x, axes=(axes := all_but_channels(x)))
    inverse = inverse_deviation(op, variance, attribute(node, "epsilon"))
    gain = op.Mul(per_channel(op, weight, x), inverse)
    y = rescale(op, x, mean, gain, per_channel(op, bias, x), axes=axes)
    return y, None, *(op.reshape_like(value, weight) for value in (mean, variance))


def _separate_biases(graph: Graph) -> None:
    """ONNX Runtime's Gemm launches a kernel for its bias. A separate Add can be fused instead."""

    def rule(op: Builder, node: Node) -> Any:
        a, b, bias = inputs(node, 3)
        if bias is None or attribute(node, "beta", 1) != 1:
            return None
        product = op.like(op.Gemm(a, b, **attributes(node)), node.outputs[0])
        return op.cast_like(op.Add(widen(op, product), widen(op, bias)), product)

    for body in walk.all_graphs(graph):
        op = Builder(body)
        for node in [node for node in body if node.op_type == "Gemm"]:
            rewrite(op, node, rule)
