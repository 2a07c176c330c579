"""Fourier transforms along one axis, with the real and imaginary parts as two tensors.

The transforms are not normalized. Their bodies are matrix products, since DFT in ONNX Runtime 1.32
is slow and imprecise.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import dtype, rank
from ortgrad.graph.windows import as_sizes, with_shape
from ortgrad.ops.axis_lengths import as_size, fit_length
from ortgrad.ops.routing import keep_where

Parts = list[Value]  # The real part, then the imaginary part unless it is zero.
_FEW_BINS = 64
# The longest composite and prime lengths that are transformed by a single matrix product.
_SHORT, _LONGEST_PRIME = 128, 512


@operator
def fourier(op: Builder, real: Value, imaginary: Value, *, axis: int) -> Parts:
    """The complex DFT.

    Swapping the parts of both the input and the result gives the unnormalized inverse, which is
    also the adjoint.
    """
    length = op.size(real, axis)
    return _transform_axis(op, [real, imaginary], axis, length, length)


@operator
def real_fourier(op: Builder, x: Value, bins: Value, *, axis: int) -> Parts:
    """The first `bins` of a real signal's spectrum. `bins` is at most `length // 2 + 1`."""
    length, (count,) = op.size(x, axis), as_sizes(op, bins, 1)
    real, imaginary = _transform_axis(op, [x], axis, length, count)
    # Rounding must not decide whether a real bin's angle is pi or minus pi.
    is_complex = op.Not(is_real_bin(op, length, count, rank(x) - axis))
    return [real, op.like(keep_where(op, imaginary, is_complex), real)]


@operator
def real_fourier_adjoint(
    op: Builder, real: Value, imaginary: Value, length: Value, *, axis: int
) -> Value:
    """The adjoint of RealFourier: the real part of the inverse DFT of the zero-padded bins."""
    (size,), count = as_sizes(op, length, 1), op.size(real, axis)
    is_complex = op.Not(is_real_bin(op, size, count, rank(real) - axis))
    return _transform_axis(
        op, [op.like(keep_where(op, imaginary, is_complex), real), real], axis, size, size
    )[1]


def is_real_bin(op: Builder, length: Size, bins: Size, count: int) -> Value:
    """A mask of the bins that are real for a real signal: the DC bin and the Nyquist bin.

    The mask has `count` axes, and the bins lie along the first.
    """
    doubled = op.reshape(op.Mul(op.arange(bins), 2), [bins, *[1] * (count - 1)])
    return op.Or(op.Equal(doubled, 0), op.Equal(doubled, length))


def sized_transform(op: Builder, transform: Any, parts: Parts, axis: int, size: Size) -> Any:
    """Emit one of the two real transforms, with a result of length `size` along the axis."""
    results = transform(op, *parts, op.value([size], DataType.INT64), axis=axis)
    sizes = op.sizes(parts[0])
    sizes[axis] = size
    for y in [results] if isinstance(results, Value) else results:
        with_shape(y, sizes)
    return results


def _transform_axis(op: Builder, parts: Parts, axis: int, length: Size, count: Size) -> Parts:
    """The first `count` bins of the DFT along an axis that is zero-padded to `length`."""
    order = [*range(axis), *range(axis + 1, rank(parts[0])), axis]
    parts = [op.Transpose(x, perm=order) for x in parts]
    *batch, width = op.sizes(parts[0])
    rows = _transform_rows(
        op, [op.reshape(x, [product(batch), width]) for x in parts], length, count
    )
    back = [order.index(i) for i in range(len(order))]
    return [op.Transpose(op.reshape(y, [*batch, count]), perm=back) for y in rows]


