"""Complex tensors, which a graph holds as pairs of reals."""

import pytest
import torch
from torch import nn

import ortgrad
from tests.capture.cases import assert_each_close, check_cases
from tests.eager_check import Lambda, assert_same, check, compare, pair, rand

C64, C128 = torch.complex64, torch.complex128


def real_and_imaginary(function):
    """`check_cases` draws real cotangents, which would leave half of each gradient untested."""

    def parts(*args):
        y = function(*args)
        return (y.real, y.imag) if y.is_complex() else y

    return parts


def check_parts(cases, *calls, **settings):
    check_cases({name: real_and_imaginary(f) for name, f in cases.items()}, *calls, **settings)


def operands(rows, columns, dtype=C64):
    z, w = (rand(rows, columns, dtype=dtype) for _ in range(2))
    return z, w, rand(rows, columns, dtype=dtype.to_real())


ARITHMETIC = {
    "sums": lambda z, w, x: torch.add(z, w, alpha=2j) - x + (1 - 2j - w),
    "products": lambda z, w, x: z * w.conj() * x * (0.5 - 1j) + x * 1j,
    "quotients": lambda z, w, x: z / w + x / z + w / 2j + z / 3,
    "polar form": lambda z, w, x: torch.polar(z.abs(), w.angle()) + torch.polar(x, z.imag),
    "roots": lambda z, w, x: z.sqrt() + w.rsqrt() + z.sgn(),
    "exponentials": lambda z, w, x: z.exp() + w.log() + (1j * x).exp(),
    "powers": lambda z, w, x: z**3 + w**-2 + z**1.5 + z**x + 2**w,
    "reductions": lambda z, w, x: z.sum(0) + w.mean(0) + z.cumsum(1)[0] + z.norm() + w.var(),
    "matrices": lambda z, w, x: z @ w.mH + torch.einsum("ab,cb->ca", z, x.to(z.dtype)),
    "moves": lambda z, w, x: torch.cat([z.flip(0), x, w.roll(1, 1)])[1::2].T.reshape(-1),
    "selection": lambda z, w, x: torch.where(x > 0, z, 2j).masked_fill(x > 1, 0) + (z == w),
    "as reals": lambda z, w, x: (
        torch.view_as_complex(torch.view_as_real(z).flip(-1) * 2).conj().imag
    ),
}
RARER = {
    "circular": lambda z, w, x: z.sin() + w.cos() + (z / 4).tan(),
    "hyperbolic": lambda z, w, x: z.sinh() + w.cosh() + (z / 4).tanh() + (w / 2).sigmoid(),
    "near zero": lambda z, w, x: ((z * 1e-9).log1p() + (w * 1e-9).expm1()) * 1e9,
    "other bases": lambda z, w, x: z.log2() + w.log10() + z.exp2() + z**w,
    "fused": lambda z, w, x: (
        torch.addmm(z @ w.T, w, z.T, beta=1j, alpha=2) + torch.vdot(z[0], w[0])
    ),
    "three operands": lambda z, w, x: torch.addcmul(z, w, x, value=2j) + torch.lerp(z, w, 0.3),
    "made": lambda z, w, x: z * torch.full_like(z, 1j) + z.new_ones(1) + torch.tensor([2 - 1j]),
    "drawn": lambda z, w, x: z * torch.randn(z.shape, dtype=z.dtype) + torch.randn_like(w.T).T,
    "deviation": lambda z, w, x: z.std(1),
    "padded": lambda z, w, x: nn.functional.pad(z, (1, 2), value=3.0)[torch.tensor([1, 0, 1])],
}


def edited(edit):
    def function(z, w, x):
        y = z * 1
        edit(y, w, x)
        return y

    return function


EDITS = {
    "a block": edited(lambda y, w, x: y[1:, -2:].copy_(w[1:, :2])),
    "a row, with reals": edited(lambda y, w, x: y.__setitem__(-1, x[0])),
    "a number": edited(lambda y, w, x: y[:, 0].fill_(1j)),
    "every other column": edited(lambda y, w, x: y[:, ::2].mul_(w[:, ::2].detach())),
    "one part": edited(lambda y, w, x: y.imag.add_(x)),
    "a conjugate": edited(lambda y, w, x: y.T.conj()[0].add_(w[:, 0])),
    "a conjugate's part": edited(lambda y, w, x: y.conj().imag.add_(x)),
    "as reals": edited(lambda y, w, x: torch.view_as_real(y)[0, :, 1].copy_(x[1])),
}


