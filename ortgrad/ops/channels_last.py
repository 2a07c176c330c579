"""Operators on images that are laid out as [batch, *image, channels]. Weights are as in Conv."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.sizes import product
from ortgrad.graph.values import rank
from ortgrad.graph.windows import entries, shaped
from ortgrad.ops.conv import conv_input_grad, conv_weight_grad
from ortgrad.ops.indexing import spread
from ortgrad.ops.pools import window_max


def to_last(count: int) -> list[int]:
    """The Transpose that moves the channels of a tensor of this rank to the end."""
    return [0, *range(2, count), 1]


def to_first(count: int) -> list[int]:
    return [0, count - 1, *range(1, count - 1)]


def _first(op: Builder, x: Value) -> Value:
    return op.Transpose(x, perm=to_first(rank(x)))


def _last(op: Builder, y: Value, shape: Value) -> Value:
    return shaped(op.Transpose(y, perm=to_last(rank(y))), entries(op, shape, rank(y)))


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
    """A Conv, or its input's gradient if `transposed`. The result has `shape`."""
    if not transposed:
        return _last(op, op.Conv(_first(op, x), w, bias, **settings), shape)
    batch, *image, channels = entries(op, shape, rank(x))
    sizes = op.value([batch, channels, *image], DataType.INT64)
    y = _last(op, conv_input_grad(op, _first(op, x), w, sizes, **settings), shape)
    return y if bias is None else y + bias


@operator
def channels_last_weight_grad(
    op: Builder, x: Value, dy: Value, shape: Value, **settings: Any
) -> Value:
    """The gradient of a Conv's weight, which has `shape`."""
    return conv_weight_grad(op, _first(op, x), _first(op, dy), shape, **settings)


@operator
def channels_last_max_pool(
    op: Builder, x: Value, shape: Value, **settings: Any
) -> tuple[Value, Value]:
    """The maxima, which have `shape`, and the pixel of its image that each came from."""
    y, places = window_max(op, _first(op, x), indices=1, **settings)
    winners = op.cast(op.Mod(places, product(op.sizes(x)[1:-1])), DataType.INT32)
    return _last(op, y, shape), _last(op, op.like(winners, y), shape)


@operator
def channels_last_max_pool_grad(
    op: Builder, dy: Value, winners: Value, shape: Value, **settings: Any
) -> Value:
    """The gradient of the pool's input, which has `shape`."""
    batch, *image, channels = sizes = entries(op, shape, rank(dy))
    lines = [batch, product(op.sizes(dy)[1:-1]), channels]
    given = (op.reshape(x, lines) for x in (dy, op.cast(winners, DataType.INT64)))
    whole = op.value([batch, product(image), channels], DataType.INT64)
    return op.reshape(spread(op, *given, whole, axis=1), sizes)
