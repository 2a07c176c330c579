"""Elementary functions in standard operators, accurate to the last few bits of float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from ortgrad.graph.builder import Builder

_HUGE = 1e150  # Its square is finite in float64, and adding 1 to it changes nothing.
# Pi / 2 as a sum. The first term is short, so that its multiples are exact.
_LEADING = round(math.pi * 2**30) / 2**31
_QUARTER_TURN = _LEADING, math.pi / 2 - _LEADING, math.cos(math.pi / 2)


def polynomial(op: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients go from the constant term up."""
    total: Any = float(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = op.Add(op.Mul(total, x), float(coefficient))
    return total


def is_nan(op: Builder, x: Value) -> Value:
    """Unlike IsNaN, it takes integers too."""
    return op.Not(op.Equal(x, x))


def is_negative(op: Builder, x: Value) -> Value:
    """Whether a float's sign bit is set, so -0.0 counts. The sign of a NaN cannot be read."""
    return op.Less(op.Add(x, op.Reciprocal(x)), 0)


def with_sign_of(op: Builder, size: Value, x: Value) -> Value:
    return op.Mul(size, op.Where(is_negative(op, x), op.cast_like(-1, size), 1))


def log1p(op: Builder, x: Value) -> Value:
    rounded = op.Add(x, 1)
    lost = op.Div(op.Sub(x, op.Sub(rounded, 1)), rounded)
    return op.Add(op.Log(rounded), op.Where(op.Less(op.Abs(x), 0.5), lost, 0))


def softplus(op: Builder, x: Value) -> Value:
    return op.Add(op.Max(x, 0), log1p(op, op.Exp(op.Neg(op.Abs(x)))))


def log_add_exp(op: Builder, a: Value, b: Value, unit: float = 1) -> Value:
    """`unit` is the natural logarithm of the base."""
    distance = op.Where(op.Equal(a, b), 0, op.Abs(op.Sub(a, b)))  # Equal infinities.
    return op.Add(op.Max(a, b), op.Div(log1p(op, op.Exp(op.Mul(distance, -unit))), unit))


def cos(op: Builder, x: Value) -> Value:
    """Older runtimes have Sin for float64, but no Cos."""
    sine = op.Sin(op.Mul(x, 0.5))
    return op.Sub(1, op.Mul(op.Mul(sine, sine), 2))


def tan(op: Builder, x: Value) -> Value:
    """Take out the quarter turns first: Sin and Cos lose digits near their other zeros."""
    turns = op.Where(op.Less(op.Abs(x), 1e6), op.Round(op.Div(x, math.pi / 2)), 0)
    for part in _QUARTER_TURN:
        x = op.Sub(x, op.Mul(turns, part))
    sin, cos = op.Sin(x), op.Cos(x)
    even = op.Equal(op.Mod(turns, 2, fmod=1), 0)
    return op.Where(even, op.Div(sin, cos), op.Neg(op.Div(cos, sin)))


def atan(op: Builder, x: Value) -> Value:
    """Halve the angle three times, after which the Taylor series is short."""
    z = op.Where(op.Greater(op.Abs(x), _HUGE), op.Mul(op.Sign(x), _HUGE), x)
    for _ in range(3):
        z = op.Div(z, op.Add(op.Sqrt(op.Add(op.Mul(z, z), 1)), 1))
    series = [8 * (-1) ** k / (2 * k + 1) for k in range(12)]
    return op.Mul(z, polynomial(op, op.Mul(z, z), series))


def asin(op: Builder, x: Value) -> Value:
    return atan(op, op.Div(x, op.Sqrt(op.Mul(op.Sub(1, x), op.Add(1, x)))))


def acos(op: Builder, x: Value) -> Value:
    return op.Mul(atan(op, op.Sqrt(op.Div(op.Sub(1, x), op.Add(1, x)))), 2)


def cosh(op: Builder, x: Value) -> Value:
    root = op.Exp(op.Mul(op.Abs(x), 0.5))  # exp(x) overflows before cosh(x) does.
    return op.Add(op.Mul(op.Mul(root, 0.5), root), op.Div(0.5, op.Mul(root, root)))


def sinh(op: Builder, x: Value) -> Value:
    return op.Mul(op.Tanh(x), cosh(op, x))


def asinh(op: Builder, x: Value) -> Value:
    size, square = op.Abs(x), op.Mul(x, x)
    excess = op.Div(square, op.Add(op.Sqrt(op.Add(square, 1)), 1))
    return with_sign_of(op, _log_twice_if_huge(op, size, log1p(op, op.Add(size, excess))), x)


def acosh(op: Builder, x: Value) -> Value:
    above = op.Sub(x, 1)
    root = op.Mul(op.Sqrt(above), op.Sqrt(op.Add(x, 1)))
    return _log_twice_if_huge(op, x, log1p(op, op.Add(above, root)))


def _log_twice_if_huge(op: Builder, x: Value, otherwise: Value) -> Value:
    return op.Where(op.Greater(x, _HUGE), op.Add(op.Log(x), math.log(2)), otherwise)


def atanh(op: Builder, x: Value) -> Value:
    return op.Mul(op.Sub(log1p(op, x), log1p(op, op.Neg(x))), 0.5)