@pytest.mark.parametrize("cases", [ARITHMETIC, EDITS], ids=["arithmetic", "edits"])
def test_operators(cases):
    check_parts(cases, operands(4, 19))


@pytest.mark.slow
@pytest.mark.parametrize("cases", [ARITHMETIC, EDITS], ids=["arithmetic", "edits"])
def test_sizes_that_vary(cases):
    check_parts(cases, operands(3, 5), operands(4, 19), symbolic=True)


@pytest.mark.slow
@pytest.mark.parametrize("cases", [ARITHMETIC, RARER, EDITS], ids=["arithmetic", "rarer", "edits"])
def test_second_derivatives(cases, either_kernels):
    check_parts(cases, operands(3, 5, C128), order=2)


def test_zeros_extremes_and_the_branch_cut():
    z = torch.tensor([0, -4, complex(-4, -0.0), 2j, -2j, 1e15 + 1e15j, 1e-15j], requires_grad=True)
    cases = {"abs": torch.abs, "angle": torch.angle, "sgn": torch.sgn, "power": lambda z: z**2.25}
    check_parts(cases | {"root": lambda z: z[1:].sqrt()}, [z])
    far = torch.tensor([1e30 + 1e30j, 1e-30j, 0])
    check_parts(
        {"abs": torch.abs, "quotient": lambda z: (1 + 1j) / z}, [far], same=assert_each_close
    )


def test_types():
    def mix(z, x, wide):
        return (
            z * wide,
            x.cdouble() + z,
            x.half() * z,
            z.cdouble().cfloat(),
            z.bool(),
            x.long() * 1j,
        )

    check(mix, rand(3, dtype=C64), rand(3), rand(dtype=torch.float64))


def test_the_part_that_is_not_read_gets_zeros():
    check(lambda a, b: torch.complex(a, b).T.real * 2, rand(2, 3), rand(3))


def test_results_are_views_as_in_eager():
    def views(z):
        y = z.T * 2
        return y, y.conj(), y.imag, z.real

    z = rand(2, 3, dtype=C64)
    y, conjugate, imaginary, real = check(views, z)(z)
    assert [x.stride() for x in (y, conjugate, imaginary, real)] == [x.stride() for x in views(z)]
    assert conjugate.is_conj()
    assert y.data_ptr() == conjugate.data_ptr() == imaginary.data_ptr() - 4


@pytest.mark.parametrize("lazy", [False, True])
def test_an_input_is_edited(lazy):
    def edit(z, w):
        z.resolve_conj()[0] = 5  # A copy, if the input is lazy.
        return z.mul_(w).abs()

    w, start, found = rand(3, dtype=C64), torch.randn(3, dtype=C64), []
    for model in pair(edit):
        z = start.clone().conj() if lazy else start.clone()
        found.append([z, torch.autograd.grad(model(z, w).sum(), w)])
    assert_same(*found)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.gain = nn.Parameter(torch.randn(4, dtype=C64))
        self.register_buffer("turns", torch.polar(torch.ones(16, 4), torch.rand(16, 4)))

    def forward(self, x):
        q = self.project(x)
        z = torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2))
        return torch.view_as_real(z * self.turns[: x.shape[1]] * self.gain).flatten(2).type_as(q)


def test_rotary_embeddings():
    wrapped, eager = pair(Rotary())
    compare(wrapped, eager, rand(3, 7, 8))
    with torch.no_grad():
        compare(wrapped, eager, rand(2, 5, 8))


def test_autocast_leaves_complex_products_alone():
    with torch.autocast("cpu", torch.bfloat16):
        check(
            lambda z, w: torch.einsum("ab,bc", z, w) @ w,
            rand(3, 4, dtype=C64),
            rand(4, 4, dtype=C64),
        )


@pytest.mark.parametrize("function", [torch.asin, torch.pinverse, lambda z: z.prod()])
def test_other_operators_fall_back(function):
    with pytest.warns(ortgrad.FallbackWarning, match="complex"):
        check(lambda z: function(z * 2) * 1j, rand(3, 3, dtype=C64), fallback="warn")


def test_a_failing_backward_pass_is_repeated_in_pytorch(monkeypatch):
    def fail(*_):
        raise ortgrad.OrtgradError("it broke")

    monkeypatch.setattr("ortgrad.engine.backward.Backward.run", fail)
    model = Lambda(lambda z, x: ((z * x).T.exp(), (z * z).imag))
    with pytest.warns(ortgrad.FallbackWarning, match="it broke"):
        check(model, rand(2, 3, dtype=C64), rand(3), fallback="warn")
