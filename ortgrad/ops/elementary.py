"""Elementary functions in standard operators, accurate to the last few bits of float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder

_HUGE = 1e150  # Its square is finite in float64, and adding 1 to it changes nothing.
# Pi / 2 as a sum of three terms. The first has few bits, so that its multiples are exact.
_LEADING = round(math.pi * 2**30) / 2**31
_QUARTER_TURN = _LEADING, math.pi / 2 - _LEADING, math.cos(math.pi / 2)


def polynomial(op: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Horner's rule. The coefficients start with the constant term."""
    total: Any = float(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total


def is_nan(op: Builder, x: Value) -> Value:
    """Like IsNaN, but it also accepts integers."""
    return op.Not(op.Equal(x, x))


def is_negative(op: Builder, x: Value) -> Value:
    """Whether a float's sign bit is set, so -0.0 counts. The sign of a NaN cannot be read."""
    return op.Less(x + op.Reciprocal(x), 0)


def with_sign_of(op: Builder, magnitude: Value, x: Value) -> Value:
    return magnitude * op.Where(is_negative(op, x), op.cast_like(-1, magnitude), 1)


def log1p(op: Builder, x: Value) -> Value:
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return op.Log(rounded) + op.Where(op.Less(op.Abs(x), 0.5), correction, 0)


@formula
def softplus(op: Builder, x: Value) -> Value:
    return op.Max(x, 0) + log1p(op, op.Exp(-op.Abs(x)))


def log_add_exp(op: Builder, a: Value, b: Value, unit: float = 1) -> Value:
    """`log(exp(a) + exp(b))` in the base whose natural logarithm is `unit`."""
    distance = op.Where(op.Equal(a, b), 0, op.Abs(a - b))  # Equal infinities would give NaN.
    return op.Max(a, b) + log1p(op, op.Exp(distance * -unit)) / unit


@formula
def cos(op: Builder, x: Value) -> Value:
    """For float64, which has a Sin kernel but no Cos kernel before ONNX Runtime 1.29."""
    sine = op.Sin(x * 0.5)
    return 1 - sine * sine * 2


@formula
def tan(op: Builder, x: Value) -> Value:
    """Reduce by quarter turns first, since Sin and Cos lose digits near zeros other than 0."""
    turns = op.Where(op.Less(op.Abs(x), 1e6), op.Round(x / (math.pi / 2)), 0)
    for part in _QUARTER_TURN:
        x = x - turns * part
    sin, cos = op.Sin(x), op.Cos(x)
    even = op.Equal(op.Mod(turns, 2, fmod=1), 0)
    return op.Where(even, sin / cos, -(cos / sin))


@formula
def atan(op: Builder, x: Value) -> Value:
    """Halve the angle three times, after which the Taylor series is short."""
    z = op.Where(op.Greater(op.Abs(x), _HUGE), op.Sign(x) * _HUGE, x)
    for _ in range(3):
        z = z / (op.Sqrt(z * z + 1) + 1)
    series = [8 * (-1) ** k / (2 * k + 1) for k in range(12)]
    return z * polynomial(op, z * z, series)


@formula
def asin(op: Builder, x: Value) -> Value:
    return atan(op, x / op.Sqrt((1 - x) * (1 + x)))


@formula
def acos(op: Builder, x: Value) -> Value:
    return atan(op, op.Sqrt((1 - x) / (1 + x))) * 2


@formula
def cosh(op: Builder, x: Value) -> Value:
    root = op.Exp(op.Abs(x) * 0.5)  # exp(x) overflows before cosh(x) does.
    return root * 0.5 * root + 0.5 / (root * root)


@formula
def sinh(op: Builder, x: Value) -> Value:
    return op.Tanh(x) * cosh(op, x)


@formula
def asinh(op: Builder, x: Value) -> Value:
    magnitude, square = op.Abs(x), x * x
    excess = square / (op.Sqrt(square + 1) + 1)
    return with_sign_of(op, _log_twice_if_huge(op, magnitude, log1p(op, magnitude + excess)), x)


@formula
def acosh(op: Builder, x: Value) -> Value:
    above = x - 1
    root = op.Sqrt(above) * op.Sqrt(x + 1)
    return _log_twice_if_huge(op, x, log1p(op, above + root))


def _log_twice_if_huge(op: Builder, x: Value, otherwise: Value) -> Value:
    """asinh and acosh both equal `log(2 * x)` for an `x` whose square would overflow."""
    return op.Where(op.Greater(x, _HUGE), op.Log(x) + math.log(2), otherwise)


@formula
def atanh(op: Builder, x: Value) -> Value:
    return (log1p(op, x) - log1p(op, -x)) * 0.5
