import numpy as np
import pytest
import torch

from tests.onnx_check import check_against, check_node, needs_sound_kernel, node_model, normal


def signal(*shape):
    return normal(*shape, dtype=np.float64)


@pytest.mark.parametrize("length", [None, 3, 8])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 0), (2, 0, 0), (1, 0, 1), (2, 1, 0)]
)
@pytest.mark.sampled(4)
def test_dft(length, parts, inverse, onesided):
    inputs = signal(2, 5, 3, parts), length and np.int64(length), np.int64(-3)
    check_node("DFT", *inputs, inverse=inverse, onesided=onesided, forms=["static", "runtime"])


@pytest.mark.parametrize("length", [None, 9])
def test_inverse_real_dft(length):
    inputs = signal(2, 5, 2), length and np.int64(length), np.int64(1)
    check_node("DFT", *inputs, inverse=1, onesided=1, forms=["static", "runtime"])


@pytest.mark.parametrize("form", ["static", "runtime"])
@pytest.mark.parametrize("length", [2, 3, 4, 7, 16])
@pytest.mark.sampled(3)
def test_inverse_real_dft_with_too_many_or_too_few_bins(length, form):
    inputs = signal(2, 5, 2), np.int64(length)
    model, feeds = node_model("DFT", *inputs, inverse=1, onesided=1, form=form)
    check_against(
        lambda x, *_: torch.fft.irfft(torch.view_as_complex(x), length)[..., None], model, feeds
    )


@pytest.mark.parametrize("settings", [{}, {"opset": 17}, {"opset": 17, "axis": 2}])
def test_dft_axis_by_default_and_as_an_attribute(settings):
    check_node("DFT", signal(2, 4, 3, 2), forms=["symbolic"], **settings)


@pytest.mark.parametrize(
    ("shape", "window", "length", "onesided"),
    [
        ((2, 11, 1), signal(4), None, 1),
        ((2, 11, 1), None, np.int64(5), 1),
        ((2, 11, 1), signal(4), np.int64(4), 0),
        ((2, 11, 2), signal(4), None, 0),
    ],
)
def test_stft(shape, window, length, onesided):
    if shape[-1] == 2:
        needs_sound_kernel("misread a complex signal")
    inputs = signal(*shape), np.int64(3), window, length
    check_node("STFT", *inputs, onesided=onesided, forms=["static", "runtime"])


def test_stft_of_a_signal_without_its_last_axis():
    check_node("STFT", signal(2, 11), np.int64(3), signal(4), forms=["static", "runtime"], order=1)
