"""Fourier transforms, window functions and frequency grids.

PyTorch decomposes all of `torch.fft`, and `stft`, into the three transforms here.
"""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture import signals
from ortgrad.capture.complexes import complex_decomposition, pair_translation
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.sizes import Size, dim_of, product
from ortgrad.graph.values import dims, rank
from ortgrad.graph.windows import with_shape
from ortgrad.ops.axis_lengths import fit_length
from ortgrad.ops.complex_pairs import pair, unpair
from ortgrad.ops.fourier import (
    Parts,
    fourier,
    is_real_bin,
    real_fourier,
    real_fourier_adjoint,
    sized_transform,
)
from ortgrad.ops.frames import overlap_add

_BY_ROOT = 1  # PyTorch's `normalization`: 0 is none, 1 divides by sqrt(n), and 2 divides by n.


def _normalized(op: Translator, parts: Parts, lengths: list[Size], normalization: int) -> Parts:
    if 0 in op.sizes(parts[0]):
        raise UnsupportedError("whether PyTorch transforms an empty tensor depends on its build")
    if not normalization:
        return parts
    count = product(lengths)
    if isinstance(count, int):
        scale: Any = count ** (-0.5 if normalization == _BY_ROOT else -1)
    else:
        wide = op.value(count, DataType.DOUBLE)
        scale = op.Reciprocal(op.Sqrt(wide) if normalization == _BY_ROOT else wide)
    return [x * op.cast_like(scale, x) for x in parts]


def _transformed(op: Translator, parts: Parts, axes: list[int], forward: bool) -> Parts:
    order = 1 if forward else -1
    for axis in axes:
        parts = [op.like(y, parts[0]) for y in fourier(op, *parts[::order], axis=axis)[::order]]
    return parts


@pair_translation(aten._fft_c2c.default)
def complex_to_complex(
    op: Translator, z: Value, axes: list[int], normalization: int, forward: bool
) -> Value:
    parts = _normalized(op, unpair(op, z), [op.size(z, axis) for axis in axes], normalization)
    return pair(op, *_transformed(op, parts, axes, forward))


@pair_translation(aten._fft_r2c.default)
def real_to_complex(
    op: Translator, x: Value, axes: list[int], normalization: int, onesided: bool
) -> Value:
    *others, last = axes
    length = op.size(x, last)
    parts = _normalized(op, [x], [op.size(x, axis) for axis in axes], normalization)
    bins = op.size_of(op.arguments[0].shape[last] // 2 + 1)
    parts = sized_transform(op, real_fourier, parts, last, bins)
    if not onesided:  # The other bins are the conjugates of their mirror images.
        positions = op.arange(length)
        sources = op.Min(positions, length - positions)
        real, imaginary = (op.like(op.Gather(part, sources, axis=last), x) for part in parts)
        computed = op.reshape(op.Equal(sources, positions), [length, *[1] * (rank(x) - last - 1)])
        parts = [real, op.Where(computed, imaginary, -imaginary)]
    return pair(op, *_transformed(op, list(parts), others, forward=True))


@pair_translation(aten._fft_c2r.default)
def complex_to_real(
    op: Translator, z: Value, axes: list[int], normalization: int, length: Size
) -> Value:
    *others, last = axes
    parts = _normalized(op, unpair(op, z), [op.result_sizes[axis] for axis in axes], normalization)
    sizes = op.sizes(parts[0])
    sizes[last] = bins = op.size_of(op.result.shape[last] // 2 + 1)
    if dims(z)[last] != dim_of(bins):
        parts = [with_shape(fit_length(op, x, last, bins), sizes) for x in parts]
    # Each bin also counts for its mirror image, except the DC and Nyquist bins.
    is_real = is_real_bin(op, length, bins, len(sizes) - last)
    weights = 2 - op.cast_like(is_real, z)
    parts = [x * weights for x in _transformed(op, parts, others, forward=False)]
    return sized_transform(op, real_fourier_adjoint, parts, last, length)


@translation(aten.unfold_backward.default)
def add_frames(
    op: Translator, x: Value, sizes: list[Size], dim: int, size: int, step: int
) -> Value:
    if not sizes or dims(x)[-1] != size:
        raise UnsupportedError("the size of its frames must be fixed")
    axis, last = dim % len(sizes), len(sizes)
    x = op.Transpose(x, perm=[*range(axis + 1), last, *range(axis + 1, last)])
    return overlap_add(op, x, op.value([sizes[axis]], DataType.INT64), axis=axis, step=step)


complex_decomposition(aten.istft.default)(signals.istft)
for _function, _substitute in signals.FACTORIES.items():
    decomposition(getattr(aten, _function.__name__))(_substitute)
