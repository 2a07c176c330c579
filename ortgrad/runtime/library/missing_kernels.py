"""Library calls for operators whose CUDA kernel in ONNX Runtime is missing or slow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ortgrad.runtime.library.results import Tensors, copy_results
from ortgrad.runtime.session import RunError
from ortgrad.torch_internals import aten

Out = list[Tensor]


def linear(a: Tensor, b: Tensor, bias: Tensor, *, out: Out) -> None:
    torch.addmm(bias, a, b, out=out[0])


def cumulative_sum(x: Tensor, *, out: Out, axis: int) -> None:
    torch.cumsum(x, axis, dtype=x.dtype, out=out[0])


def running_product(x: Tensor, *, out: Out, axis: int) -> None:
    torch.cumprod(x, axis, dtype=x.dtype, out=out[0])


def scatter_add(data: Tensor | None, indices: Tensor, x: Tensor, *, out: Out, axis: int) -> None:
    start = out[0].zero_() if data is None else out[0].copy_(data)
    start.scatter_add_(axis, indices, x)


def max_pool(x: Tensor, *, out: Tensors, window: list[list[int]], ceil: bool) -> None:
    """`window` has the kernel, strides, pads and dilations. Indices count within each image."""
    like = next(y for y in out if y is not None)
    y, indices = (
        torch.empty_like(like, dtype=dtype) if given is None else given
        for given, dtype in zip(out, (x.dtype, torch.int64), strict=True)
    )
    if x.dim() == 3:
        x, y, indices = x.unsqueeze(2), y.unsqueeze(2), indices.unsqueeze(2)
        window = [[first, *rest] for first, rest in zip((1, 1, 0, 1), window, strict=True)]
    pool = aten.max_pool2d_with_indices if x.dim() == 4 else aten.max_pool3d_with_indices
    pool.out(x, *window, ceil, out=y, indices=indices)


def grid_sample(x: Tensor, grid: Tensor, *, out: Out, settings: list[Any]) -> None:
    sample = aten.grid_sampler_2d if x.dim() == 4 else aten.grid_sampler_3d
    copy_results(out, [sample.default(x, grid, *settings)])


def fourier(real: Tensor, imaginary: Tensor | None, *, out: Tensors, axis: int) -> None:
    """The real FFT if there is no imaginary part. Else the FFT, or with one output its adjoint."""
    length = next(y for y in out if y is not None).shape[axis]
    if imaginary is None:
        y = torch.fft.rfft(real, dim=axis).narrow(axis, 0, length)
    elif len(out) == 2:
        y = torch.fft.fft(torch.complex(real, imaginary), dim=axis)
    else:
        y = torch.fft.ifft(torch.complex(real, imaginary), length, axis, norm="forward")
    copy_results(out, [y.real, y.imag][: len(out)])


def solve_triangular(a: Tensor, b: Tensor, *, out: Out, upper: int, unit: int) -> None:
    copy_results(
        out, [torch.linalg.solve_triangular(a, b, upper=bool(upper), unitriangular=bool(unit))]
    )


def cholesky(a: Tensor, *, out: Out) -> None:
    """The factor of a matrix that is not definite is NaN."""
    factor, failed = torch.linalg.cholesky_ex(a, upper=True)
    out[0].copy_(factor).masked_fill_(failed[..., None, None] != 0, math.nan)


def ctc(
    x: Tensor,
    labels: Tensor,
    starts: Tensor,
    *lengths: Tensor,
    out: Tensors,
    blank: int,
    zero_infinity: int,
) -> None:
    """As in eager, the host waits for the lengths."""
    known, firsts, durations, counts = (v.tolist() for v in (labels, starts, *lengths))
    classes = [c for first, n in zip(firsts, counts, strict=True) for c in known[first : first + n]]
    if not all(0 <= c < x.shape[2] for c in classes):  # The kernel would read past `x`.
        raise RunError("an index is out of range")
    targets = labels.new_tensor(classes)
    given, settings = (x, targets, durations, counts), (blank, bool(zero_infinity))
    losses, alpha = aten._ctc_loss.default(*given, *settings)
    slopes, ones = None, torch.ones_like(losses)
    if out[1] is not None:
        slopes = aten._ctc_loss_backward.default(ones, *given, losses, alpha, *settings)
    copy_results(
        out, [losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses, slopes]
    )


def _groups(ends: Tensor) -> Iterator[slice]:
    """The rows of each group. Reading `ends` waits for the device once."""
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor, *, out: Out, flipped: int) -> None:
    rows = slice(0)
    for rows, matrix in zip(_groups(ends), weights.mT if flipped else weights, strict=True):
        torch.mm(x[rows], matrix, out=out[0][rows])
    out[0][rows.stop :].zero_()


def grouped_outer(a: Tensor, b: Tensor, ends: Tensor, *, out: Out) -> None:
    for rows, y in zip(_groups(ends), out[0], strict=True):
        torch.mm(a[rows].T, b[rows], out=y)
