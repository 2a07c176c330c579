"""Element-wise arithmetic, comparison and selection."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.operators.flow import keep_where, surrogate, with_slopes
from ortgrad.graph.values import is_float

adopt(
    aten.abs, aten.neg, aten.exp, aten.log, aten.sqrt, aten.reciprocal, aten.erf, aten.sin,
    aten.cos, aten.tan, aten.asin, aten.acos, aten.atan, aten.sinh, aten.cosh, aten.tanh,
    aten.asinh, aten.acosh, aten.atanh, aten.sigmoid, aten.bitwise_not,
    promote=1,
)  # fmt: skip
adopt(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, promote=2)
adopt(aten.logical_not, aten.logical_and, aten.logical_or, aten.logical_xor)
adopt(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, unify=2)


def _scaled(op: Translator, x: Value, alpha: Any) -> Value:
    return x if alpha == 1 else op.Mul(x, op.cast_like(alpha, x))


@translation(aten.add.Tensor, aten.add.Scalar)
def add(op: Translator, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = op.promote(a, b)
    return op.Or(a, b) if a.dtype == DataType.BOOL else op.Add(a, _scaled(op, b, alpha))


@translation(aten.sub.Tensor, aten.sub.Scalar)
def sub(op: Translator, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = op.promote(a, b)
    return op.Sub(a, _scaled(op, b, alpha))


@translation(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(op: Translator, a: Any, b: Any, alpha: Any = 1) -> Value:
    return sub(op, b, a, alpha)


@translation(aten.mul.Tensor, aten.mul.Scalar)
def mul(op: Translator, a: Any, b: Any) -> Value:
    a, b = op.promote(a, b)
    return op.And(a, b) if a.dtype == DataType.BOOL else op.Mul(a, b)


@translation(aten.div.Tensor, aten.div.Scalar)
def div(op: Translator, a: Any, b: Any) -> Value:
    return op.Div(*op.promote(a, b))


@translation(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(op: Translator, base: Any, exponent: Any) -> Value:
    x, e = op.promote(base, exponent)
    if exponent == 0.5:  # As in PyTorch, where the two differ at minus infinity.
        return op.Sqrt(x)
    return rsqrt(op, x) if exponent == -0.5 else op.Pow(x, e)


@translation(aten.rsqrt.default)
def rsqrt(op: Translator, x: Value) -> Value:
    return op.Reciprocal(op.Sqrt(*op.promote(x)))


@translation(aten.log1p.default)
def log1p(op: Translator, x: Value) -> Value:
    (x,) = op.promote(x)
    rounded = op.Add(x, 1)
    rough = op.Log(rounded)
    lost = op.Div(op.Sub(x, op.Sub(rounded, 1)), rounded)
    return surrogate(op, op.Add(rough, keep_where(op, lost, op.Less(op.Abs(x), 0.5))), rough)


@translation(aten.expm1.default)
def expm1(op: Translator, x: Value) -> Value:
    (x,) = op.promote(x)
    exp = op.Exp(x)
    return with_slopes(op, op.Mul(op.Tanh(op.Mul(x, 0.5)), op.Add(exp, 1)), x, exp)


@translation(aten.log2.default)
def log2(op: Translator, x: Value) -> Value:
    return op.Div(op.Log(*op.promote(x)), math.log(2))


@translation(aten.log10.default)
def log10(op: Translator, x: Value) -> Value:
    return op.Div(op.Log(*op.promote(x)), math.log(10))


def _rounding(op_type: str) -> Any:
    return lambda op, x: op.emit(op_type, x) if is_float(x) else x


translation(aten.floor.default)(_rounding("Floor"))
translation(aten.ceil.default)(_rounding("Ceil"))
translation(aten.round.default)(_rounding("Round"))


@translation(aten.sign.default, aten.sgn.default)
def sign(op: Translator, x: Value) -> Value:
    return keep_where(op, op.Sign(x), op.Equal(x, x))


@translation(aten.isnan.default)
def isnan(op: Translator, x: Value) -> Value:
    return op.Not(op.Equal(x, x))


@translation(aten.isinf.default)
def isinf(op: Translator, x: Value) -> Value:
    return op.IsInf(x) if is_float(x) else op.Not(op.Equal(x, x))


@translation(aten.maximum.default)
def maximum(op: Translator, a: Value, b: Value) -> Value:
    return op.Max(*op.promote(a, b))


@translation(aten.minimum.default)
def minimum(op: Translator, a: Value, b: Value) -> Value:
    return op.Min(*op.promote(a, b))


@translation(aten.clamp.default, aten.clamp.Tensor)
def clamp(op: Translator, x: Value, low: Any, high: Any) -> Value:
    """Unlike `maximum`, it gives `x` the whole gradient at a bound, and nothing at NaN."""
    x, low, high = op.promote(x, low, high)
    y = x if low is None else op.Max(x, low)  # Clip would make an infinity finite.
    y = y if high is None else op.Min(y, high)
    if not is_float(y):
        return y
    inside = op.LessOrEqual(x, high) if low is None else op.GreaterOrEqual(x, low)
    if low is None or high is None:
        bound, outside = (high, op.Greater(x, high)) if low is None else (low, op.Less(x, low))
        return surrogate(op, y, op.Add(keep_where(op, x, inside), keep_where(op, bound, outside)))
    from_x = keep_where(op, x, op.And(inside, op.LessOrEqual(x, high)))
    from_low = keep_where(op, low, op.And(op.Less(x, low), op.Less(low, high)))
    from_high = keep_where(op, high, op.Or(op.Greater(x, high), op.Less(high, low)))
    return surrogate(op, y, op.Sum(from_x, from_low, from_high))


@translation(aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp_min(op: Translator, x: Value, low: Any) -> Value:
    return clamp(op, x, low, None)


@translation(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(op: Translator, x: Value, high: Any) -> Value:
    return clamp(op, x, None, high)


@translation(aten.where.self)
def where(op: Translator, condition: Value, a: Value, b: Value) -> Value:
    a, b = (op.cast(x, op.result_dtype) for x in (a, b))
    return op.Where(op.cast(condition, DataType.BOOL), a, b)


@translation(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(op: Translator, x: Value, mask: Value, fill: Any) -> Value:
    return op.Where(mask, op.cast_like(fill, x), x)
