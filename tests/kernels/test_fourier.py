"""Fourier transforms, against PyTorch's in float64 and against their standard bodies."""

import pytest
import torch

from ortgrad.ops.complex_pairs import pair, unpair
from ortgrad.ops.fourier import fourier, real_fourier, real_fourier_adjoint, sized_transform
from tests.kernels.graphs import (
    F32,
    F64,
    Case,
    Compiled,
    Input,
    assert_close,
    compare,
    crossed,
    sized,
)

# These cover each radix, a larger prime, and blocks with fewer signals than a vector has lanes.
LENGTHS = (120, 46, 1, 2, 3, 7, 16, 23, 64, 2 * 11 * 13, 17 * 19, 1031, 4099, 2**13, 2 * 2503)
LINES = (19, 16, 1, 33, 2)
SIZES = sized("nlm", *((n, LINES[i % 5], 1 + i % 3) for i, n in enumerate(LENGTHS)))


def parts(z, like):
    return z.real.to(like).contiguous(), z.imag.to(like).contiguous()


def transforms(axis, *shape):
    def build(op, a, b):
        length = op.size(a, axis)
        bins = sized_transform(op, real_fourier, [a], axis, length // 2 + 1)
        signal = sized_transform(op, real_fourier_adjoint, [op.Neg(bins[1]), bins[0]], axis, length)
        return *fourier(op, a, b, axis=axis), *bins, op.like(signal, a)

    def exact(a, b):
        z = torch.complex(a.double(), b.double())
        bins = torch.fft.rfft(z.real, dim=axis)
        signal = torch.fft.ifft(1j * bins, a.shape[axis], axis, "forward")
        return *parts(torch.fft.fft(z, dim=axis), a), *parts(bins, a), parts(signal, a)[0]

    return Case(build, [Input(*shape)] * 2, SIZES, exact=exact)


def of_views(op, z):
    """A transform whose vectors cannot cross a Transpose, and which reads every other element."""
    turned = (op.Transpose(x, perm=[2, 1, 0]) for x in unpair(op, z))
    return pair(op, *fourier(op, *turned, axis=0))


def exact_of_views(z):
    y = torch.fft.fft(torch.view_as_complex(z.double()).permute(2, 1, 0), dim=0)
    return torch.view_as_real(y).to(z).contiguous()


CASES = {
    "last axis": transforms(1, "l", "n"),
    "middle axis": transforms(1, "m", "n", "l"),
    "views": Case(of_views, [Input("l", "m", "n", 2)], SIZES, exact=exact_of_views),
}


@crossed(CASES, (F32, F64), count=1)
def test_transforms(name, setting):
    compare(CASES[name], setting)


@pytest.mark.slow
@crossed(["last axis"], (F32,), symbolic=(False,), count=0)
def test_each_fixed_length(name, setting):
    for sizes in SIZES:
        compare(CASES[name]._replace(sizes=[sizes]), setting)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("symbolic", [False, True])
def test_standard_bodies(dtype, symbolic):
    case, session = CASES["middle axis"], None
    for sizes in SIZES:
        if not (session and symbolic):
            session = Compiled(case.graph(dtype, None if symbolic else sizes)).open()
        given = case.samples(dtype, sizes)
        for actual, expected in zip(session.run(given), case.exact(*given), strict=True):
            assert_close(actual, expected, label=sizes)