def _transform_rows(op: Builder, rows: Parts, length: Size, count: Size) -> Parts:
    """Choose an algorithm by the length, and return the first `count` bins of each row."""
    if any(isinstance(n, int) and n <= _FEW_BINS for n in (op.size(rows[0], 1), count)):
        return _by_matrix(op, rows, length, count)
    if not isinstance(length, int):
        root = op.Ceil(op.Sqrt(op.value(2 * length, DataType.DOUBLE)))
        side = as_size(op, root)
        return _bluestein(op, rows, length, count, side, side)
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= (_SHORT if factor > 1 else _LONGEST_PRIME):
        return _by_matrix(op, rows, length, count)
    if factor > 1:
        return _fit_rows(op, _cooley_tukey(op, rows, factor, length // factor), count)
    bits = (2 * length - 1).bit_length()
    return _bluestein(op, rows, length, count, 2 ** (bits // 2), 2 ** (bits - bits // 2))


def _fit_rows(op: Builder, rows: Parts, count: Size) -> Parts:
    return [with_shape(fit_length(op, x, 1, count), [op.size(x, 0), count]) for x in rows]


def _roots(op: Builder, steps: Value, length: Size, like: Value) -> Parts:
    """exp(-2 pi i steps / length)."""
    angle = op.cast(steps, DataType.DOUBLE) * (-2 * math.pi) / length
    return [op.cast(part, dtype(like)) for part in (op.Cos(angle), op.Sin(angle))]


def _outer(op: Builder, rows: Size, columns: Size) -> Value:
    return op.Unsqueeze(op.arange(rows), [1]) * op.arange(columns)


def _complex_product(op: Builder, op_type: str, a: Parts, b: Parts) -> Parts:
    terms = [[op.emit(op_type, x, y) for y in b] for x in a]
    if len(a) == 1:
        return terms[0]
    return [op.Sub(terms[0][0], terms[1][1]), op.Add(terms[0][1], terms[1][0])]


def _by_matrix(op: Builder, rows: Parts, length: Size, count: Size) -> Parts:
    steps = op.Mod(_outer(op, op.size(rows[0], 1), count), length)
    roots = _roots(op, op.arange(length), length, rows[0])
    return _complex_product(op, "MatMul", rows, [op.Gather(part, steps) for part in roots])


def _cooley_tukey(op: Builder, rows: Parts, first: Size, second: Size) -> Parts:
    """One Cooley-Tukey split of a transform of length `first * second`."""
    batch, length = op.size(rows[0], 0), first * second

    def transposed(parts: Parts, height: Size, width: Size, *sizes: Size) -> Parts:
        blocks = (op.reshape(x, [batch, height, width]) for x in parts)
        return [op.reshape(op.Transpose(x, perm=[0, 2, 1]), sizes) for x in blocks]

    def step(parts: Parts, size: Size) -> Parts:
        return (_transform_rows if isinstance(size, int) else _by_matrix)(op, parts, size, size)

    y = step(transposed(_fit_rows(op, rows, length), first, second, batch * second, first), first)
    twiddles = _roots(op, _outer(op, second, first), length, y[0])
    y = _complex_product(op, "Mul", [op.reshape(x, [batch, second, first]) for x in y], twiddles)
    y = step(transposed(y, second, first, batch * first, second), second)
    return transposed(y, first, second, batch, length)


def _bluestein(
    op: Builder, rows: Parts, length: Size, count: Size, first: Size, second: Size
) -> Parts:
    """Bluestein's algorithm, for any length. `first * second` must be at least twice the length."""

    def chirp(positions: Value) -> Parts:
        steps = op.Mod(positions * positions, 2 * length)
        return _roots(op, op.Unsqueeze(steps, [0]), 2 * length, rows[0])

    padded = first * second
    positions = op.arange(padded)
    cos, sin = chirp(op.Min(positions, padded - positions))
    response = _cooley_tukey(op, [cos, op.Neg(sin)], first, second)
    weighted = _complex_product(op, "Mul", rows, chirp(op.arange(op.size(rows[0], 1))))
    spectrum = _complex_product(op, "Mul", _cooley_tukey(op, weighted, first, second), response)
    y = _fit_rows(op, _cooley_tukey(op, spectrum[::-1], first, second)[::-1], count)
    return _complex_product(
        op, "Mul", y, [op.Div(part, padded) for part in chirp(op.arange(count))]
    )
