"""Arithmetic on complex tensors, decomposed into arithmetic on their real and imaginary parts."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ortgrad.capture.complexes import complex_decomposition, is_complex
from ortgrad.capture.translations import statistics
from ortgrad.capture.translations.complex_parts import real_type
from ortgrad.capture.translator import aten
from ortgrad.torch_internals import OpOverload, common_dtype

_MAX_FACTORS = 16  # Integer powers up to this one are computed by repeated multiplication.


@dataclass(frozen=True)
class Complex:
    """Each part is a tensor or a number. For a real operand `imag` is None, which saves work."""

    real: Any
    imag: Any = None

    @classmethod
    def of(cls, x: Any, dtype: torch.dtype | None = None) -> Complex:
        if isinstance(x, Complex):
            return x
        parts = (x.real, x.imag) if is_complex(x) else (x,)
        return cls(*(p.to(dtype) if dtype and isinstance(p, Tensor) else p for p in parts))

    def tensor(self) -> Tensor:
        like = self.real if isinstance(self.real, Tensor) else self.imag
        parts = self.real, 0 if self.imag is None else self.imag
        return torch.complex(*(p if isinstance(p, Tensor) else like.new_full((), p) for p in parts))

    def map(self, function: Callable[[Any], Any]) -> Complex:
        return Complex(function(self.real), None if self.imag is None else function(self.imag))

    def conj(self) -> Complex:
        return Complex(self.real, None if self.imag is None else -self.imag)

    def is_zero(self) -> Any:
        return self.real == 0 if self.imag is None else (self.real == 0) & (self.imag == 0)

    def one_where(self, condition: Tensor) -> Complex:
        return Complex(self.real.masked_fill(condition, 1), self.imag.masked_fill(condition, 0))

    def __neg__(self) -> Complex:
        return self.map(operator.neg)

    def __add__(self, other: Any) -> Complex:
        other = Complex.of(other)
        parts = [part for part in (self.imag, other.imag) if part is not None]
        return Complex(
            self.real + other.real, functools.reduce(operator.add, parts) if parts else None
        )

    def __sub__(self, other: Any) -> Complex:
        return self + -Complex.of(other)

    def __mul__(self, other: Any) -> Complex:
        if isinstance(other, int) and other == 1:
            return self
        return self.product(operator.mul, Complex.of(other))

    def product(self, times: Callable[[Any, Any], Any], other: Complex) -> Complex:
        """The complex product. `times` is the product of real tensors to use, such as mul or mm."""
        if other.imag is None:
            return self.map(lambda part: times(part, other.real))
        if self.imag is None:
            return other.map(lambda part: times(self.real, part))
        real = times(self.real, other.real) - times(self.imag, other.imag)
        return Complex(real, times(self.real, other.imag) + times(self.imag, other.real))

    def __truediv__(self, other: Any) -> Complex:
        other = Complex.of(other)
        if other.imag is None:
            return self.map(lambda part: part / other.real)
        if not isinstance(other.real, Tensor):
            divisor = complex(other.real, other.imag)
            return self * (1 / divisor) if divisor else self / 0.0
        # Scale the divisor first, since its square could overflow or underflow.
        scale = torch.maximum(other.real.abs(), other.imag.abs()).detach()
        unit = (other / scale.masked_fill(scale == 0, 1)).one_where(scale == 0)
        return self * unit.conj() / ((unit.real * unit.real + unit.imag * unit.imag) * scale)


def _formula(*operators: Any, operands: int = 1) -> Callable[[Any], Any]:
    """Register a function whose first `operands` arguments become `Complex` values of one type."""

    def register(formula: Callable[..., Any]) -> Any:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            dtype = real_type(common_dtype(*args[:operands]))
            values = (Complex.of(x, dtype) for x in args[:operands])
            y = formula(*values, *args[operands:], **kwargs)
            return y.tensor() if isinstance(y, Complex) else y

        complex_decomposition(*operators)(decompose)
        return formula

    return register


def _binary(*operators: Any) -> Callable[[Any], Any]:
    return _formula(*operators, operands=2)


_binary(aten.add.Tensor, aten.add.Scalar)(lambda a, b, alpha=1: a + b * alpha)
_binary(aten.sub.Tensor, aten.sub.Scalar)(lambda a, b, alpha=1: a - b * alpha)
_binary(aten.rsub.Tensor, aten.rsub.Scalar)(lambda a, b, alpha=1: b - a * alpha)
_binary(aten.mul.Tensor, aten.mul.Scalar)(operator.mul)
_binary(aten.div.Tensor, aten.div.Scalar)(operator.truediv)
_formula(aten.addcmul.default, operands=3)(lambda x, a, b, value=1: x + a * value * b)
_formula(aten.addcdiv.default, operands=3)(lambda x, a, b, value=1: x + a * value / b)
_formula(aten.lerp.Scalar, aten.lerp.Tensor, operands=3)(lambda a, b, w: a + w * (b - a))
_formula(aten.reciprocal.default)(lambda z: Complex(1) / z)
_formula(aten._conj_physical.default, aten.conj_physical.default)(Complex.conj)
_formula(aten.isnan.default)(lambda z: z.real.isnan() | z.imag.isnan())
_formula(aten.isinf.default)(lambda z: z.real.isinf() | z.imag.isinf())


@_binary(aten.eq.Tensor, aten.eq.Scalar)
def equal(a: Complex, b: Complex) -> Tensor:
    left, right = (0 if z.imag is None else z.imag for z in (a, b))
    return (a.real == b.real) & (left == right)


_binary(aten.ne.Tensor, aten.ne.Scalar)(lambda a, b: ~equal(a, b))


@_formula(aten.abs.default)
def magnitude(z: Complex) -> Tensor:
    """The gradient at zero is zero, whereas `hypot`'s is NaN."""
    zero = z.is_zero()
    return torch.hypot(z.real.masked_fill(zero, 1), z.imag).masked_fill(zero, 0)


