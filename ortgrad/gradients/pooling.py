"""Gradients of pooling operators."""

from __future__ import annotations

import functools
import math

from onnx_ir import AttrInt64, DataType, Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.gradients.conv import input_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import optional_output
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import DOMAIN, attribute, attributes, dtype, inputs, rank
from ortgrad.graph.windows import Window, window_of
from ortgrad.ops.extrema import arg_extremum
from ortgrad.ops.indexing import spread
from ortgrad.ops.routing import keep_where


@register_gradient("MaxPool", since=8)
def max_pool(op: Builder, node: Node, dy: Value, d_indices: None = None) -> Gradients:
    x = inputs(node)[0]
    flat = _scatter_to_maxima(op, dy, optional_output(node, 1), x)
    if not attribute(node, "storage_order", 0):
        return op.reshape_like(flat, x)
    sizes, perm = op.sizes(x), [0, 1, *range(rank(x) - 1, 1, -1)]
    return op.Transpose(op.reshape(flat, [sizes[axis] for axis in perm]), perm=perm)


@register_gradient("WindowMax", DOMAIN)
def window_max(op: Builder, node: Node, dy: Value, d_indices: None = None) -> Gradients:
    """Turn on the forward node's indices. They are off by default because they are slow."""
    x, indices = inputs(node)[0], optional_output(node, 1)
    node.attributes["indices"] = AttrInt64("indices", 1)
    indices.dtype, indices.shape = DataType.INT64, node.outputs[0].shape
    return op.reshape_like(_scatter_to_maxima(op, dy, indices, x), x)


def _scatter_to_maxima(op: Builder, dy: Value, indices: Value, x: Value) -> Value:
    count, total = op.numel(dy), op.value([op.numel(x)], DataType.INT64)
    return spread(op, op.reshape(dy, [count]), op.reshape(indices, [count]), total, axis=0)


@register_gradient("GlobalMaxPool")
def global_max_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    """As in MaxPool, the first of several tied elements gets the whole gradient."""
    x = inputs(node)[0]
    batch, channels, *image = op.sizes(x)
    rows = op.reshape(x, [batch, channels, product(image)])
    winners = arg_extremum(op, rows, kind="Max", axis=2)
    flat = spread(op, op.reshape(dy, [batch, channels, 1]), winners, op.shape(rows), axis=2)
    return op.reshape_like(flat, x)


@register_gradient("GlobalAveragePool")
def global_average_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    x = inputs(node)[0]
    return op.expand_like(dy / product(op.sizes(x)[2:]), x)


@register_gradient("AveragePool")
def average_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    x, kernel = inputs(node)[0], attribute(node, "kernel_shape")
    window, image = window_of(op, node, kernel), op.sizes(x)[2:]
    counts_pads = attribute(node, "count_include_pad", 0)
    if not attribute(node, "ceil_mode", 0) and (counts_pads or all(p == 0 for p in window.pads)):
        return _unpool(op, dy / math.prod(kernel), x, window)
    divisor = op.cast_like(_valid_counts(op, window, image, op.sizes(dy)[2:]), dy)
    if counts_pads:
        # Kernels differ on whether the part of a window beyond the padding counts in the divisor.
        # Pooling an image of ones shows what this kernel does.
        inside = op.AveragePool(op.full([1, 1, *image], 1, dtype(dy)), **attributes(node))
        return _unpool(op, dy * (inside / divisor), x, window)
    return _unpool(op, dy / divisor, x, window)


@register_gradient("LpPool", since=2)
@register_gradient("GlobalLpPool", since=2)
def lp_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    """The gradient is zero where the norm is zero."""
    x, y, p = inputs(node)[0], node.outputs[0], attribute(node, "p", 2)
    zero = op.Equal(y, 0)
    share = keep_where(op, dy / op.Pow(op.Where(zero, 1, y), p - 1), op.Not(zero))
    if node.op_type == "LpPool":
        share = _unpool(op, share, x, window_of(op, node, attribute(node, "kernel_shape")))
    return share * (x if p == 2 else op.Sign(x) * op.Pow(op.Abs(x), p - 1))


@register_gradient("MaxUnpool")
def max_unpool(op: Builder, node: Node, dy: Value) -> Gradients:
    """As in PyTorch, each of the elements that share an index gets its gradient."""
    x, indices, _ = inputs(node, 3)
    return op.like(op.Gather(op.Reshape(dy, [-1]), indices), x)


def _valid_counts(op: Builder, window: Window, image: list[Size], counts: list[Size]) -> Value:
    """The number of image elements in each window, not counting padding, and at least 1."""
    factors = []
    for axis, (size, count) in enumerate(zip(image, counts, strict=True)):
        positions = window.positions(op, axis, count)
        inside = op.cast(
            op.And(op.GreaterOrEqual(positions, 0), op.Less(positions, size)), DataType.FLOAT
        )
        ones = [1] * (len(image) - axis - 1)
        factors.append(op.reshape(op.ReduceSum(inside, [1]), [count, *ones]))
    return op.Max(functools.reduce(op.Mul, factors), 1)


def _unpool(op: Builder, dy: Value, x: Value, window: Window) -> Value:
    """The transpose of a sum pool: add each element of `dy` to every position in its window."""
    batch, channels, *image = op.sizes(x)
    if not isinstance(channels, int):  # Conv's number of groups is an attribute, so it is static.
        batch, channels = batch * channels, 1
        dy = op.reshape(dy, [batch, 1, *op.sizes(dy)[2:]])
    ones = op.full([channels, 1, *window.kernel], 1, dtype(dy))
    return op.reshape_like(
        input_gradient(op, dy, ones, [batch, channels, *image], window, channels), x
    )
