"""Normalisation layers."""

from __future__ import annotations

from typing import Any

from onnx_ir import Value

from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.operators.flow import stop_gradient
from ortgrad.graph.operators.norms import (
    all_but_channels,
    inverse_deviation,
    normalize,
    per_channel,
)
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import rank

Optional = Value | None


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
    _: bool,
) -> Value:
    x, weight, bias = op.promote(x, weight, bias)
    weight = weight or op.full(shape, 1, x.dtype)
    return op.LayerNormalization(x, weight, bias, axis=rank(x) - len(shape), epsilon=eps)


@translation(aten.group_norm.default)
def group_norm(
    op: Translator, x: Value, groups: int, weight: Optional, bias: Optional, eps: float, _: bool
) -> Value:
    batch, channels, *space = op.sizes(x)
    grouped = op.reshape(*op.promote(x), [batch, groups, channels // groups * product(space)])
    normal = normalize(op, grouped, axes=[2], epsilon=eps)[0]
    return _affine(op, op.reshape_like(normal, x), weight, bias)


@translation(aten.batch_norm.default)
def batch_norm(op: Translator, x: Value, *rest: Any) -> Value:
    return _channel_norm(op, x, all_but_channels(x), *rest[:-1])


@translation(aten.instance_norm.default)
def instance_norm(op: Translator, x: Value, *rest: Any) -> Value:
    return _channel_norm(op, x, list(range(2, rank(x))), *rest[:-1])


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
) -> Value:
    (x,) = op.promote(x)
    if not training:
        mean, variance = (stop_gradient(op, v) for v in op.promote(running_mean, running_variance))
        gain = inverse_deviation(op, variance, eps)
        gain = gain if weight is None else op.Mul(gain, op.cast_like(weight, x))
        return _affine(op, op.Sub(x, per_channel(op, mean, x)), gain, bias)
    normal, mean, variance = normalize(op, x, axes=axes, epsilon=eps)
    count = op.cast_like(product([op.size(x, axis) for axis in axes]), x)
    unbiased = op.Mul(variance, op.Div(count, op.Sub(count, 1)))
    for running, batch in ((running_mean, mean), (running_variance, unbiased)):
        if running is not None:
            batch = op.ReduceMean(batch, all_but_channels(x), keepdims=0)
            kept = op.Mul(op.cast_like(running, x), 1 - momentum)
            op.update(running, op.Add(kept, op.Mul(batch, momentum)))
    return _affine(op, normal, weight, bias)


@translation(aten.rms_norm.default)
def rms_norm(op: Translator, x: Value, shape: list[Size], weight: Optional, eps: Any) -> Value:
    x, weight = op.promote(x, weight)
    eps = x.dtype.eps if eps is None else eps
    square = op.ReduceMean(op.Mul(x, x), list(range(-len(shape), 0)))
    y = op.Mul(x, inverse_deviation(op, square, eps))
    return y if weight is None else op.Mul(y, weight)
