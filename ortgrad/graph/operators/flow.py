"""Operators that steer a gradient."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator


@operator
def stop_gradient(op: Builder, x: Value) -> Value:
    return x


@operator
def surrogate(op: Builder, value: Value, proxy: Value) -> Value:
    """The data of `value` with the gradient of `proxy`, which is not computed for its own sake."""
    return value


@operator
def keep_where(op: Builder, x: Value, mask: Value) -> Value:
    """`x` where the mask holds and zero elsewhere, even where `x` is not finite."""
    return op.Where(mask, x, 0)
