"""Elementary functions in the kernel language, each accurate to a few ulp."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ortgrad.kernels.codegen.language import F32, F64, I32, I64, Var, fma, where


class _Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int
    ln2: tuple[float, float]  # The first part has so few bits that its multiples are exact.
    exp: Sequence[float]  # A fit of (exp(r) - 1 - r) / r**2, for |r| up to ln(2) / 2.
    log_terms: int


_FORMATS = {
    F32: _Format(
        I32, 23, 127, (0.693359375, math.log(2) - 0.693359375),
        (0.499999995, 0.166665737, 0.0416668564, 0.00836374259, 0.00139020307), 4,
    ),
    F64: _Format(
        I64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10),
        [1 / math.factorial(n) for n in range(2, 14)], 10,
    ),
}  # fmt: skip
# Minimax fits for float32: erf(x) / x in x**2 up to 1, and erfc(x) exp(x**2) / t in 1 / (1 + x/2).
_ERF = (
    1.12837917, -0.376126258, 0.112835851, -0.0268538119, 0.00518832768, -0.000801019357,
    7.85386117e-05,
)  # fmt: skip
_ERFC = (
    0.282273487, 0.278211533, 0.279196397, 0.0412338914, 0.388121675, -0.358209197, 0.0891723437,
)  # fmt: skip


def polynomial(x: Var, coefficients: Sequence[float]) -> Var:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def _reduce(x: Var) -> tuple[Var, Var]:
    """Return an integer `n` and a small `e` such that exp(x) is 2**n * (1 + e)."""
    form = _FORMATS[x.kind]
    shift = 1.5 * 2.0**form.mantissa  # Adding this constant rounds to an integer.
    n = fma(x, 1 / math.log(2), shift) - shift
    r = fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))
    return n, fma(r * r, polynomial(r, form.exp), r)


def _power_of_two(n: Var) -> Var:
    form = _FORMATS[n.kind]
    biased = n + (1.5 * 2.0**form.mantissa + form.bias)
    return (biased.bits_as(form.integer) << form.mantissa).bits_as(n.kind)


def _has_special_functions(x: Var) -> bool:
    return x.kind == F32 and x.k.has_special_functions


def _quotient(a: Var | float, b: Var) -> Var:
    """Return `a / b`, using the target's approximate division if it has one."""
    return b.k.apply("quotient", *b.k.promote(a, b)) if _has_special_functions(b) else a / b


def _exp_by_exp2(x: Var) -> Var:
    """Compute exp(x) as exp(x / 2) squared, since the exp2 instruction returns no subnormals."""
    root = (half := x * (0.5 / math.log(2))).apply("exp2")
    ln4 = 2 * _FORMATS[F32].ln2[0], 2 * _FORMATS[F32].ln2[1]
    rest = fma(half, -ln4[1], fma(half, -ln4[0], x))  # The rounding error of the exponent.
    return root * (root * (where(abs(x) < 128, rest, 0) + 1))


def exp(x: Var) -> Var:
    if _has_special_functions(x):
        return _exp_by_exp2(x)
    form = _FORMATS[x.kind]
    underflows = x < -(form.bias + form.mantissa) * math.log(2)
    limit = (form.bias + 2) * math.log(2)
    n, e = _reduce(where(underflows, 0, where(x > limit, limit, x)))
    half = (n * 0.5).apply("floor")  # Scaling in two steps can reach subnormals and infinity.
    scale = _power_of_two(half)
    return where(underflows, 0, fma(e, scale, scale) * _power_of_two(n - half))


def exp_of_negative(x: Var) -> Var:
    """Return exp(x) for x <= 0. It is faster than `exp`, and may flush subnormal results to 0."""
    if _has_special_functions(x):
        return _exp_by_exp2(x)
    n, e = _reduce(x)
    scale = _power_of_two(n)
    return where(x < (2 - _FORMATS[x.kind].bias) * math.log(2), 0, fma(e, scale, scale))


def softmax_shift(largest: Var) -> Var:
    """Return what to subtract before `exp`. If every term is -inf, they then give 0, not NaN."""
    return where(largest.equals(-math.inf), 0, largest)


def log(x: Var) -> Var:
    form = _FORMATS[x.kind]
    tiny = x < 2.0 ** (1 - form.bias)
    bits = where(tiny, x * 2.0**form.mantissa, x).bits_as(form.integer)
    exponent = (bits >> form.mantissa).to(I32).to(x.kind) - form.bias
    m = (bits & (1 << form.mantissa) - 1 | form.bias << form.mantissa).bits_as(x.kind)
    high = m > math.sqrt(2)
    exponent = where(tiny, exponent - form.mantissa, exponent) + high.to(x.kind)
    f = where(high, m * 0.5, m) - 1
    s = f / (f + 2)  # log(1 + f) is 2 atanh(s).
    rest = s * s * polynomial(s * s, [2 / (2 * i + 3) for i in range(form.log_terms)])
    y = fma(exponent, form.ln2[0], fma(exponent, form.ln2[1], fma(s, rest - f, f)))
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), y, special)


def tanh(x: Var) -> Var:
    n, e = _reduce(where(abs(x) > 20, 20, abs(x)) * -2)
    scale = _power_of_two(n)
    less_one = fma(e, scale, scale - 1)
    return _quotient(less_one, less_one + 2).apply("copysign", x)


def sigmoid(x: Var, *, to_subnormals: bool = False) -> Var:
    e = (exp if to_subnormals else exp_of_negative)(-abs(x))
    return _quotient(where(x < 0, e, 1), e + 1)


def _tail(z: Var, gaussian: Var) -> Var:
    """Return erfc(|z|) in float32, given `gaussian` = exp(-z**2)."""
    t = _quotient(1, fma(abs(z), 0.5, 1))
    return polynomial(t, _ERFC) * t * gaussian


def erf(x: Var) -> Var:
    far = (1 - _tail(x, exp_of_negative(-x * x))).apply("copysign", x)
    return where(abs(x) < 1, x * polynomial(x * x, _ERF), far)


def normal(x: Var) -> tuple[Var, Var]:
    """Return the CDF and the density of the standard normal distribution at `x`."""
    z = x * math.sqrt(0.5)
    gaussian = exp_of_negative(-z * z)
    tail = _tail(z, gaussian) * 0.5
    return where(x < 0, tail, 1 - tail), gaussian * (1 / math.sqrt(2 * math.pi))
