"""Special functions. Each is computed in float64, whatever the type of its input."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
from numpy.polynomial import Polynomial, chebyshev
from onnx_ir import DataType, Value

from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.ops.elementary import log1p, polynomial, tan, with_sign_of

ERF_SLOPE = 2 / math.sqrt(math.pi)  # The derivative of erf at zero.
_SHIFT = 10  # From this argument up, eight terms of Stirling's series reach float64's precision.
_TERMS = 8


@functools.cache
def _interpolant(function: Callable[..., Any], *settings: Any) -> list[float]:
    """The Chebyshev series of a sympy function that is smooth on [-1, 1]."""

    def exact(points: Any) -> Any:
        return [float(function(sympy.Float(t, 30), *settings).evalf(30)) for t in points]

    return chebyshev.chebinterpolate(exact, 29).tolist()


def _interpolated(op: Builder, t: Value, function: Callable[..., Any], *settings: Any) -> Value:
    """Evaluate the Chebyshev series of `function` at `t`, by Clenshaw's recurrence."""
    first, *middle, last = _interpolant(function, *settings)
    twice, later, latest = t + t, op.cast_like(last, t), op.cast_like(0, t)
    for coefficient in reversed(middle):
        later, latest = twice * later - latest + coefficient, later
    return t * later - latest + first


def _erfcx_curve(t: Any) -> Any:
    """`(1 + 2x) * erfcx(x)`, with [0, inf) mapped to [-1, 1), which makes it smooth."""
    x = 4 * (1 + t) / (1 - t)
    return (1 + 2 * x) * sympy.exp(x * x) * sympy.erfc(x)


def _scaled_tail(op: Builder, magnitude: Value) -> Value:
    """erfcx of a non-negative float64."""
    t = 1 - 8 / (magnitude + 4)
    return _interpolated(op, t, _erfcx_curve) / (magnitude + magnitude + 1)


def _tail(op: Builder, x: Value) -> Value:
    """`erfc(|x|)`, for a float64."""
    return _scaled_tail(op, op.Abs(x)) * op.Exp(-(x * x))


@formula
def erf(op: Builder, x: Value) -> Value:
    """For float64, which has no Erf kernel in ONNX Runtime 1.22 or 1.32."""
    series = [ERF_SLOPE * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13)]
    near = x * polynomial(op, x * x, series)
    return op.Where(op.Less(op.Abs(x), 0.5), near, with_sign_of(op, 1 - _tail(op, x), x))


@operator
def erfc(op: Builder, x: Value) -> Value:
    tail = _tail(op, op.cast(x, DataType.DOUBLE))
    return op.cast_like(op.Where(op.Less(x, 0), 2 - tail, tail), x)


@operator
def erfcx(op: Builder, x: Value) -> Value:
    wide = op.cast(x, DataType.DOUBLE)
    tail = _scaled_tail(op, op.Abs(wide))
    mirrored = op.Exp(wide * wide) * 2 - tail
    return op.cast_like(op.Where(op.Less(x, 0), mirrored, tail), x)


@operator
def log_ndtr(op: Builder, x: Value) -> Value:
    t = op.cast(x, DataType.DOUBLE) * math.sqrt(0.5)
    scaled, square = _scaled_tail(op, op.Abs(t)) * 0.5, t * t
    upper = log1p(op, -(scaled * op.Exp(-square)))
    return op.cast_like(op.Where(op.Less(x, 0), op.Log(scaled) - square, upper), x)


def _inverse_erf(op: Builder, y: Value, rest: Value) -> Value:
    """`rest` is `1 - |y|`, which the caller may know more precisely than `y`."""
    # Winitzki's approximation is within 1%. Newton's method on log(erfc) refines it.
    log_rest, log_both = op.Log(rest), op.Log(rest * (2 - rest))
    middle = log_both * 0.5 + 2 / (math.pi * 0.147)
    z = op.Sqrt(op.Sqrt(middle * middle - log_both / 0.147) - middle)
    for _ in range(3):
        scaled = _scaled_tail(op, z)
        error = op.Log(scaled) - z * z - log_rest
        z = z + error * (scaled / ERF_SLOPE)
    far = with_sign_of(op, op.Where(op.Equal(rest, 0), math.inf, z), y)
    u = y / ERF_SLOPE
    near = u * polynomial(op, u * u, [1, 1 / 3, 7 / 30, 127 / 630, 4369 / 22680])
    return op.Where(op.Less(op.Abs(y), 0.03), near, far)


@operator
def erfinv(op: Builder, x: Value) -> Value:
    wide = op.cast(x, DataType.DOUBLE)
    return op.cast_like(_inverse_erf(op, wide, 1 - op.Abs(wide)), x)


