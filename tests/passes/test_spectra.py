"""Fourier transforms that are trimmed to the lowest modes still match eager."""

import pytest
import torch
from torch import fft
from torch.nn import functional as F

from tests.capture.cases import check_cases
from tests.eager_check import rand


def placed(x, *, fill=0, start=0):
    spectrum = fft.rfft2(x, norm="ortho")
    mixed = torch.full_like(spectrum, fill)
    mixed[:, :2, start : start + 3] = spectrum[:, -2:, 1:4] * 1j
    return fft.irfft2(mixed, s=x.shape[-2:])


def read_twice(x):
    spectrum = fft.rfft(x)
    return spectrum[..., :2].abs(), spectrum[..., 1:].real


def mixed_with_another(x):
    spectrum = fft.rfft(x)
    return fft.fft(torch.complex(spectrum.real, x[..., : spectrum.shape[-1]]), dim=1)[..., :2].imag


CASES = {
    "lowest modes": placed,
    "among others": lambda x: placed(x, fill=1j, start=1),
    "read twice": read_twice,
    "counted from the end": lambda x: fft.rfft(x)[..., :-2].imag,
    "mixed with another": mixed_with_another,
    "padded or cropped": lambda x: fft.irfft(
        F.pad(x[..., :6] * (1 + 2j), (0, x.shape[-1] // 2 - 5))
    ),
}


def test_fixed_sizes():
    check_cases(CASES, [rand(2, 5, 14)])


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True])
def test_second_derivatives(symbolic, either_kernels):
    calls = ([rand(*shape, dtype=torch.float64)] for shape in [(2, 5, 14), (3, 6, 23), (2, 4, 8)])
    check_cases(CASES, *calls, symbolic=symbolic, order=2)
