"""Element-wise arithmetic, comparison and selection."""

from __future__ import annotations

import functools
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.checks import require
from ortgrad.graph.values import is_float, scalar
from ortgrad.ops import elementary
from ortgrad.ops.routing import keep_where, straight_through, with_slopes

adopt(
    aten.abs, aten.neg, aten.exp, aten.log, aten.sqrt, aten.reciprocal, aten.erf, aten.sin,
    aten.cos, aten.tan, aten.asin, aten.acos, aten.atan, aten.sinh, aten.cosh, aten.tanh,
    aten.asinh, aten.acosh, aten.atanh, aten.sigmoid,
    promote=1,
)  # fmt: skip
adopt(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, unify=2)


def _scaled(op: Translator, x: Value, alpha: Any) -> Value:
    return x if alpha == 1 else x * op.cast_like(alpha, x)


@translation(aten.add.Tensor, aten.add.Scalar)
def add(op: Translator, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = op.promote(a, b)
    return op.Or(a, b) if a.dtype == DataType.BOOL else a + _scaled(op, b, alpha)


@translation(aten.sub.Tensor, aten.sub.Scalar)
def sub(op: Translator, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = op.promote(a, b)
    return a - _scaled(op, b, alpha)


@translation(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(op: Translator, a: Any, b: Any, alpha: Any = 1) -> Value:
    return sub(op, b, a, alpha)


@translation(aten.mul.Tensor, aten.mul.Scalar)
def mul(op: Translator, a: Any, b: Any) -> Value:
    a, b = op.promote(a, b)
    return op.And(a, b) if a.dtype == DataType.BOOL else a * b


@translation(aten.div.Tensor, aten.div.Scalar)
def div(op: Translator, a: Any, b: Any) -> Value:
    a, b = op.promote(a, b)
    return a / b


@translation(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(op: Translator, base: Any, exponent: Any) -> Value:
    x, e = op.promote(base, exponent)
    if not is_float(x):
        return _integer_power(op, x, e)
    if exponent == 0.5:  # PyTorch uses sqrt here, which differs from pow at -inf.
        return op.Sqrt(x)
    return rsqrt(op, x) if exponent == -0.5 else op.Pow(x, e)


def _integer_power(op: Translator, x: Value, exponent: Value) -> Value:
    """Integer Pow in ONNX Runtime 1.22 and 1.32 goes through float64, so 3 ** 39 is inexact.

    A result that float64 cannot hold exactly fails the run, which leaves it to PyTorch.
    """
    if (count := scalar(exponent)) in (1, 2, 3):
        return functools.reduce(op.Mul, [x] * count)
    y = op.Pow(op.cast(x, DataType.DOUBLE), op.cast(exponent, DataType.DOUBLE))
    return require(op, op.cast(y, DataType.INT64), op.Less(op.Abs(y), 2.0**53))


@translation(aten.rsqrt.default)
def rsqrt(op: Translator, x: Value) -> Value:
    return op.Reciprocal(op.Sqrt(*op.promote(x)))


@translation(aten.log1p.default)
def log1p(op: Translator, x: Value) -> Value:
    (x,) = op.promote(x)
    return straight_through(op, elementary.log1p(op, x), op.Log(x + 1))


@translation(aten.expm1.default)
def expm1(op: Translator, x: Value) -> Value:
    (x,) = op.promote(x)
    exp = op.Exp(x)
    near = op.Tanh(x * 0.5) * (exp + 1)
    return with_slopes(op, op.Where(op.Less(op.Abs(x), 1), near, exp - 1), x, exp)


@translation(aten.addcmul.default)
def addcmul(op: Translator, x: Value, a: Value, b: Value, value: Any) -> Value:
    x, a, b = op.promote(x, a, b)
    return x + _scaled(op, a, value) * b


@translation(aten.addcdiv.default)
def addcdiv(op: Translator, x: Value, a: Value, b: Value, value: Any) -> Value:
    x, a, b = op.promote(x, a, b)
    return x + _scaled(op, a, value) / b


@translation(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(op: Translator, start: Value, end: Value, weight: Any) -> Value:
    """Interpolate from the nearer end, so that both ends are exact."""
    start, end, weight = op.promote(start, end, weight)
    span, rest, near_start = end - start, 1 - weight, op.Less(op.Abs(weight), 0.5)
    y = op.Where(near_start, start + weight * span, end - rest * span)
    return with_slopes(op, y, start, rest, end, weight, weight, span)


@translation(aten.sign.default, aten.sgn.default)
def sign(op: Translator, x: Value) -> Value:
    return keep_where(op, op.Sign(x), op.Equal(x, x))


translation(aten.isnan.default)(elementary.is_nan)


@translation(aten.isinf.default)
def isinf(op: Translator, x: Value) -> Value:
    return op.IsInf(x) if is_float(x) else elementary.is_nan(op, x)


translation(aten.isposinf.default)(lambda op, x: op.And(isinf(op, x), op.Greater(x, 0)))
translation(aten.isneginf.default)(lambda op, x: op.And(isinf(op, x), op.Less(x, 0)))


@translation(aten.maximum.default)
def maximum(op: Translator, a: Value, b: Value) -> Value:
    return op.Max(*op.promote(a, b))


@translation(aten.minimum.default)
def minimum(op: Translator, a: Value, b: Value) -> Value:
    return op.Min(*op.promote(a, b))


@translation(aten.where.self)
def where(op: Translator, condition: Value, a: Value, b: Value) -> Value:
    a, b = (op.cast(x, op.result_dtype) for x in (a, b))
    return op.Where(op.cast(condition, DataType.BOOL), a, b)


@translation(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(op: Translator, x: Value, mask: Value, fill: Any) -> Value:
    return op.Where(mask, op.cast_like(fill, x), x)
