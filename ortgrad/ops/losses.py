"""Losses that are shared by the translations and by exported training graphs."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.ops.routing import with_slopes


@formula
def binary_cross_entropies(op: Builder, p: Value, target: Value) -> Value:
    """The element-wise loss.

    As in PyTorch, the logarithms are at least -100 and the derivative's denominator at least 1e-12.
    """
    rest = 1 - p
    log, log_rest = op.Log(p), op.Log(rest)
    loss = (target - 1) * op.Max(log_rest, -100) - target * op.Max(log, -100)
    slope = (p - target) / op.Max(p * rest, 1e-12)
    return with_slopes(op, loss, p, slope, target, log_rest - log)