@_formula(aten.angle.default)
def angle(z: Complex) -> Tensor:
    return torch.atan2(z.imag, z.real)


@_formula(aten.sgn.default)
def direction(z: Complex) -> Complex:
    zero = z.is_zero()
    return (z / magnitude(z).masked_fill(zero, 1)).map(lambda part: part.masked_fill(zero, 0))


@_formula(aten.exp.default)
def exp(z: Complex) -> Complex:
    return Complex(z.imag.cos(), z.imag.sin()) * z.real.exp()


@_formula(aten.expm1.default)
def expm1(z: Complex) -> Complex:
    real = z.real.expm1() * z.imag.cos() - 2 * (z.imag / 2).sin() ** 2
    return Complex(real, z.real.exp() * z.imag.sin())


@_formula(aten.log.default)
def log(z: Complex) -> Complex:
    return Complex(torch.hypot(z.real, z.imag).log(), angle(z))


@_formula(aten.log1p.default)
def log1p(z: Complex) -> Complex:
    """Near zero, adding 1 first would lose precision."""
    far = magnitude(z) > 0.5
    x, y = (part.masked_fill(far, 0) for part in (z.real, z.imag))
    rough = log(z + 1)
    return Complex(torch.where(far, rough.real, (x * (x + 2) + y * y).log1p() / 2), rough.imag)


_formula(aten.exp2.default)(lambda z: exp(z * math.log(2)))
_formula(aten.log2.default)(lambda z: log(z) / math.log(2))
_formula(aten.log10.default)(lambda z: log(z) / math.log(10))


@_formula(aten.sqrt.default)
def sqrt(z: Complex) -> Complex:
    """Compute the larger part from a sum without cancellation, and the other part by division."""
    left = z.real < 0
    large = (torch.hypot(z.real, z.imag) / 2 + torch.where(left, -z.real, z.real) / 2).sqrt()
    small = z.imag / (2 * large.masked_fill(large == 0, 1))
    sign = torch.ones_like(large).copysign(z.imag.detach())
    return Complex(torch.where(left, small * sign, large), torch.where(left, large * sign, small))


