"""Fourier transforms and windows."""

import math

import pytest
import torch
from torch import fft
from torch.signal import windows

from tests.capture.cases import check_cases
from tests.capture.test_complex import C64, C128, check_parts
from tests.eager_check import check, compare, pair, rand

TRANSFORMS = {
    "real, and back": lambda z, x: fft.irfft2(fft.rfft2(x) * 1j, s=x.shape[-2:], norm="ortho"),
    "complex": lambda z, x: fft.fftshift(fft.ifft(z, dim=1, norm="forward"), 1),
}
RARER = {
    "both sides": lambda z, x: fft.fftn(x, dim=(2, 0)),
    "Hermitian": lambda z, x: fft.ihfft(fft.hfft2(z), n=7),
    "extended": lambda z, x: fft.irfft(fft.rfft(x, n=2 * x.shape[-1])),
}


def signals(*shapes, dtype=C64):
    return [(rand(*shape, dtype=dtype), rand(*shape, dtype=dtype.to_real())) for shape in shapes]


def test_transforms():
    check_parts(TRANSFORMS, *signals((2, 6, 9)))


@pytest.mark.slow
def test_lengths_that_vary():
    check_parts(TRANSFORMS, *signals((2, 6, 9), (3, 23, 46), (5, 8, 20)), symbolic=True)


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True])
def test_second_derivatives(symbolic, either_kernels):
    calls = signals((2, 6, 9), (3, 23, 46), dtype=C128)
    check_parts(TRANSFORMS | RARER, *calls, symbolic=symbolic, order=2)


def test_a_real_bin_has_no_imaginary_part():
    """Otherwise rounding would decide whether a negative bin's angle is pi or -pi."""
    check(lambda x: fft.rfft(x).angle(), torch.randn(20, 46))


def test_a_nan_stays_in_its_line():
    x = torch.randn(4, 16)
    x[1, 3] = math.nan
    y = pair(fft.rfft)[0](x)
    assert y.isnan().any(1).tolist() == [False, True, False, False]


def round_trip(x, window):
    z = torch.stft(x, 16, 4, 12, window, return_complex=True)
    return z, torch.istft(z * z.abs(), 16, 4, 12, window, length=x.shape[-1])


def test_stft_and_back():
    check(round_trip, rand(2, 50), torch.rand(12).add(0.1).requires_grad_())


@pytest.mark.slow
def test_new_lengths_of_audio_need_no_new_graph():
    wrapped, eager = pair(round_trip)
    window = (torch.hann_window(12) + 0.1).requires_grad_()
    for shape in [(2, 50), (3, 71), (4, 33), (5, 120)]:
        compare(wrapped, eager, rand(*shape), window)
    assert len(wrapped.report().graphs) == 2


def test_windows_that_leave_a_gap_are_eagers_error():
    wrapped, _ = pair(lambda z, window: torch.istft(z, 8, 8, window=window), fallback="warn")
    with pytest.raises(RuntimeError, match="window overlap add min"):
        wrapped(rand(5, 4, dtype=C64), torch.hann_window(8))


WINDOWS = {
    "hann": lambda n: torch.hann_window(n),
    "hamming": lambda n: torch.hamming_window(n, False, 0.6, 0.4, dtype=torch.float64).float(),
    "blackman": lambda n: torch.blackman_window(n, periodic=False),
    "bartlett": lambda n: torch.bartlett_window(n),
    "kaiser": lambda n: torch.kaiser_window(n, True, 5.0),
    "frequencies": lambda n: fft.fftfreq(n, 0.1) + fft.rfftfreq(2 * n - 1),
    "gaussian": lambda n: windows.gaussian(n, std=2.0),
    "kaiser, by its formula": lambda n: windows.kaiser(n, beta=3.0),
    "nuttall": lambda n: windows.nuttall(n, sym=False),
}


@pytest.mark.parametrize("lengths", [(8,), pytest.param((8, 13, 1), marks=pytest.mark.slow)])
def test_windows(lengths):
    cases = {name: lambda x, f=f: x * f(x.shape[0]) for name, f in WINDOWS.items()}
    check_cases(cases, *([rand(length)] for length in lengths))