@operator
def ndtri(op: Builder, x: Value) -> Value:
    twice = op.cast(x, DataType.DOUBLE) * 2
    z = _inverse_erf(op, twice - 1, op.Min(twice, 2 - twice))
    return op.cast_like(z * math.sqrt(2), x)


def _stirling(op: Builder, z: Value, n: int, terms: int) -> Value:
    """The sum of B(2k) (2k + n - 1)! / (2k)! / z ** (2k + n) over k. lgamma uses n = -1."""
    series = [
        float(sympy.bernoulli(2 * k) * math.factorial(2 * k + n - 1) / math.factorial(2 * k))
        for k in range(1, terms + 1)
    ]
    return polynomial(op, op.Reciprocal(z * z), series) * op.Pow(z, -2 - n)


def _angle(op: Builder, x: Value) -> Value:
    """`pi * x`, reduced to [-pi / 2, pi / 2]."""
    return (x - op.Round(x)) * math.pi


@operator
def lgamma(op: Builder, x: Value) -> Value:
    wide, mirrored = op.cast(x, DataType.DOUBLE), op.Less(x, 0)
    a = op.Where(mirrored, 1 - wide, wide)
    small = op.Less(a, _SHIFT)
    z = op.Where(small, a + _SHIFT, a)
    steps = functools.reduce(op.Mul, [a + k for k in range(_SHIFT)])
    y = (z - 0.5) * (op.Log(z) - 1)
    y = y + (_stirling(op, z, -1, _TERMS) + (math.log(2 * math.pi) / 2 - 0.5))
    y = y - op.Where(small, op.Log(steps), 0)
    y = op.Where(op.Or(op.Equal(a, 1), op.Equal(a, 2)), 0, y)
    reflection = op.Log(math.pi / op.Abs(op.Sin(_angle(op, wide))))
    y = op.Where(mirrored, reflection - y, y)
    return op.cast_like(op.Where(op.IsInf(wide), math.inf, y), x)


@operator
def polygamma(op: Builder, x: Value, *, n: int) -> Value:
    """The n-th derivative of digamma."""
    wide = op.cast(x, DataType.DOUBLE)
    shift, terms, limit, angle = _SHIFT + n, _TERMS, 0.0, _angle(op, wide)
    if n == 1:  # Follow PyTorch's less precise trigamma, since the difference shows near a pole.
        shift, terms, limit, angle = 6, 3, 0.5, op.cast(x * math.pi, DataType.DOUBLE)
    mirrored, sign = op.Less(x, limit), (-1) ** (n + 1)
    a = op.Where(mirrored, 1 - wide, wide)
    z = a + shift
    powers = [op.Pow(a + k, -1 - n) for k in range(shift)]
    steps = functools.reduce(op.Add, powers, op.Pow(z, -1 - n) * 0.5)
    leading = op.Pow(z, -n) * float(math.factorial(n - 1)) if n else -op.Log(z)
    y = leading + _stirling(op, z, n, terms) + steps * float(math.factorial(n))
    # The reflection formula needs the n-th derivative of pi * cot(pi * x), a polynomial in cot.
    in_cotangent: Any = Polynomial([0, math.pi])
    for _ in range(n):
        in_cotangent = in_cotangent.deriv() * Polynomial([-math.pi, 0, -math.pi])
    reflection = polynomial(op, op.Reciprocal(tan(op, angle)), in_cotangent.coef.tolist())
    if n == 0:
        reflection = op.Where(op.Equal(angle, 0), math.nan, reflection)
    y = op.Where(mirrored, -(y + reflection), y * sign)
    if n > 1:  # At the infinities, follow PyTorch's zeta function.
        infinite = op.IsInf(wide)
        y = op.Where(infinite, op.Where(mirrored, op.cast_like(sign * math.inf, y), math.nan), y)
    return op.cast_like(y, x)


def _bessel_curve(t: Any, order: int, far: bool) -> Any:
    x = 16 / (1 + t) if far else 4 * (1 + t)
    return sympy.besseli(order, x) * sympy.exp(-x) * (sympy.sqrt(x) if far else x**-order)


@operator
def bessel(op: Builder, x: Value, *, order: int, scaled: int) -> Value:
    """The modified Bessel function I0 or I1. `scaled` divides it by exp(|x|)."""
    magnitude = op.Abs(op.cast(x, DataType.DOUBLE))
    near = _interpolated(op, magnitude / 4 - 1, _bessel_curve, order, False)
    far = _interpolated(op, 16 / magnitude - 1, _bessel_curve, order, True)
    near = near * magnitude if order else near
    y = op.cast_like(op.Where(op.Less(magnitude, 8), near, far / op.Sqrt(magnitude)), x)
    y = y if scaled else y * op.Exp(op.Abs(x))
    return with_sign_of(op, y, x) if order else y