_formula(aten.rsqrt.default)(lambda z: Complex(1) / sqrt(z))


def _circular(function: Callable[[Complex], Complex], z: Complex) -> Complex:
    """`function(i z) / i`, which turns sinh into sin and tanh into tan."""
    y = function(Complex(-z.imag, z.real))
    return Complex(y.imag, -y.real)


@_formula(aten.sinh.default)
def sinh(z: Complex) -> Complex:
    return Complex(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin())


@_formula(aten.cosh.default)
def cosh(z: Complex) -> Complex:
    return Complex(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin())


@_formula(aten.tanh.default)
def tanh(z: Complex) -> Complex:
    """Beyond 20 the result no longer changes, and sinh and cosh would eventually overflow."""
    z = Complex(z.real.clamp(-20, 20), z.imag)
    return sinh(z) / cosh(z)


_formula(aten.sin.default)(functools.partial(_circular, sinh))
_formula(aten.tan.default)(functools.partial(_circular, tanh))
_formula(aten.cos.default)(lambda z: cosh(Complex(-z.imag, z.real)))
_formula(aten.sigmoid.default)(lambda z: Complex(1) / (exp(-z) + 1))


@complex_decomposition(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Any, exponent: Any) -> Any:
    dtype = common_dtype(base, exponent)
    if not isinstance(base, Tensor):
        base = exponent.new_full((), base, dtype=dtype)
    z, e = Complex.of(base.to(dtype)), Complex.of(exponent, dtype.to_real())
    if isinstance(exponent, int | float | complex):
        if exponent == 0:
            return Complex(z.real**0).tensor()
        if exponent == 0.5:
            return sqrt(z).tensor()
        if exponent in range(-_MAX_FACTORS, _MAX_FACTORS + 1):
            y = functools.reduce(operator.mul, [z] * abs(int(e.real)))
            return (y if e.real > 0 else Complex(1) / y).tensor()
    # Where the result is zero, log(0) would put NaN in the gradients.
    vanishes = z.is_zero() & (e.real > 0)
    y = exp(log(z.one_where(vanishes)) * e)
    return y.map(lambda part: part.masked_fill(vanishes, 0)).tensor()


def _product(func: OpOverload, a: Tensor, b: Tensor, *rest: Any) -> Any:
    if a.dtype != b.dtype:  # Eager raises an error for mixed types.
        return NotImplemented
    return Complex.of(a).product(lambda x, y: func(x, y, *rest), Complex.of(b)).tensor()


def _add_product(
    product: OpOverload, x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """With beta 0, PyTorch ignores even a NaN in `x`."""
    y = product(a, b) * alpha
    return y + (x * beta if beta != 0 else x.masked_fill(x.new_ones((), dtype=torch.bool), 0))


for _func in (aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default):
    complex_decomposition(_func)(functools.partial(_product, _func))
complex_decomposition(aten.addmm.default)(functools.partial(_add_product, aten.mm.default))
complex_decomposition(aten.baddbmm.default)(functools.partial(_add_product, aten.bmm.default))
complex_decomposition(aten.addmv.default)(functools.partial(_add_product, aten.mv.default))
complex_decomposition(aten.vdot.default)(lambda a, b: torch.dot(a.conj(), b))


@complex_decomposition(aten.linalg_vector_norm.default)
def vector_norm(z: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    return aten.linalg_vector_norm(z.to(dtype or z.dtype).abs(), *args)


complex_decomposition(aten.norm.Scalar, aten.norm.ScalarOpt_dim)(statistics.norm)


@complex_decomposition(aten.var.correction)
def variance(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    real, imaginary = (aten.var.correction(part, *args, **kwargs) for part in (z.real, z.imag))
    return real + imaginary


@complex_decomposition(aten.std.correction)
def deviation(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return magnitude(Complex(*(aten.std.correction(p, *args, **kwargs) for p in (z.real, z.imag))))
