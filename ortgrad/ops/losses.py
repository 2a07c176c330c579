"""Losses that both PyTorch's operators and ONNX models are given."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.ops.routing import with_slopes


def binary_cross_entropies(op: Builder, p: Value, target: Value) -> Value:
    """PyTorch bounds the logarithms at -100, and the slope's denominator at 1e-12."""
    rest = op.Sub(1, p)
    log, log_rest = op.Log(p), op.Log(rest)
    loss = op.Sub(
        op.Mul(op.Sub(target, 1), op.Max(log_rest, -100)), op.Mul(target, op.Max(log, -100))
    )
    slope = op.Div(op.Sub(p, target), op.Max(op.Mul(p, rest), 1e-12))
    return with_slopes(op, loss, p, slope, target, op.Sub(log_rest, log))
