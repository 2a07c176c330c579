"""Lowering a graph for a device, and opening it in ONNX Runtime."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir
import torch

from ortgrad.passes import cpu
from ortgrad.passes.cpu_conv import conv_rules
from ortgrad.passes.legalize import legalize
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import simplify
from ortgrad.runtime.nchwc import block_size
from ortgrad.runtime.ort import has_kernel
from ortgrad.runtime.session import Session


def open_session(
    graph: ir.Graph, device: torch.device, output_devices: Sequence[torch.device]
) -> Session:
    simplify(graph)
    lower(graph, {**cpu.RULES, **conv_rules(block_size())} if device.type == "cpu" else {})
    simplify(graph)
    legalize(graph, functools.partial(has_kernel, device))
    return Session(graph, device, output_devices)
