"""Operators that control where a gradient flows. Most of them do not change the value."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator


@operator
def stop_gradient(op: Builder, x: Value) -> Value:
    return x


@operator
def straight_through(op: Builder, value: Value, proxy: Value) -> Value:
    """`value`, with the gradient of `proxy`. `proxy` is computed only if that gradient reads it."""
    return value


@operator
def depends_on(op: Builder, value: Value, other: Value) -> Value:
    """`value`. Any result that depends on it also gives `other` a gradient, at least of zeros."""
    return value


@operator
def requires_grad_like(op: Builder, value: Value, other: Value) -> Value:
    """`value`, marked as requiring a gradient if `other` does. `other` gets no gradient from it."""
    return value


@operator
def divide_positive_grad(op: Builder, x: Value, count: Value) -> Value:
    """`x`. Backward divides only positive gradients by `count`, as `segment_reduce` does."""
    return x


@operator
def from_saved(op: Builder, value: Value, saved: Value) -> Value:
    """`value`, which is differentiated as usual but never computed, as `saved` holds its data."""
    return value


@operator
def keep_where(op: Builder, x: Value, mask: Value) -> Value:
    """`x` where the mask holds and zero elsewhere, even where `x` is not finite."""
    return op.Where(mask, x, 0)


@operator
def with_slopes(op: Builder, value: Value, *pairs: Value) -> Value:
    """`value`, with explicit element-wise derivatives given as `x1, slope1, x2, slope2, ...`."""
    return value


@operator
def scale_where(op: Builder, x: Value, mask: Value, *, scale: float) -> Value:
    """Dropout: `x` times `scale` where the mask is true, and `x` times zero elsewhere."""
    return x * (op.cast_like(mask, x) * scale)
