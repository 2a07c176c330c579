"""Operators that steer a gradient."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator


@operator
def stop_gradient(op: Builder, x: Value) -> Value:
    return x


@operator
def straight_through(op: Builder, value: Value, proxy: Value) -> Value:
    """The data of `value` with the gradient of `proxy`, which is not computed for its own sake."""
    return value


@operator
def tied(op: Builder, value: Value, other: Value) -> Value:
    """`value`. Whatever depends on it gives `other` a gradient too, if only one of zeros."""
    return value


@operator
def untied(op: Builder, value: Value, other: Value) -> Value:
    """`value`, which requires a gradient if `other` does, and yet gives it none."""
    return value


@operator
def share_if_positive(op: Builder, x: Value, count: Value) -> Value:
    """`x`. A gradient is divided by `count` only where it is positive, as in `segment_reduce`."""
    return x


@operator
def recalled(op: Builder, value: Value, record: Value) -> Value:
    """`value`, which is differentiated as ever, but never computed: `record` holds its data."""
    return value


@operator
def keep_where(op: Builder, x: Value, mask: Value) -> Value:
    """`x` where the mask holds and zero elsewhere, even where `x` is not finite."""
    return op.Where(mask, x, 0)


@operator
def with_slopes(op: Builder, value: Value, *pairs: Value) -> Value:
    """`value`, whose element-wise derivatives are given as `x1, slope1, x2, slope2, ...`."""
    return value


@operator
def scale_where(op: Builder, x: Value, mask: Value, *, scale: float) -> Value:
    """`x` times `scale` where the mask holds and times zero elsewhere: dropout."""
    return x * (op.cast_like(mask, x) * scale)
