"""Normalization layers and their gradients."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import HALF, rank

GROUP_AXES = [2, 3]  # The axes that span one group in the result of `grouped`.


@operator
def normalize(op: Builder, x: Value, *, axes: list[int], epsilon: float) -> tuple[Value, ...]:
    """`x` normalized over `axes`, then its mean and biased variance with the axes kept."""
    mean = op.ReduceMean(x, axes)
    centred = x - mean
    variance = op.ReduceMean(centred * centred, axes)
    return centred * inverse_deviation(op, variance, epsilon), mean, variance


@operator
def moments(op: Builder, x: Value, *, axes: list[int]) -> tuple[Value, Value]:
    """The mean and the biased variance over `axes`, which are kept."""
    mean = op.ReduceMean(x, axes)
    centred = x - mean
    return mean, op.ReduceMean(centred * centred, axes)


@operator
def rescale(
    op: Builder, x: Value, mean: Value, gain: Value, bias: Value | None = None, *, axes: list[int]
) -> Value:
    """`(x - mean) * gain + bias`, where only `x` varies along `axes`."""
    y = (x - mean) * gain
    return y if bias is None else y + bias


def channel_affine(op: Builder, x: Value, gain: Value, bias: Value) -> Value:
    """`x * gain + bias`, with both vectors along axis 1."""
    return x * per_channel(op, gain, x) + per_channel(op, bias, x)


@operator
def batch_norm(
    op: Builder, x: Value, weight: Value, bias: Value, *, epsilon: float
) -> tuple[Value, ...]:
    """The result, the centred `x`, and the mean and the biased variance as vectors."""
    mean = op.ReduceMean(x, all_but_channels(x), keepdims=0)
    centred = x - per_channel(op, mean, x)
    variance = op.ReduceMean(centred * centred, all_but_channels(x), keepdims=0)
    gain = weight * inverse_deviation(op, variance, epsilon)
    return channel_affine(op, centred, gain, bias), centred, mean, variance


@operator
def layer_norm(
    op: Builder, x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float
) -> tuple[Value, ...]:
    """Like LayerNormalization, but epsilon and the statistics have the type of `x`."""
    return _normalize_affine(op, x, scale, bias, axes_from(x, axis), epsilon)


@operator
def layer_norm_grad(
    op: Builder, dy: Value, x: Value, scale: Value, mean: Value, inverse: Value, *, axis: int
) -> tuple[Value, Value]:
    """The gradients of `x` and of `scale`, which has the shape of the axes from `axis` on."""
    normal = (x - mean) * inverse
    dx = normalization_grad(op, dy * scale, normal, inverse, axes_from(x, axis))
    return dx, _sum_rows(op, dy * normal, axis)


@operator
def rms_norm(
    op: Builder, x: Value, scale: Value, *, axis: int, epsilon: float
) -> tuple[Value, Value]:
    """The result, and the inverse root mean square of the axes from `axis` on, axes kept."""
    inverse = inverse_deviation(op, op.ReduceMean(x * x, axes_from(x, axis)), epsilon)
    return x * inverse * scale, inverse


@operator
def rms_norm_grad(
    op: Builder, dy: Value, x: Value, scale: Value, inverse: Value, *, axis: int
) -> tuple[Value, Value]:
    """The gradients of `x` and of `scale`."""
    normal, d_normal = x * inverse, dy * scale
    projection = op.ReduceMean(d_normal * normal, axes_from(x, axis))
    dx = (d_normal - normal * projection) * inverse
    return dx, _sum_rows(op, dy * normal, axis)


@operator
def group_norm(
    op: Builder, x: Value, scale: Value, bias: Value | None = None, *, groups: int, epsilon: float
) -> tuple[Value, ...]:
    """The result, then the mean and the inverse deviation as [batch, groups, 1, 1]."""
    scale, bias = _per_group(op, scale, groups), bias and _per_group(op, bias, groups)
    y, *statistics = _normalize_affine(op, grouped(op, x, groups), scale, bias, GROUP_AXES, epsilon)
    return op.reshape_like(y, x), *statistics


@operator
def group_norm_grad(
    op: Builder, dy: Value, x: Value, scale: Value, mean: Value, inverse: Value, *, groups: int
) -> tuple[Value, Value]:
    """The gradients of `x` and of `scale`."""
    dy, normal = grouped(op, dy, groups), (grouped(op, x, groups) - mean) * inverse
    d_normal = dy * _per_group(op, scale, groups)
    dx = normalization_grad(op, d_normal, normal, inverse, GROUP_AXES)
    d_scale = op.ReduceSum(dy * normal, [0, 3], keepdims=0)
    return op.reshape_like(dx, x), op.reshape_like(d_scale, scale)


def _normalize_affine(
    op: Builder, x: Value, scale: Value, bias: Value | None, axes: list[int], epsilon: float
) -> tuple[Value, ...]:
    """The result, the mean and the inverse standard deviation."""
    mean = op.ReduceMean(x, axes)
    centred = x - mean
    if x.dtype != DataType.DOUBLE:
        # A long sum of large terms drifts. The mean of the residuals corrects it.
        drift = op.ReduceMean(centred, axes)
        mean, centred = mean + drift, centred - drift
    inverse = inverse_deviation(op, op.ReduceMean(centred * centred, axes), epsilon)
    y = centred * inverse * scale
    return y if bias is None else y + bias, mean, inverse


def normalization_grad(
    op: Builder, dy: Value, normal: Value, inverse: Value, axes: list[int]
) -> Value:
    """The gradient of `x` for `normal = (x - mean) * inverse`, with statistics taken from `x`."""
    projection = op.ReduceMean(dy * normal, axes)
    centred = dy - op.ReduceMean(dy, axes)
    return (centred - normal * projection) * inverse


def _sum_rows(op: Builder, x: Value, axis: int) -> Value:
    return op.ReduceSum(x, list(range(axis)), keepdims=0) if axis else x


def axes_from(x: Value, axis: int) -> list[int]:
    return list(range(axis % rank(x), rank(x)))


def grouped(op: Builder, x: Value, groups: Size) -> Value:
    """`x` as [batch, groups, channels in a group, positions]."""
    batch, channels, *space = op.sizes(x)
    return op.reshape(x, [batch, groups, channels // groups, product(space)])


def _per_group(op: Builder, vector: Value, groups: int) -> Value:
    return op.reshape(vector, [groups, op.size(vector, 0) // groups, 1])


@formula
def inverse_deviation(op: Builder, variance: Value, epsilon: float) -> Value:
    return op.Reciprocal(op.Sqrt(variance + epsilon))


def per_channel(op: Builder, vector: Value, x: Value) -> Value:
    """A vector, shaped to broadcast along axis 1 of `x`."""
    return op.reshape(vector, [op.size(vector, 0), *[1] * (rank(x) - 2)])


def all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, rank(x))]


def widen(op: Builder, x: Value) -> Value:
    """Cast half precision to float32, and leave any other type as it is."""
    return op.cast(x, DataType.FLOAT) if x.dtype in HALF else x
