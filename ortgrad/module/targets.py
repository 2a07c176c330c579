"""Lowering a graph for a device."""

from __future__ import annotations

import functools

import onnx_ir as ir
import torch

from ortgrad.graph import walk
from ortgrad.graph.values import IR_VERSION
from ortgrad.passes import cpu, half
from ortgrad.passes.cpu_conv import conv_rules
from ortgrad.passes.legalize import legalize
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import simplify
from ortgrad.runtime.nchwc import block_size
from ortgrad.runtime.ort import has_kernel
from ortgrad.runtime.session import Lowered


def lowered(graph: ir.Graph, device: torch.device) -> Lowered:
    """Rewrite the graph with the best kernels that this build has for the device."""
    simplify(graph)
    half.widen(graph)
    lower(graph, {**cpu.RULES, **conv_rules(block_size())} if device.type == "cpu" else {})
    half.narrow(graph, lambda *_: False)
    simplify(graph)
    legalize(graph, functools.partial(has_kernel, device))
    return Lowered.of(graph)


def readable(graph: ir.Graph) -> bytes:
    """A copy in standard operators, with its shapes, for people to look at."""
    graph = walk.extract(graph, graph.inputs, graph.outputs)
    lower(graph)
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
