"""Fourier transforms along one axis, with the real and imaginary parts as two tensors.

None is normalized. Their bodies are matrix products, since the stock DFT is slow and imprecise.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import dtype, rank
from ortgrad.graph.windows import entries, shaped
from ortgrad.ops.routing import keep_where
from ortgrad.ops.signals import as_size, fit

Parts = list[Value]  # The real part, and the imaginary one unless it is zero.
_FEW_BINS = 64
_SHORT, _LONGEST_PRIME = 128, 512  # The lengths that one matrix serves.


@operator
def fourier(op: Builder, real: Value, imaginary: Value, *, axis: int) -> Parts:
    """With the parts exchanged on both sides, it is the inverse transform and its own adjoint."""
    length = op.size(real, axis)
    return _along(op, [real, imaginary], axis, length, length)


@operator
def real_fourier(op: Builder, x: Value, bins: Value, *, axis: int) -> Parts:
    """The first `bins` of a real signal's spectrum, which reach no further than its middle."""
    length, (count,) = op.size(x, axis), entries(op, bins, 1)
    real, imaginary = _along(op, [x], axis, length, count)
    # Rounding must not decide whether a real bin's angle is pi or minus pi.
    paired = op.Not(is_own_mirror(op, length, count, rank(x) - axis))
    return [real, op.like(keep_where(op, imaginary, paired), real)]


@operator
def real_fourier_adjoint(
    op: Builder, real: Value, imaginary: Value, length: Value, *, axis: int
) -> Value:
    """The real part of a sum of waves, whose amplitudes are the first bins of a spectrum."""
    (size,), count = entries(op, length, 1), op.size(real, axis)
    paired = op.Not(is_own_mirror(op, size, count, rank(real) - axis))
    return _along(op, [op.like(keep_where(op, imaginary, paired), real), real], axis, size, size)[1]


def is_own_mirror(op: Builder, length: Size, bins: Size, count: int) -> Value:
    """Whether each bin is real in a real signal's spectrum, along the first of `count` axes."""
    doubled = op.reshape(op.Mul(op.arange(bins), 2), [bins, *[1] * (count - 1)])
    return op.Or(op.Equal(doubled, 0), op.Equal(doubled, length))


def resized(op: Builder, transform: Any, parts: Parts, axis: int, size: Size) -> Any:
    """One of the real transforms, whose result is `size` long on the axis."""
    results = transform(op, *parts, op.value([size], DataType.INT64), axis=axis)
    sizes = op.sizes(parts[0])
    sizes[axis] = size
    for y in [results] if isinstance(results, Value) else results:
        shaped(y, sizes)
    return results


def _along(op: Builder, parts: Parts, axis: int, length: Size, count: Size) -> Parts:
    """The first `count` bins, of a signal that zeros extend to `length`."""
    order = [*range(axis), *range(axis + 1, rank(parts[0])), axis]
    parts = [op.Transpose(x, perm=order) for x in parts]
    *batch, given = op.sizes(parts[0])
    rows = _transform(op, [op.reshape(x, [product(batch), given]) for x in parts], length, count)
    back = [order.index(i) for i in range(len(order))]
    return [op.Transpose(op.reshape(y, [*batch, count]), perm=back) for y in rows]


def _transform(op: Builder, rows: Parts, length: Size, count: Size) -> Parts:
    if any(isinstance(n, int) and n <= _FEW_BINS for n in (op.size(rows[0], 1), count)):
        return _by_matrix(op, rows, length, count)
    if not isinstance(length, int):
        root = op.Ceil(op.Sqrt(op.value(2 * length, DataType.DOUBLE)))
        side = as_size(op, root)
        return _by_convolution(op, rows, length, count, side, side)
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= (_SHORT if factor > 1 else _LONGEST_PRIME):
        return _by_matrix(op, rows, length, count)
    if factor > 1:
        return _cut(op, _in_two_steps(op, rows, factor, length // factor), count)
    bits = (2 * length - 1).bit_length()
    return _by_convolution(op, rows, length, count, 2 ** (bits // 2), 2 ** (bits - bits // 2))


def _cut(op: Builder, rows: Parts, count: Size) -> Parts:
    return [shaped(fit(op, x, 1, count), [op.size(x, 0), count]) for x in rows]


def _roots(op: Builder, steps: Value, length: Size, like: Value) -> Parts:
    """exp(-2 pi i steps / length)."""
    angle = op.cast(steps, DataType.DOUBLE) * (-2 * math.pi) / length
    return [op.cast(part, dtype(like)) for part in (op.Cos(angle), op.Sin(angle))]


def _outer(op: Builder, rows: Size, columns: Size) -> Value:
    return op.Unsqueeze(op.arange(rows), [1]) * op.arange(columns)


def _times(op: Builder, op_type: str, a: Parts, b: Parts) -> Parts:
    found = [[op.emit(op_type, x, y) for y in b] for x in a]
    if len(a) == 1:
        return found[0]
    return [op.Sub(found[0][0], found[1][1]), op.Add(found[0][1], found[1][0])]


def _by_matrix(op: Builder, rows: Parts, length: Size, count: Size) -> Parts:
    steps = op.Mod(_outer(op, op.size(rows[0], 1), count), length)
    roots = _roots(op, op.arange(length), length, rows[0])
    return _times(op, "MatMul", rows, [op.Gather(part, steps) for part in roots])


def _in_two_steps(op: Builder, rows: Parts, first: Size, second: Size) -> Parts:
    """Cooley and Tukey's split of the length `first * second`."""
    lines, length = op.size(rows[0], 0), first * second

    def turned(parts: Parts, height: Size, width: Size, *sizes: Size) -> Parts:
        blocks = (op.reshape(x, [lines, height, width]) for x in parts)
        return [op.reshape(op.Transpose(x, perm=[0, 2, 1]), sizes) for x in blocks]

    def step(parts: Parts, size: Size) -> Parts:
        return (_transform if isinstance(size, int) else _by_matrix)(op, parts, size, size)

    y = step(turned(_cut(op, rows, length), first, second, lines * second, first), first)
    twiddles = _roots(op, _outer(op, second, first), length, y[0])
    y = _times(op, "Mul", [op.reshape(x, [lines, second, first]) for x in y], twiddles)
    y = step(turned(y, second, first, lines * first, second), second)
    return turned(y, first, second, lines, length)


def _by_convolution(
    op: Builder, rows: Parts, length: Size, count: Size, first: Size, second: Size
) -> Parts:
    """Bluestein's method for any length, by transforms of `first * second`, at least twice that."""

    def chirp(places: Value) -> Parts:
        steps = op.Mod(places * places, 2 * length)
        return _roots(op, op.Unsqueeze(steps, [0]), 2 * length, rows[0])

    room = first * second
    places = op.arange(room)
    cos, sin = chirp(op.Min(places, room - places))
    response = _in_two_steps(op, [cos, op.Neg(sin)], first, second)
    weighted = _times(op, "Mul", rows, chirp(op.arange(op.size(rows[0], 1))))
    spectrum = _times(op, "Mul", _in_two_steps(op, weighted, first, second), response)
    y = _cut(op, _in_two_steps(op, spectrum[::-1], first, second)[::-1], count)
    return _times(op, "Mul", y, [op.Div(part, room) for part in chirp(op.arange(count))])
