"""Normalization layers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.modes import outside_capture
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import dtype, rank
from ortgrad.ops import norms
from ortgrad.ops.norms import (
    GROUP_AXES,
    all_but_channels,
    grouped,
    inverse_deviation,
    normalize,
    per_channel,
)
from ortgrad.ops.routing import stop_gradient

Optional = Value | None
# Over this few elements, the gradient is mostly cancellation, which needs float64.
_SHORT = 4


def _affine(op: Translator, x: Value, weight: Optional, bias: Optional) -> Value:
    x = x if weight is None else x * per_channel(op, op.cast_like(weight, x), x)
    return x if bias is None else x + per_channel(op, op.cast_like(bias, x), x)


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
    x, weight, bias = _operands(op, product(shape), x, weight, bias)
    first, weight = rank(x) - len(shape), weight or op.full(shape, 1, dtype(x))
    if x.dtype == DataType.FLOAT and 0 not in shape:
        # LayerNormalization keeps epsilon and its statistics in float32.
        return op.LayerNormalization(x, weight, bias, axis=first, epsilon=eps)
    return norms.layer_norm(op, x, weight, bias, axis=first, epsilon=eps)[0]


def _operands(op: Translator, length: Size, *operands: Optional) -> list[Any]:
    """The operands, in a type that is precise enough to normalize `length` elements."""
    short = isinstance(length, int) and length <= _SHORT
    return [v and op.cast(v, DataType.DOUBLE) if short else v for v in op.promote(*operands)]


@translation(aten.native_layer_norm.default)
def native_layer_norm(op: Translator, x: Value, shape: list[Size], *rest: Any) -> list[Value]:
    axes, eps = list(range(rank(x) - len(shape), rank(x))), rest[-1]
    _, *statistics = normalize(op, *op.promote(x), axes=axes, epsilon=eps)
    return [layer_norm(op, x, shape, *rest), *_saved_statistics(op, statistics, eps)]


def _saved_statistics(op: Translator, statistics: list[Value], eps: float) -> list[Value]:
    """The mean and the inverse deviation, as the `native` operators return them."""
    mean, variance = (stop_gradient(op, value) for value in statistics)
    sizes = [op.size_of(size) for size in op.results[1].shape]
    if sizes == [0]:  # In evaluation mode, batch norm returns empty statistics.
        return [op.full(sizes, 0, op.result_dtype)] * 2
    return [op.reshape(value, sizes) for value in (mean, inverse_deviation(op, variance, eps))]


@translation(aten.group_norm.default)
def group_norm(
    op: Translator, x: Value, groups: int, weight: Optional, bias: Optional, eps: float, *_: bool
) -> Value:
    return _group_norm(op, x, groups, weight, bias, eps)[0]


@translation(aten.native_group_norm.default)
def native_group_norm(
    op: Translator, x: Value, weight: Optional, bias: Optional, *rest: Any
) -> list[Value]:
    *_, groups, eps = rest
    y, *statistics = _group_norm(op, x, groups, weight, bias, eps)
    if not eager_differentiates_statistics():
        statistics = [stop_gradient(op, value) for value in statistics]
    return [y, *(op.reshape(value, [op.size(x, 0), groups]) for value in statistics)]


@functools.cache
def eager_differentiates_statistics() -> bool:
    """Whether `native_group_norm`'s mean and inverse deviation have a gradient.

    They have one in PyTorch 2.13, but not in every release.
    """

    def run_eager() -> bool:
        x = torch.tensor([[[0.0, 1.0]]], requires_grad=True)
        mean = torch.native_group_norm(x, None, None, 1, 1, 2, 1, 1e-5)[1]
        return mean.requires_grad

    return outside_capture(run_eager)


def _group_norm(
    op: Translator, x: Value, groups: Size, weight: Optional, bias: Optional, eps: float
) -> tuple[Value, ...]:
    """The result, the mean and the inverse deviation."""
    _, channels, *space = op.sizes(x)
    x, weight, bias = _operands(op, channels // groups * product(space), x, weight, bias)
    if isinstance(groups, int):
        weight = weight or op.full([channels], 1, dtype(x))
        return norms.group_norm(op, x, weight, bias, groups=groups, epsilon=eps)
    # An attribute cannot hold a symbolic number of groups.
    normal, mean, variance = normalize(op, grouped(op, x, groups), axes=GROUP_AXES, epsilon=eps)
    y = _affine(op, op.reshape_like(normal, x), weight, bias)
    return y, mean, inverse_deviation(op, variance, eps)


@translation(aten.batch_norm.default)
def batch_norm(op: Translator, x: Value, *rest: Any) -> Value:
    return _channel_norm(op, x, all_but_channels(x), *rest[:-1])[0]


@translation(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def native_batch_norm(op: Translator, x: Value, *rest: Any) -> list[Value]:
    y, *statistics = _channel_norm(op, x, all_but_channels(x), *rest)
    reserved = [op.full([0], 0, DataType.UINT8)] * len(op.results[3:])
    return [y, *_saved_statistics(op, statistics, rest[-1]), *reserved]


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
    """Batch norm or instance norm over `axes`. Returns the result, the mean and the variance."""
    (x,) = op.promote(x)
    if not training:
        mean, variance = (stop_gradient(op, v) for v in op.promote(running_mean, running_variance))
        gain = inverse_deviation(op, variance, eps)
        gain = gain if weight is None else gain * op.cast_like(weight, x)
        return [_affine(op, x - per_channel(op, mean, x), gain, bias), mean, variance]
    if 0 in axes and weight is not None and bias is not None:
        affine = op.cast_like(weight, x), op.cast_like(bias, x)
        y, _, *statistics = norms.batch_norm(op, x, *affine, epsilon=eps)
        mean, variance = (op.Unsqueeze(vector, axes) for vector in statistics)
    else:
        normal, mean, variance = normalize(op, x, axes=axes, epsilon=eps)
        y = _affine(op, normal, weight, bias)
    count = op.cast_like(product([op.size(x, axis) for axis in axes]), x)
    unbiased = variance * (count / (count - 1))
    for running, batch in ((running_mean, mean), (running_variance, unbiased)):
        if running is not None and 0 not in op.result.shape:
            batch = op.ReduceMean(batch, all_but_channels(x), keepdims=0)
            kept = op.cast_like(running, x) * (1 - momentum)
            op.update(running, kept + batch * momentum)
    return [y, mean, variance]


@translation(aten.rms_norm.default)
def rms_norm(op: Translator, x: Value, shape: list[Size], weight: Optional, eps: Any) -> Value:
    x, weight = op.promote(x, weight)
    eps = float(x.dtype.eps if eps is None else eps)
    weight = weight or op.full(shape, 1, dtype(x))
    return norms.rms_norm(op, x, weight, axis=rank(x) - len(shape), epsilon=eps)[0]


@decomposition(aten._weight_norm_interface.default)
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    wide = v.to(torch.promote_types(v.dtype, torch.float32))
    norm = torch.norm_except_dim(wide, 2, dim)
    return (wide * (g / norm)).to(v.dtype), norm.detach()
