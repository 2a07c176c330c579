"""Fake quantization. The gradient goes straight through the rounding, but not the clamping."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.values import rank
from ortgrad.ops.flow import keep_where, stop_gradient, surrogate, with_slopes


def _along(op: Translator, x: Value, axis: int, *vectors: Value) -> list[Value]:
    ones = [1] * (rank(x) - 1 - axis % rank(x))
    return [op.reshape(vector, [op.numel(vector), *ones]) for vector in vectors]


def _quantized(
    op: Translator, x: Value, scale: Any, zero: Any, low: int, high: int, *, whole: bool = True
) -> tuple[Value, Value, Value]:
    """The result, its distance from zero in steps, and where it is not clamped."""
    scale = op.cast(op.value(scale, DataType.FLOAT), DataType.FLOAT)  # Even for float64.
    scaled = op.Mul(x, op.cast_like(op.Reciprocal(scale), x))
    zero = op.cast_like(zero, x)
    level = op.Add(op.Round(scaled), zero) if whole else op.Round(op.Add(scaled, zero))
    inside = op.And(op.GreaterOrEqual(level, low), op.LessOrEqual(level, high))
    steps = op.Sub(
        op.Where(inside, level, op.Where(op.Greater(level, high), high, op.cast_like(low, x))), zero
    )
    return op.Mul(op.cast(steps, DataType.FLOAT), scale), steps, inside


def _straight_through(op: Translator, x: Value, *settings: Any, whole: bool = True) -> list[Value]:
    y, _, inside = _quantized(op, x, *settings, whole=whole)
    return [surrogate(op, op.cast_like(y, x), keep_where(op, x, inside)), inside]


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
    whole = not op.arguments[2].is_floating_point()
    grid = _along(op, x, axis, scale, zero)
    return _straight_through(op, *op.promote(x), *grid, low, high, whole=whole)


def _learnable(
    op: Translator, x: Value, scale: Value, zero: Value, low: int, high: int, factor: float
) -> Value:
    x, scale, zero = op.promote(x, scale, zero)
    grid = scale, op.Clip(op.Round(zero), low, high), low, high
    y = op.cast_like(_quantized(op, x, *grid)[0], x)
    # PyTorch's backward pass may round a half the other way.
    seen, steps, inside = _quantized(op, x, *grid, whole=False)
    error = op.Sub(stop_gradient(op, op.cast_like(seen, x)), x)
    by_scale = op.Mul(op.Where(inside, op.Div(error, scale), steps), factor)
    by_zero = op.Where(inside, 0, op.Mul(scale, -factor))
    return with_slopes(op, y, x, op.cast_like(inside, x), scale, by_scale, zero, by_zero)


@translation(aten._fake_quantize_learnable_per_tensor_affine.default)
def learnable_per_tensor(op: Translator, x: Value, scale: Value, zero: Value, *rest: Any) -> Value:
    return _learnable(op, x, op.reshape(scale, []), op.reshape(zero, []), *rest)


@translation(aten._fake_quantize_learnable_per_channel_affine.default)
def learnable_per_channel(
    op: Translator, x: Value, scale: Value, zero: Value, axis: int, *rest: Any
) -> Value:
    scale, zero = _along(op, x, axis, scale, zero)
    return _learnable(op, x, scale, zero, *rest)
