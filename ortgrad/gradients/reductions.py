"""Gradients of reductions, cumulative sums and TopK."""

from __future__ import annotations

import sys

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import product
from ortgrad.graph.values import DOMAIN, attribute, dtype, inputs, integers, rank
from ortgrad.ops.indexing import spread
from ortgrad.ops.routing import keep_where
from ortgrad.ops.scans import log_cum_sum_exp


class Reduction:
    """The axes of a Reduce node, in whichever form its opset gives them."""

    def __init__(self, op: Builder, node: Node) -> None:
        self.op, self.x, self.y = op, inputs(node)[0], node.outputs[0]
        self.axes = integers(node, "axes", 1) or None
        self.noop = attribute(node, "noop_with_empty_axes", 0)
        self.keepdims = attribute(node, "keepdims", 1)

    def restore(self, reduced: Value) -> Value:
        """Put the reduced axes back, with length 1, so that the value broadcasts to the input."""
        if self.keepdims or self.axes is None:
            return reduced
        return self.op.Unsqueeze(
            reduced, self.axes
        )  # Axes that are empty at run time give a scalar.

    def reduce(self, op_type: str, value: Value) -> Value:
        """Reduce another value over the node's axes, keeping those axes."""
        if self.axes is None and self.noop:
            return value
        return self.op.emit(op_type, value, self.axes, noop_with_empty_axes=self.noop)

    def count(self, like: Value) -> Value:
        """The number of elements that are reduced to each result, in the type of `like`."""
        op = self.op
        if isinstance(self.axes, list) and self.x.shape is not None:
            return op.cast_like(product([op.size(self.x, axis) for axis in self.axes]), like)
        if self.axes is None and self.x.shape is not None:
            return op.cast_like(1 if self.noop else op.numel(self.x), like)
        return op.cast_like(op.Size(self.x) / op.Max(op.Size(self.y), 1), like)


@register_gradient("ReduceSum")
def reduce_sum(op: Builder, node: Node, dy: Value) -> Gradients:
    r = Reduction(op, node)
    return op.expand_like(r.restore(dy), r.x)


@register_gradient("ReduceMean")
def reduce_mean(op: Builder, node: Node, dy: Value) -> Gradients:
    r = Reduction(op, node)
    return op.expand_like(r.restore(dy / r.count(dy)), r.x)


@register_gradient("ReduceMax")
@register_gradient("ReduceMin")
@register_gradient("Extremum", DOMAIN)
def reduce_extreme(op: Builder, node: Node, dy: Value) -> Gradients:
    """Ties share the gradient evenly."""
    r = Reduction(op, node)
    if r.axes is None and r.noop:
        return dy
    wins = op.Equal(r.x, r.restore(r.y))
    if nan_is_tie := attribute(node, "nan_is_tie", 0):
        wins = op.Or(wins, op.IsNaN(r.x))
    mask = op.cast_like(wins, dy)
    share = r.restore(dy) / r.reduce("ReduceSum", mask)
    return keep_where(op, share, wins) if nan_is_tie else share * mask


@register_gradient("ReduceSumSquare")
def reduce_sum_square(op: Builder, node: Node, dy: Value) -> Gradients:
    r = Reduction(op, node)
    return r.restore(dy * 2) * r.x


@register_gradient("ReduceL1")
def reduce_l1(op: Builder, node: Node, dy: Value) -> Gradients:
    r = Reduction(op, node)
    return r.restore(dy) * op.Sign(r.x)


@register_gradient("ReduceL2")
def reduce_l2(op: Builder, node: Node, dy: Value) -> Gradients:
    """The gradient is zero where the norm is zero."""
    r = Reduction(op, node)
    zero = op.Equal(r.y, 0)
    return r.restore(keep_where(op, dy / op.Where(zero, 1, r.y), op.Not(zero))) * r.x


@register_gradient("ReduceLogSum")
def reduce_log_sum(op: Builder, node: Node, dy: Value) -> Gradients:
    r = Reduction(op, node)
    return op.expand_like(r.restore(dy) / r.reduce("ReduceSum", r.x), r.x)


@register_gradient("ReduceLogSumExp")
def reduce_log_sum_exp(op: Builder, node: Node, dy: Value) -> Gradients:
    r = Reduction(op, node)
    return r.restore(dy) * op.Exp(r.x - r.restore(r.y))


@register_gradient("CumSum")
def cumsum(op: Builder, node: Node, dy: Value) -> Gradients:
    reverse, exclusive = attribute(node, "reverse", 0), attribute(node, "exclusive", 0)
    return op.CumSum(dy, node.inputs[1], reverse=not reverse, exclusive=exclusive)


@register_gradient("LogCumSumExp", DOMAIN)
def log_cumsum_exp(op: Builder, node: Node, dy: Value) -> Gradients:
    """The sums are computed in log space, so positive and negative cotangents are summed apart."""
    x, y = inputs(node)[0], node.outputs[0]
    axis, reverse = attribute(node, "axis"), not attribute(node, "reverse")

    def positive_part(signed: Value) -> Value:
        # Subnormals count as 0: Exp in float64 can return one in place of 0, and a second
        # derivative would divide by it.
        positive = op.Not(op.LessOrEqual(signed, sys.float_info.min))
        log = op.Where(positive, op.Log(op.Where(positive, signed, 1)), float(dtype(x).min))
        return op.Exp(log_cum_sum_exp(op, log - y, axis=axis, reverse=reverse) + x)

    return positive_part(dy) - positive_part(-dy)


@register_gradient("TopK")
def top_k(op: Builder, node: Node, dy: Value, d_indices: None) -> Gradients:
    x = inputs(node)[0]
    axis = attribute(node, "axis", -1) % rank(x)
    return spread(op, dy, node.outputs[1], op.shape(x), axis=axis)
