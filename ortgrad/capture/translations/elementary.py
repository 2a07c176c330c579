"""Element-wise functions that ONNX lacks, with PyTorch's values and gradients in edge cases."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value

from ortgrad.capture.translations.arithmetic import log1p
from ortgrad.capture.translations.shapes import with_zero_gradient
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.values import is_float
from ortgrad.ops import elementary
from ortgrad.ops.elementary import is_nan, is_negative, with_sign_of
from ortgrad.ops.routing import keep_where, straight_through, with_slopes

_LOG_2 = math.log(2)


def _logarithm(op: Translator, x: Value, base: int) -> Value:
    """Exact at the powers of the base, since `floor(log2(x))` is a common idiom."""
    (x,) = op.promote(x)
    rough = op.Log(x) / math.log(base)
    whole = op.Round(rough)
    return straight_through(op, op.Where(op.Equal(op.Pow(base, whole), x), whole, rough), rough)


translation(aten.log2.default)(lambda op, x: _logarithm(op, x, 2))
translation(aten.log10.default)(lambda op, x: _logarithm(op, x, 10))
translation(aten.exp2.default)(lambda op, x: op.Pow(*op.promote(2, x)))
translation(aten.deg2rad.default)(lambda op, x: op.Mul(*op.promote(x, math.pi / 180)))
translation(aten.rad2deg.default)(lambda op, x: op.Mul(*op.promote(x, 180 / math.pi)))


@translation(aten.ldexp.Tensor)
def ldexp(op: Translator, x: Value, exponent: Value) -> Value:
    x, exponent = (op.cast(v, DataType.DOUBLE) for v in (x, exponent))
    return x * op.Pow(2, exponent)


@translation(aten.frexp.Tensor)
def frexp(op: Translator, x: Value) -> list[Value]:
    wide = op.cast(x, DataType.DOUBLE)
    magnitude = op.Abs(wide)
    magnitude = op.Where(
        op.And(op.Greater(magnitude, 0), op.Less(magnitude, math.inf)), magnitude, 0.5
    )
    nearest = op.Min(op.Round(op.Log(magnitude) / _LOG_2), 1023)
    power = op.Pow(2, nearest)
    reaches = op.cast_like(op.GreaterOrEqual(magnitude, power), magnitude)
    return [wide / power / (reaches + 1), nearest + reaches]


@translation(aten.logit.default)
def logit(op: Translator, x: Value, eps: Any) -> Value:
    x, low = op.promote(x, 0 if eps is None else eps)
    high = 1 - low
    below, above = op.Less(x, low), op.Greater(x, high)
    z = x if eps is None else op.Where(below, low, op.Where(above, high, x))
    y, outside = op.Log(z / (1 - z)), op.Or(below, above)
    slope = op.Reciprocal(z * (1 - z))
    if eps is None:
        return with_slopes(op, y, x, op.Where(outside, math.nan, slope))
    return with_slopes(op, y, x, keep_where(op, slope, op.Not(outside)))


@translation(aten.sinc.default)
def sinc(op: Translator, x: Value) -> Value:
    (x,) = op.promote(x)
    is_zero = op.Equal(x * x, 0)
    nonzero = op.Where(is_zero, 1, x)
    angle = nonzero * math.pi
    # Near zero the derivative is a difference of nearly equal terms, so use float64 for both.
    wide = op.cast(angle, DataType.DOUBLE)
    sin, cos = op.cast_like(op.Sin(wide), x), op.cast_like(op.Cos(wide), x)
    slope = (angle * cos - sin) / (nonzero * nonzero * math.pi)
    y = op.Where(is_zero, 1, sin / angle)
    return with_slopes(op, y, x, keep_where(op, slope, op.Not(is_zero)))


@translation(aten.special_entr.default)
def entr(op: Translator, x: Value) -> Value:
    (x,) = op.promote(x)
    log = op.Log(x)
    y = op.Where(op.Less(x, 0), -math.inf, op.Where(op.Equal(x, 0), 0, -(x * log)))
    return with_slopes(op, y, x, -1 - log)


def _times_log(op: Translator, x: Value, y: Value, log: Value) -> Value:
    """`x * log`, where `log` is the logarithm of `y`. It is 0 where `x` is 0, unless `y` is NaN."""
    zero = op.Equal(x, 0)
    value = op.Where(op.And(zero, op.Equal(y, y)), 0, x * log)
    slope = op.Where(op.And(zero, op.LessOrEqual(y, 0)), 0, log)
    return with_slopes(op, value, x, slope, y, x / y)


@translation(aten.xlogy)
def xlogy(op: Translator, x: Any, y: Any) -> Value:
    x, y = op.promote(x, y)
    return _times_log(op, x, y, op.Log(y))


@translation(aten.special_xlog1py)
def xlog1py(op: Translator, x: Any, y: Any) -> Value:
    x, y = op.promote(x, y)
    return _times_log(op, x, y + 1, log1p(op, y))


@translation(aten.logaddexp.default)
def logaddexp(op: Translator, a: Value, b: Value, unit: float = 1) -> Value:
    a, b = op.promote(a, b)
    y, gap = elementary.log_add_exp(op, a, b, unit), (a - b) * unit
    return with_slopes(op, y, a, op.Sigmoid(gap), b, op.Sigmoid(-gap))


translation(aten.logaddexp2.default)(lambda op, a, b: logaddexp(op, a, b, _LOG_2))


@translation(aten.hypot.default)
def hypot(op: Translator, a: Value, b: Value) -> Value:
    a, b = op.promote(a, b)
    large, small = op.Max(op.Abs(a), op.Abs(b)), op.Min(op.Abs(a), op.Abs(b))
    ratio = op.Where(op.Equal(large, 0), 0, small / large)  # Squares could overflow.
    y = large * op.Sqrt(ratio * ratio + 1)
    y = op.Where(op.Or(op.IsInf(a), op.IsInf(b)), math.inf, y)
    # The slopes read the result, so a second derivative needs slopes on that too.
    for _ in range(2):
        y = with_slopes(op, y, a, a / y, b, b / y)
    return y


@translation(aten.atan2.default)
def atan2(op: Translator, y: Value, x: Value) -> Value:
    y, x = op.promote(y, x)
    rise, run = op.Abs(y), op.Abs(x)
    ratio = op.Where(op.Equal(rise, run), op.Sign(rise), rise / run)  # Avoid 0/0 and inf/inf.
    angle = op.Atan(ratio)
    angle = with_sign_of(op, op.Where(is_negative(op, x), math.pi - angle, angle), y)
    square = x * x + y * y
    scale = op.Reciprocal(op.Where(op.Equal(square, 0), math.inf, square))
    return with_slopes(op, angle, y, x * scale, x, -(y * scale))


@translation(aten.angle.default)
def angle(op: Translator, x: Value) -> Value:
    (x,) = op.promote(x)
    y = op.Where(is_nan(op, x), x, op.cast_like(op.Less(x, 0), x) * math.pi)
    return straight_through(op, y, op.Sign(x))


@translation(aten.signbit.default)
def signbit(op: Translator, x: Value) -> Value:
    return is_negative(op, x) if is_float(x) else op.Less(op.cast(x, DataType.INT64), 0)


@translation(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(op: Translator, x: Value, sign: Any) -> Value:
    x, sign = op.promote(x, sign)
    y = with_sign_of(op, op.Abs(x), sign)
    ratio = op.Round(op.Where(op.Equal(x, 0), 0, y / x))
    return with_zero_gradient(op, with_slopes(op, y, x, ratio), sign)


@translation(aten.nan_to_num.default)
def nan_to_num(op: Translator, x: Value, nan: Any, high: Any, low: Any) -> Value:
    if not is_float(x):
        return x
    limits = torch.finfo(op.result.dtype)
    pairs = zip((nan, high, low), (0, limits.max, limits.min), strict=True)
    x, nan, high, low = op.promote(x, *(default if v is None else v for v, default in pairs))
    y = op.Where(op.Equal(x, math.inf), high, op.Where(op.Equal(x, -math.inf), low, x))
    finite = op.cast_like(op.Less(op.Abs(x), math.inf), x)
    return with_slopes(op, op.Where(is_nan(op, x), nan, y), x, finite)


@translation(aten.nextafter.default)
def nextafter(op: Translator, x: Value, goal: Value) -> Value:
    """Add just over half a unit in the last place, and let rounding reach the next float."""
    if op.result_dtype not in (DataType.FLOAT, DataType.DOUBLE):
        raise UnsupportedError(f"ortgrad does not step through {op.result.dtype}")
    (x, goal), limits = op.promote(x, goal), torch.finfo(op.result.dtype)
    # Small numbers are scaled up first, so that the step does not underflow.
    scale = op.Where(op.Less(op.Abs(x), 1), op.cast_like(limits.eps**-2, x), 1)
    scaled = x * scale
    half_ulp = op.Abs(scaled) * (limits.eps / 2 * (1 + limits.eps))
    step = op.Max(half_ulp, scale * limits.eps * limits.tiny)
    y = (scaled + op.Where(op.Less(goal, x), -step, step)) / scale
    y = op.Where(op.Equal(op.Abs(x), math.inf), op.Sign(x) * limits.max, y)
    same = op.Equal(x, goal)
    y = op.Where(op.Or(same, op.IsNaN(goal)), goal, y)
    return with_zero_gradient(op, straight_through(op, y, keep_where(op, x, op.Not(same))), goal)
