"""Lowering a graph for a device."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx_ir as ir
import torch

from ortgrad.graph import walk
from ortgrad.graph.values import IR_VERSION
from ortgrad.passes import half
from ortgrad.passes.legalize import legalize
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import Rule, simplify
from ortgrad.runtime.kernels import has_kernel
from ortgrad.runtime.lowered import Lowered, needs_of
from ortgrad.runtime.ort import is_training_build
from ortgrad.targets import training_kernels
from ortgrad.targets.cpu import rules as cpu
from ortgrad.targets.cpu.conv import conv_rules
from ortgrad.targets.cpu.nchwc import block_size
from ortgrad.targets.cuda import placement
from ortgrad.targets.cuda import rules as cuda
from ortgrad.targets.workarounds import repairs
from ortgrad.targets.workarounds.defects import defective_kernels


def lowered(graph: ir.Graph, device: torch.device) -> Lowered:
    """Rewrite the graph with the best kernels that this build has for the device."""
    return (for_cpu if device.type == "cpu" else for_cuda)(graph, device)


def for_cpu(graph: ir.Graph, device: torch.device) -> Lowered:
    simplify(graph)
    cpu.prepare(graph)
    half.widen(graph)
    half.narrow(graph)
    mended = {op_type: repairs.RULES[op_type] for op_type in defective_kernels()}
    lower(graph, {**cpu.RULES, **conv_rules(block_size()), **_fused_gradients(), **mended})
    simplify(graph)
    legalize(graph, functools.partial(has_kernel, device))
    return Lowered.of(graph)


def for_cuda(graph: ir.Graph, device: torch.device) -> Lowered:
    simplify(graph)
    # A backward graph uses the indices that its forward graph has checked.
    checked = graph.name != "backward" and placement.check_indices(graph)
    half.widen(graph, cuda.IN_HALF)
    lower(graph, {**cuda.RULES, **_fused_gradients()})
    simplify(graph)
    half.narrow(graph, half.ROUNDED_ONCE)
    legalize(graph, functools.partial(has_kernel, device))
    placement.fold_constants(graph)
    placement.place(graph)
    return Lowered.of(graph, needs_of(graph, checked))


def _fused_gradients() -> Mapping[str, Rule]:
    return training_kernels.RULES if is_training_build() else {}


def readable(graph: ir.Graph) -> bytes:
    """A copy in standard operators, with its shapes, for people to look at."""
    graph = walk.extract(graph, graph.inputs, graph.outputs)
    lower(graph)
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
