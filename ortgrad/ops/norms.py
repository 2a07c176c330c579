"""The core that every normalisation layer shares."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.values import HALF, rank


@operator
def normalize(op: Builder, x: Value, *, axes: list[int], epsilon: float) -> tuple[Value, ...]:
    """`x` with mean 0 and variance 1 over `axes`; then its mean and biased variance, axes kept."""
    mean = op.ReduceMean(x, axes)
    centred = op.Sub(x, mean)
    variance = op.ReduceMean(op.Mul(centred, centred), axes)
    return op.Mul(centred, inverse_deviation(op, variance, epsilon)), mean, variance


@operator
def channel_affine(op: Builder, x: Value, gain: Value, bias: Value) -> Value:
    """`x` times one vector, plus another, along axis 1."""
    return op.Add(op.Mul(x, per_channel(op, gain, x)), per_channel(op, bias, x))


@operator
def batch_norm(
    op: Builder, x: Value, weight: Value, bias: Value, *, epsilon: float
) -> tuple[Value, ...]:
    """The result, `x` less its mean, and as vectors that mean and the biased variance."""
    mean = op.ReduceMean(x, all_but_channels(x), keepdims=0)
    centred = op.Sub(x, per_channel(op, mean, x))
    variance = op.ReduceMean(op.Mul(centred, centred), all_but_channels(x), keepdims=0)
    gain = op.Mul(weight, inverse_deviation(op, variance, epsilon))
    return channel_affine(op, centred, gain, bias), centred, mean, variance


def inverse_deviation(op: Builder, variance: Value, epsilon: float) -> Value:
    return op.Reciprocal(op.Sqrt(op.Add(variance, epsilon)))


def per_channel(op: Builder, vector: Value, x: Value) -> Value:
    """A vector, shaped to broadcast along axis 1 of `x`."""
    return op.reshape(vector, [op.size(vector, 0), *[1] * (rank(x) - 2)])


def all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, rank(x))]


def widen(op: Builder, x: Value) -> Value:
    """Half precision as float32, which statistics need."""
    return op.cast(x, DataType.FLOAT) if x.dtype in HALF else x
