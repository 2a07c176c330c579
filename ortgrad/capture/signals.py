"""Windows, frequencies and `istft` in plain PyTorch, for lengths that vary.

Their operators take a length as a plain integer, so Dynamo would compile again for each one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ortgrad import dynamo_internals as dynamo

_MIN_ENVELOPE = 1e-11
_PLAIN_SETTINGS = {"alpha", "beta", "d", "device", "dtype", "periodic"}


def _positions(length: int, periodic: bool, settings: dict[str, Any]) -> Tensor:
    """The positions of a window's points, from 0 to 1. A single point is at 0.5."""
    counts = torch.arange(length, dtype=torch.float64, device=settings.get("device"))
    return counts + 0.5 if length < 2 else counts / (length if periodic else length - 1)


def _rounded(x: Tensor, settings: dict[str, Any]) -> Tensor:
    return x.to(settings.get("dtype") or torch.get_default_dtype())


def hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **settings: Any
) -> Tensor:
    positions = _positions(length, periodic, settings)
    y = torch.ones_like(positions) if length < 2 else alpha - beta * torch.cos(positions * math.tau)
    return _rounded(y, settings)


def hann_window(length: int, periodic: bool = True, **settings: Any) -> Tensor:
    return hamming_window(length, periodic, 0.5, 0.5, **settings)


def blackman_window(length: int, periodic: bool = True, **settings: Any) -> Tensor:
    angles = _positions(length, periodic, settings) * math.tau
    return _rounded(0.42 - 0.5 * angles.cos() + 0.08 * (2 * angles).cos(), settings)


def bartlett_window(length: int, periodic: bool = True, **settings: Any) -> Tensor:
    return _rounded(1 - (2 * _positions(length, periodic, settings) - 1).abs(), settings)


def kaiser_window(
    length: int, periodic: bool = True, beta: float = 12.0, **settings: Any
) -> Tensor:
    positions = _positions(length, periodic, settings)
    y = (
        torch.i0(2 * beta * (positions * (1 - positions)).sqrt())
        / positions.new_full((), beta).i0()
    )
    return _rounded(y, settings)


def rfftfreq(length: int, d: float = 1.0, **settings: Any) -> Tensor:
    bins = torch.arange(length // 2 + 1, dtype=torch.float64, device=settings.get("device"))
    return _rounded(bins / length / d, settings)


def fftfreq(length: int, d: float = 1.0, **settings: Any) -> Tensor:
    bins = torch.arange(length, dtype=torch.float64, device=settings.get("device"))
    return _rounded(torch.where(2 * bins < length, bins, bins - length) / length / d, settings)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Unlike PyTorch's version for tracing, it checks that the windows leave no gap."""
    step = n_fft // 4 if hop_length is None else hop_length
    covered = n_fft if win_length is None else win_length
    window = input.real.new_ones(covered) if window is None else window
    bins, count = input.shape[-2:]
    onesided = bins != n_fft if onesided is None else onesided
    fits = bins == (n_fft // 2 + 1 if onesided else n_fft) and window.shape == (covered,)
    typed = not onesided if return_complex else not window.is_complex()
    if not (
        fits and typed and input.is_complex() and input.dim() < 4 and 0 < step <= covered <= n_fft
    ):
        raise RuntimeError("the arguments of istft do not fit each other")
    left = (n_fft - covered) // 2
    window = torch.constant_pad_nd(window, [left, n_fft - covered - left])
    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(input.mT, n_fft, norm="ortho" if normalized else None) * window
    total, start = n_fft + step * (count - 1), n_fft // 2 if center else 0
    end = total - start if length is None else start + length

    def overlap_add(x: Tensor) -> Tensor:
        sizes = [*x.shape[:-2], total]
        return torch.ops.aten.unfold_backward(x, sizes, x.dim() - 2, n_fft, step)[..., start:end]

    envelope = overlap_add((window * window).expand(count, n_fft))
    gaps = (envelope.detach().abs() < _MIN_ENVELOPE).any()
    # If there is a gap, the index is out of range, which fails the run.
    y = overlap_add(frames) / (envelope * input.real.new_ones(1).index_select(0, gaps.long()))
    return torch.constant_pad_nd(y, [0, end - total]) if end > total else y


FACTORIES: dict[Any, Callable[..., Tensor]] = {
    torch.bartlett_window: bartlett_window,
    torch.blackman_window: blackman_window,
    torch.fft.fftfreq: fftfreq,
    torch.fft.rfftfreq: rfftfreq,
    torch.hamming_window: hamming_window,
    torch.hann_window: hann_window,
    torch.kaiser_window: kaiser_window,
}


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value is torch.istft and any(
        map(dynamo.varies, (*args[8:9], kwargs.get("length")))
    ):
        return dynamo.call_instead(tx, istft, args, kwargs)
    for theirs, ours in FACTORIES.items():
        if (
            function.value is theirs
            and kwargs.keys() <= _PLAIN_SETTINGS
            and args
            and dynamo.varies(args[0])
        ):
            return dynamo.call_instead(tx, ours, args, kwargs)
    return original(function, tx, args, kwargs)
