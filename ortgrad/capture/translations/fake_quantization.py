"""Fake quantization. The gradient passes straight through the rounding, but not the clamping."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.values import dims, rank
from ortgrad.ops.extrema import extremum
from ortgrad.ops.routing import keep_where, stop_gradient, straight_through, with_slopes

_SMALLEST_SCALE = 6.1e-5  # The fused operator keeps the scale in float16's normal range.


def _per_channel(op: Translator, x: Value, axis: int, *vectors: Value) -> list[Value]:
    """Reshape vectors to broadcast along one axis of `x`."""
    ones = [1] * (rank(x) - 1 - axis % rank(x))
    return [op.reshape(vector, [op.numel(vector), *ones]) for vector in vectors]


def _quantized(
    op: Translator,
    x: Value,
    scale: Any,
    zero: Any,
    low: int,
    high: int,
    *,
    round_first: bool = True,
) -> tuple[Value, Value, Value]:
    """The result, its signed number of steps from zero, and a mask of the unclamped elements.

    `round_first` rounds before adding the zero point, rather than after.
    """
    # PyTorch's scale is float32 even for a float64 input.
    scale = op.cast(op.value(scale, DataType.FLOAT), DataType.FLOAT)
    scaled = x * op.cast_like(op.Reciprocal(scale), x)
    zero = op.cast_like(zero, x)
    level = op.Round(scaled) + zero if round_first else op.Round(scaled + zero)
    inside = op.And(op.GreaterOrEqual(level, low), op.LessOrEqual(level, high))
    bound = op.Where(op.Greater(level, high), high, op.cast_like(low, x))
    steps = op.Where(inside, level, bound) - zero
    return op.cast(steps, DataType.FLOAT) * scale, steps, inside


def _straight_through(
    op: Translator, x: Value, *settings: Any, round_first: bool = True
) -> list[Value]:
    y, _, inside = _quantized(op, x, *settings, round_first=round_first)
    return [straight_through(op, op.cast_like(y, x), keep_where(op, x, inside)), inside]


@translation(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(op: Translator, x: Value, *settings: Any) -> list[Value]:
    return _straight_through(op, *op.promote(x), *settings)


@translation(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_if_enabled(
    op: Translator, x: Value, scale: Value, zero: Value, enabled: Value, low: int, high: int
) -> list[Value]:
    (x,), off = op.promote(x), op.Equal(op.reshape(enabled, []), 0)
    y, inside = _straight_through(op, x, op.reshape(scale, []), op.reshape(zero, []), low, high)
    return [op.Where(off, x, y), op.Or(off, inside)]


@translation(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(
    op: Translator, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> list[Value]:
    round_first = not op.arguments[2].is_floating_point()
    qparams = _per_channel(op, x, axis, scale, zero)
    return _straight_through(op, *op.promote(x), *qparams, low, high, round_first=round_first)


def _learnable(
    op: Translator, x: Value, scale: Value, zero: Value, low: int, high: int, factor: float
) -> Value:
    x, scale, zero = op.promote(x, scale, zero)
    qparams = scale, op.Clip(op.Round(zero), low, high), low, high
    y = op.cast_like(_quantized(op, x, *qparams)[0], x)
    # PyTorch's backward pass may round a half the other way.
    y_in_backward, steps, inside = _quantized(op, x, *qparams, round_first=False)
    error = stop_gradient(op, op.cast_like(y_in_backward, x)) - x
    scale_slope = op.Where(inside, error / scale, steps) * factor
    zero_slope = op.Where(inside, 0, scale * -factor)
    return with_slopes(op, y, x, op.cast_like(inside, x), scale, scale_slope, zero, zero_slope)


@translation(aten._fake_quantize_learnable_per_tensor_affine.default)
def learnable_per_tensor(op: Translator, x: Value, scale: Value, zero: Value, *rest: Any) -> Value:
    return _learnable(op, x, op.reshape(scale, []), op.reshape(zero, []), *rest)


@translation(aten._fake_quantize_learnable_per_channel_affine.default)
def learnable_per_channel(
    op: Translator, x: Value, scale: Value, zero: Value, axis: int, *rest: Any
) -> Value:
    scale, zero = _per_channel(op, x, axis, scale, zero)
    return _learnable(op, x, scale, zero, *rest)


def _choose_qparams(
    op: Translator, minimum: Value, maximum: Value, low: int, high: int, symmetric: bool
) -> tuple[Value, Value]:
    """The scale and zero point that the fused operator chooses for a range, with its rounding."""
    span, double = high - low, DataType.DOUBLE
    centred = op.And(op.And(op.Less(minimum, 0), op.Greater(maximum, 0)), symmetric)
    if symmetric:
        below, above = -(span // 2 + 1), span // 2
        step = op.Max(minimum / below, maximum / above)
        minimum = op.Where(centred, step * below, minimum)
        maximum = op.Where(centred, step * above, maximum)
    minimum, maximum = op.Min(minimum, 0), op.Max(maximum, 0)
    scale = op.cast_like((op.cast(maximum, double) - op.cast(minimum, double)) / span, maximum)
    scale = op.Where(op.Equal(op.Reciprocal(scale), math.inf), 0.1, scale)
    # A range that is too narrow is stretched about zero.
    stretch, scale = op.Max(_SMALLEST_SCALE / scale, 1), op.Max(scale, _SMALLEST_SCALE)
    down, up = (
        op.cast(end * stretch, double) / op.cast(scale, double) for end in (minimum, maximum)
    )
    from_below = op.Less(abs(low) - down, abs(high) + up)
    zero = op.Where(from_below, low - down, high - up)
    return scale, op.Round(op.Clip(op.Where(centred, (low + high) / 2, zero), low, high))


@translation(aten._fused_moving_avg_obs_fq_helper.default)
def observe_and_quantize(
    op: Translator,
    x: Value,
    observes: Value,
    quantizes: Value,
    minimum: Value,
    maximum: Value,
    scale: Value,
    zero: Value,
    rate: float,
    low: int,
    high: int,
    axis: int,
    by_channel: bool,
    symmetric: bool,
) -> list[Value]:
    """Update the moving minimum and maximum with `x`, then quantize `x` over that range."""
    count, state = dims(x)[0] if by_channel else 1, (minimum, maximum, scale, zero)
    types = {value.dtype for value in (x, minimum, maximum, scale)}
    if op.result.device.type != "cpu" or types != {DataType.FLOAT} or zero.dtype != DataType.INT32:
        raise UnsupportedError("ortgrad follows only its kernel for float32 on the CPU")
    sized = all(dims(value) in ((count,), () if count == 1 else None) for value in state)
    if not sized or 0 in dims(x) or rank(x) <= by_channel or (by_channel and axis != 0):
        raise UnsupportedError("it resizes its statistics, or they do not fit its input")
    observes, quantizes = (
        op.cast(op.reshape(switch, []), DataType.BOOL) for switch in (observes, quantizes)
    )
    length, ends = op.size(x, 0) if by_channel else 1, []
    for kind, old in (("Min", minimum), ("Max", maximum)):
        axes = list(range(by_channel, rank(x)))
        new = op.reshape_like(extremum(op, stop_gradient(op, x), kind=kind, axes=axes), old)
        moved = old + (new - old) * rate
        new = op.Where(observes, op.Where(op.Equal(op.Abs(old), math.inf), new, moved), old)
        op.update(old, new)
        ends.append(op.reshape(new, [length]))
    finite = op.And(op.Greater(ends[0], -math.inf), op.Less(ends[1], math.inf))
    ends[0] = require(op, ends[0], op.Or(finite, op.Not(quantizes)), "finite extremes")
    qparams = _choose_qparams(op, ends[0], ends[1], low, high, symmetric)
    for old, new in zip((scale, zero), qparams, strict=True):
        op.update(old, op.Where(quantizes, op.cast_like(op.reshape_like(new, old), old), old))
    y, inside = _straight_through(op, x, *_per_channel(op, x, 0, *qparams), low, high)
    return [op.Where(quantizes, y, x), op.Or(op.Not(quantizes), inside)]
