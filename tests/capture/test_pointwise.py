"""Element-wise operators at zeros, poles, ties, infinities and NaN."""

import pytest
import torch
from torch import special
from torch.nn import functional as F

import ortgrad
from tests.capture.cases import INF, NAN, assert_each_close, check_cases
from tests.eager_check import Lambda, check

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
EDGES = [0.0, 1.0, -1.0, 0.5, -2.5, 2.0, 3.0, 0.1, INF, -INF, NAN]
SPREAD = [
    1e-20,
    -1e-6,
    1e-3,
    0.029,
    0.031,
    0.3,
    -0.49,
    0.9,
    -0.999,
    1.3,
    -3.7,
    7.9,
    8.1,
    -9.2,
    25.3,
]


def named(space, names):
    return {name: getattr(space, name) for name in names.split()}


ELEMENTARY = named(
    torch,
    "abs acos acosh angle asin asinh atan atanh ceil cos cosh deg2rad erf exp exp2 expm1 floor "
    "frac frexp isneginf isposinf log log10 log1p log2 logit nan_to_num rad2deg reciprocal round "
    "rsqrt sigmoid sign sin sinh sqrt tan tanh trunc",
) | {
    "logit with eps": lambda x: torch.logit(x.nan_to_num(), 0.1),  # Eager's slope at NaN varies.
    "round to decimals": lambda x: torch.round(x, decimals=2),
    "cube": lambda x: x**3,
    "root": lambda x: x**0.5,
    "inverse square": lambda x: x**-2,
    "power of 0": lambda x: 0**x,
    "power of 3": lambda x: 3**x,
    "remainder": lambda x: x % 0.3,
}
SPECIAL = named(special, "digamma entr erfc erfcx erfinv gammaln i0 i0e i1 i1e log_ndtr ndtri") | {
    "tetragamma": lambda x: torch.polygamma(2, x),
    "sinc": lambda x: torch.sinc(x + 1),  # Just beside zero, eager's slope is rounding noise.
}
BINARY = named(
    torch,
    "atan2 copysign div fmax fmin fmod hypot logaddexp logaddexp2 maximum minimum pow "
    "remainder xlogy",
) | {
    "xlog1py": special.xlog1py,
    "floor division": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "truncated division": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "lerp": lambda a, b: torch.lerp(a, b, 0.75),
    "clamp": lambda a, b: a.clamp(b, b + 1),
}


@FLOATS
def test_unary(dtype):
    x = torch.tensor(EDGES + SPREAD, dtype=dtype, requires_grad=True)
    check_cases(ELEMENTARY | SPECIAL, [x], same=assert_each_close)


@FLOATS
def test_binary(dtype):
    grids = torch.meshgrid([torch.tensor(EDGES, dtype=dtype)] * 2, indexing="ij")
    check_cases(BINARY, [x.clone().requires_grad_() for x in grids], same=assert_each_close)


def test_second_derivatives():
    x, y = (torch.linspace(a, 0.9, 7).double().requires_grad_() for a in (0.1, 1.7))
    unary = {name: lambda a, b, f=f: f(a) for name, f in SPECIAL.items()}
    unary |= {name: lambda a, b, f=ELEMENTARY[name]: f(a) for name in ("expm1", "logit", "log2")}
    check_cases(unary | BINARY, [x, y], order=2)


def test_float64_activations():
    cases = named(F, "gelu hardswish mish") | {"tanh": lambda x: F.gelu(x, approximate="tanh")}
    x = torch.tensor(SPREAD, dtype=torch.float64, requires_grad=True)
    check_cases(cases, [x], same=assert_each_close)


def test_logarithms_count_exactly():
    cases = {"bits": lambda a, b: a.log2().floor(), "digits": lambda a, b: b.log10().floor()}
    check_cases(cases, [2.0 ** torch.arange(-30, 31), 10.0 ** torch.arange(11)])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_integers(dtype):
    names = ["floor division", "truncated division", "fmod", "remainder", "maximum", "fmin", "div"]
    limit = torch.iinfo(dtype).max
    a = torch.tensor([7, -7, 0, 6, limit, limit - 2, -limit // 3]).to(dtype)
    b = torch.tensor([[2], [-2], [3], [limit - 1], [limit // 5]]).to(dtype)
    check_cases({name: BINARY[name] for name in names}, [a, b], same=assert_each_close)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_bits_and_powers(dtype):
    cases = {
        "and": lambda x: x & 6,
        "xor": lambda x: (x ^ x.flip(0), (x > 0) ^ True),
        "left": lambda x: x << 3,
        "right": lambda x: x >> (x % 11),
        "cube": lambda x: x**3,
        "powers": lambda x: (x % 5 - 2) ** (x % 13),
        "linspace": lambda x: (x[:1] * torch.linspace(-1, 2.5, 6), torch.linspace(3, 4, 1)),
    }
    check_cases(cases, [torch.tensor([1, -7, 0, 100, 2**40 + 9]).to(dtype)], same=assert_each_close)


def test_integer_division_by_zero_raises():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ortgrad.ORTModule(Lambda(torch.remainder))(torch.tensor([1, 2]), torch.tensor([1, 0]))


def test_an_edit_with_default_arguments():
    check(lambda x: x * torch.empty_like(x).bernoulli_() + x.clone().clamp_(0), torch.randn(9))


def test_out_arguments():
    def into(x):
        total, largest, where = torch.zeros(2, 3), torch.empty(3), torch.empty(3, dtype=torch.long)
        torch.div(x[0], 3, out=total[1])
        torch.max(x, 0, out=(largest, where))
        return total + largest, where

    check(into, torch.randn(4, 3))


def test_bounds_in_every_order():
    """PyTorch 2.14 changed the gradient at ties, and releases also differ at NaN."""
    values = torch.tensor([-1.0, 0, 2, NAN])
    operands = [x.clone().requires_grad_() for x in torch.cartesian_prod(*[values] * 3).T]
    cases = {
        "between": torch.clamp,
        "above": lambda x, a, b: (x.clamp(min=a), x.clamp_min(b)),
        "below": lambda x, a, b: (x.clamp(max=a), x.clamp_max(b)),
        "numbers": lambda x, a, b: (x.clamp(-1, 2), a.clamp(0, 0), b.clamp(2, 0)),
        "one number": lambda x, a, b: (x.clamp_min(0), a.clamp_max(0), b.clamp(max=2)),
        "broadcast": lambda x, a, b: x[::16, None].clamp(a[:16]).clamp(max=b[2]),
        "fmax and fmin": lambda x, a, b: (x.fmax(a), a.fmin(b)),
    }
    check_cases(cases, operands)


def test_logical_operators_on_mixed_types():
    def masked(x, *others):
        functions = torch.logical_and, torch.logical_or, torch.logical_xor
        return [x * function(x.relu(), other) for function in functions for other in others]

    x = torch.tensor([0.5, -1, 2, -3], requires_grad=True)
    tiny = torch.tensor([0, NAN, 1e-60, -0.0], dtype=torch.float64)
    check(masked, x, torch.tensor([True, False, False, True]), torch.tensor([0, 2, 256, 0]), tiny)
