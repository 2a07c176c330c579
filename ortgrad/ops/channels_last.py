"""Operators on images in the layout [batch, *image, channels]. Weights keep Conv's layout."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.sizes import product
from ortgrad.graph.values import rank
from ortgrad.graph.windows import as_sizes, with_shape
from ortgrad.ops.conv import conv_input_grad, conv_weight_grad
from ortgrad.ops.indexing import spread
from ortgrad.ops.pooling import window_max


def to_last(count: int) -> list[int]:
    """The permutation that moves the channels of a tensor of rank `count` to the last axis."""
    return [0, *range(2, count), 1]


def to_first(count: int) -> list[int]:
    """The inverse of `to_last`."""
    return [0, count - 1, *range(1, count - 1)]


def _channels_first(op: Builder, x: Value) -> Value:
    return op.Transpose(x, perm=to_first(rank(x)))


def _channels_last(op: Builder, y: Value, shape: Value) -> Value:
    return with_shape(op.Transpose(y, perm=to_last(rank(y))), as_sizes(op, shape, rank(y)))


@operator
def channels_last_conv(
    op: Builder,
    x: Value,
    w: Value,
    shape: Value,
    bias: Value | None = None,
    *,
    transposed: int,
    **settings: Any,
) -> Value:
    """A Conv, or the gradient of a Conv's input if `transposed`. The result has `shape`."""
    if not transposed:
        return _channels_last(op, op.Conv(_channels_first(op, x), w, bias, **settings), shape)
    batch, *image, channels = as_sizes(op, shape, rank(x))
    sizes = op.value([batch, channels, *image], DataType.INT64)
    y = _channels_last(op, conv_input_grad(op, _channels_first(op, x), w, sizes, **settings), shape)
    return y if bias is None else y + bias


@operator
def channels_last_weight_grad(
    op: Builder, x: Value, dy: Value, shape: Value, **settings: Any
) -> Value:
    """The gradient of a Conv's weight, which has `shape`."""
    return conv_weight_grad(op, _channels_first(op, x), _channels_first(op, dy), shape, **settings)


@operator
def channels_last_max_pool(
    op: Builder, x: Value, shape: Value, **settings: Any
) -> tuple[Value, Value]:
    """The maxima, which have `shape`, and the flat pixel index of each within its image."""
    y, indices = window_max(op, _channels_first(op, x), indices=1, **settings)
    winners = op.cast(op.Mod(indices, product(op.sizes(x)[1:-1])), DataType.INT32)
    return _channels_last(op, y, shape), _channels_last(op, op.like(winners, y), shape)


@operator
def channels_last_max_pool_grad(
    op: Builder, dy: Value, winners: Value, shape: Value, **settings: Any
) -> Value:
    """The gradient of the pool's input, which has `shape`."""
    batch, *image, channels = sizes = as_sizes(op, shape, rank(dy))
    dy_sizes = [batch, product(op.sizes(dy)[1:-1]), channels]
    operands = (op.reshape(x, dy_sizes) for x in (dy, op.cast(winners, DataType.INT64)))
    dx_sizes = op.value([batch, product(image), channels], DataType.INT64)
    return op.reshape(spread(op, *operands, dx_sizes, axis=1), sizes)
