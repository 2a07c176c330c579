"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import rank
from ortgrad.ops import norms
from ortgrad.ops.flow import stop_gradient
from ortgrad.ops.norms import (
    all_but_channels,
    inverse_deviation,
    normalize,
    per_channel,
)

Optional = Value | None
# Normalising so few elements leaves a gradient that is mostly cancellation, too much for float32.
_SHORT = 4


def _affine(op: Translator, x: Value, weight: Optional, bias: Optional) -> Value:
    x = x if weight is None else op.Mul(x, per_channel(op, op.cast_like(weight, x), x))
    return x if bias is None else op.Add(x, per_channel(op, op.cast_like(bias, x), x))


@translation(aten.layer_norm.default)
def layer_norm(
    op: Translator,
    x: Value,
    shape: list[Size],
    weight: Optional,
    bias: Optional,
    eps: float,
    *_: bool,
) -> Value:
    x, weight, bias = op.promote(x, weight, bias)
    first, length = rank(x) - len(shape), product(shape)
    if isinstance(length, int) and length <= _SHORT:
        x, weight, bias = (v and op.cast(v, DataType.DOUBLE) for v in (x, weight, bias))
    if x.dtype == DataType.FLOAT and 0 not in shape:  # Its epsilon and statistics are float32.
        weight = weight or op.full(shape, 1, x.dtype)
        return op.LayerNormalization(x, weight, bias, axis=first, epsilon=eps)
    y = normalize(op, x, axes=list(range(first, rank(x))), epsilon=eps)[0]
    y = y if weight is None else op.Mul(y, weight)
    return y if bias is None else op.Add(y, bias)


@translation(aten.native_layer_norm.default)
def native_layer_norm(op: Translator, x: Value, shape: list[Size], *rest: Any) -> list[Value]:
    axes, eps = list(range(rank(x) - len(shape), rank(x))), rest[-1]
    _, *statistics = normalize(op, *op.promote(x), axes=axes, epsilon=eps)
    return [layer_norm(op, x, shape, *rest), *_saved(op, statistics, eps)]


def _saved(op: Translator, statistics: list[Value], eps: float, live: bool = False) -> list[Value]:
    """The mean and the inverse deviation, as the `native` operators return them."""
    mean, variance = (value if live else stop_gradient(op, value) for value in statistics)
    sizes = [op.size_of(size) for size in op.results[1].shape]
    if sizes == [0]:  # Batch norm saves nothing unless it trains.
        return [op.full(sizes, 0, op.result_dtype)] * 2
    return [op.reshape(value, sizes) for value in (mean, inverse_deviation(op, variance, eps))]


@translation(aten.group_norm.default)
def group_norm(
    op: Translator, x: Value, groups: int, weight: Optional, bias: Optional, eps: float, *_: bool
) -> Value:
    grouped = _grouped(op, x, groups)
    normal = layer_norm(op, grouped, op.sizes(grouped)[2:], None, None, eps)
    return _affine(op, op.reshape_like(normal, x), weight, bias)


def _grouped(op: Translator, x: Value, groups: int) -> Value:
    batch, channels, *space = op.sizes(x)
    return op.reshape(op.promote(x)[0], [batch, groups, channels // groups * product(space)])


@translation(aten.native_group_norm.default)
def native_group_norm(
    op: Translator, x: Value, weight: Optional, bias: Optional, *rest: Any
) -> list[Value]:
    *_, groups, eps = rest
    _, *statistics = normalize(op, _grouped(op, x, groups), axes=[2], epsilon=eps)
    return [group_norm(op, x, groups, weight, bias, eps), *_saved(op, statistics, eps, live=True)]


@translation(aten.batch_norm.default)
def batch_norm(op: Translator, x: Value, *rest: Any) -> Value:
    return _channel_norm(op, x, all_but_channels(x), *rest[:-1])[0]


@translation(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def native_batch_norm(op: Translator, x: Value, *rest: Any) -> list[Value]:
    y, *statistics = _channel_norm(op, x, all_but_channels(x), *rest)
    reserved = [op.full([0], 0, DataType.UINT8)] * len(op.results[3:])
    return [y, *_saved(op, statistics, rest[-1]), *reserved]


@translation(aten._native_batch_norm_legit.no_stats)
def without_statistics(op: Translator, x: Value, *rest: Any) -> list[Value]:
    return native_batch_norm(op, x, *rest[:2], None, None, *rest[2:])


@translation(aten._batch_norm_with_update.default)
def with_update(op: Translator, x: Value, *rest: Any) -> list[Value]:
    return native_batch_norm(op, x, *rest[:4], True, *rest[4:])


@translation(aten._batch_norm_no_update.default, aten._native_batch_norm_legit_no_training.default)
def without_update(op: Translator, x: Value, *rest: Any) -> list[Value]:
    return native_batch_norm(op, x, *rest[:4], False, *rest[4:])


@decomposition(aten._native_batch_norm_legit_functional.default)
def functional_batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    running = [statistic.detach().clone() for statistic in rest[2:4]]
    return *aten.native_batch_norm(x, *rest[:2], *running, *rest[4:]), *running


@translation(aten.instance_norm.default)
def instance_norm(op: Translator, x: Value, *rest: Any) -> Value:
    return _channel_norm(op, x, list(range(2, rank(x))), *rest[:-1])[0]


def _channel_norm(
    op: Translator,
    x: Value,
    axes: list[int],
    weight: Optional,
    bias: Optional,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    """The result, then the mean and the variance that it used."""
    (x,) = op.promote(x)
    if not training:
        mean, variance = (stop_gradient(op, v) for v in op.promote(running_mean, running_variance))
        gain = inverse_deviation(op, variance, eps)
        gain = gain if weight is None else op.Mul(gain, op.cast_like(weight, x))
        return [_affine(op, op.Sub(x, per_channel(op, mean, x)), gain, bias), mean, variance]
    if 0 in axes and weight is not None and bias is not None:
        affine = op.cast_like(weight, x), op.cast_like(bias, x)
        y, _, *statistics = norms.batch_norm(op, x, *affine, epsilon=eps)
        mean, variance = (op.Unsqueeze(vector, axes) for vector in statistics)
    else:
        normal, mean, variance = normalize(op, x, axes=axes, epsilon=eps)
        y = _affine(op, normal, weight, bias)
    count = op.cast_like(product([op.size(x, axis) for axis in axes]), x)
    unbiased = op.Mul(variance, op.Div(count, op.Sub(count, 1)))
    for running, batch in ((running_mean, mean), (running_variance, unbiased)):
        if running is not None and 0 not in op.result.shape:
            batch = op.ReduceMean(batch, all_but_channels(x), keepdims=0)
            kept = op.Mul(op.cast_like(running, x), 1 - momentum)
            op.update(running, op.Add(kept, op.Mul(batch, momentum)))
    return [y, mean, variance]


@translation(aten.rms_norm.default)
def rms_norm(op: Translator, x: Value, shape: list[Size], weight: Optional, eps: Any) -> Value:
    x, weight = op.promote(x, weight)
    eps = x.dtype.eps if eps is None else eps
    square = op.ReduceMean(op.Mul(x, x), list(range(-len(shape), 0)))
    y = op.Mul(x, inverse_deviation(op, square, eps))
    return y if weight is None else op.Mul(y, weight)


@decomposition(aten._weight_norm_interface.default)
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    wide = v.to(torch.promote_types(v.dtype, torch.float32))
    norm = torch.norm_except_dim(wide, 2, dim)
    return (wide * (g / norm)).to(v.dtype), norm.detach()
