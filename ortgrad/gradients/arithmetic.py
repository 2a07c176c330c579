"""Gradients of element-wise operators that have two or more inputs."""

from __future__ import annotations

import functools

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import optional_output
from ortgrad.graph.values import inputs, scalar
from ortgrad.ops.routing import keep_where


@register_gradient("Add")
@register_gradient("Sum")
def add(op: Builder, node: Node, dy: Value) -> Gradients:
    return [dy] * len(node.inputs)


@register_gradient("Mean")
def mean(op: Builder, node: Node, dy: Value) -> Gradients:
    return [dy / len(node.inputs)] * len(node.inputs)


@register_gradient("Sub")
def sub(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy, -dy


@register_gradient("Mul")
def mul(op: Builder, node: Node, dy: Value) -> Gradients:
    a, b = node.inputs
    return dy * b if op.wants(a) else None, dy * a if op.wants(b) else None


@register_gradient("Div")
def div(op: Builder, node: Node, dy: Value) -> Gradients:
    (a, b), y = node.inputs, node.outputs[0]
    # `db` does not reuse `dy / b`, which may overflow where `y` is 0.
    db = -(dy * (y / b)) if op.wants(b) else None
    return dy / b if op.wants(a) else None, db


@register_gradient("Mod")
def mod(op: Builder, node: Node, dy: Value) -> Gradients:
    a, b = node.inputs
    return dy, dy * op.Round((node.outputs[0] - a) / b)


@register_gradient("Pow")
def power(op: Builder, node: Node, dy: Value) -> Gradients:
    x, raw_exponent = inputs(node)
    if (constant := scalar(raw_exponent)) is not None:
        if constant == 0:
            return None
        lowered = x if constant == 2 else op.Pow(x, constant - 1)
        return dy * (lowered * constant)
    exponent, y = op.cast_like(raw_exponent, x), node.outputs[0]
    slope = exponent * op.Pow(x, exponent - 1)
    dx = keep_where(op, dy * slope, op.Not(op.Equal(exponent, 0)))
    # The derivative of 0 ** e in e is 0 for e >= 0, although log(0) is not finite.
    flat = op.And(op.Equal(x, 0), op.GreaterOrEqual(exponent, 0))
    growth = keep_where(op, y * op.Log(x), op.Not(flat))
    return dx, op.cast_like(dy * growth, raw_exponent) if op.wants(raw_exponent) else None


@register_gradient("Max")
@register_gradient("Min")
def extreme(op: Builder, node: Node, dy: Value) -> Gradients:
    """Tied inputs share the gradient evenly. At a NaN, every input gets the whole gradient."""
    loses = op.Less if node.op_type == "Max" else op.Greater
    if len(node.inputs) == 2:  # As in PyTorch, this does not need the output to be saved.
        a, b = node.inputs
        share = dy / (op.cast_like(op.Equal(a, b), dy) + 1)
        return [keep_where(op, share, op.Not(loses(x, other))) for x, other in ((a, b), (b, a))]
    y = node.outputs[0]
    ties = functools.reduce(op.Add, [op.cast_like(op.Equal(x, y), dy) for x in node.inputs])
    share = dy / op.Max(ties, 1)
    return [keep_where(op, share, op.Not(loses(x, y))) for x in node.inputs]


@register_gradient("Clip", since=11)
def clip(op: Builder, node: Node, dy: Value) -> Gradients:
    """At a bound, the gradient goes to `x`. If `low > high`, it goes to `high`."""
    x, low, high = inputs(node, 3)
    below = None if low is None else op.Less(x, low)
    dx = dy if low is None else keep_where(op, dy, op.GreaterOrEqual(x, low))
    d_low = None if low is None else keep_where(op, dy, below)
    if high is None:
        return dx, d_low
    above = op.Greater(x if low is None else op.Max(x, low), high)
    d_low = None if low is None else keep_where(op, d_low, op.Not(above))
    return keep_where(op, dx, op.LessOrEqual(x, high)), d_low, keep_where(op, dy, above)


@register_gradient("Dropout")
def dropout(op: Builder, node: Node, dy: Value, d_mask: None = None) -> Gradients:
    """The ratio gets the gradient of the scale `1 / (1 - ratio)`, with the mask held fixed."""
    x, raw_ratio, training = inputs(node, 3)
    if training is None or scalar(training) is False:
        return dy
    ratio = op.cast_like(0.5 if raw_ratio is None else raw_ratio, dy)
    scale = op.Where(training, op.Reciprocal(1 - ratio), 1)
    dx = dy * (op.cast_like(optional_output(node, 1), dy) * scale)
    if not op.wants(raw_ratio):
        return dx
    d_ratio = keep_where(op, op.ReduceSum(dx * x, keepdims=0) * scale, training)
    return dx, op.cast_like(op.reshape_like(d_ratio, raw_ratio), raw_ratio)
