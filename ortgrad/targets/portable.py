"""Forms that ONNX Runtime's graph optimizer, which is on where files run, leaves correct."""

from __future__ import annotations

from typing import Any

from onnx_ir import Node

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import inputs
from ortgrad.passes.simplify import Rule


def _matmul(op: Builder, node: Node) -> Any:
    """It fuses a Transpose into the product, and then ignores it if the other side is a vector."""
    a, b = inputs(node)
    if a.shape is None or b.shape is None or len(b.shape) != 1 or len(a.shape) < 2:
        return None
    return op.Squeeze(op.MatMul(a, op.Unsqueeze(b, [1])), [-1])


RULES: dict[str, Rule] = {"MatMul": _matmul}
