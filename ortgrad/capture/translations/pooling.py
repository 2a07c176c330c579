"""Max and average pooling, including the adaptive and fractional kinds, and unpooling."""

from __future__ import annotations

import functools
import math
from typing import Any

from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.translations.conv import per_axis
from ortgrad.capture.translations.indexing import nonnegative
from ortgrad.capture.translations.resampling import blend
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph import notes
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import rank
from ortgrad.graph.windows import Window, pad_or_crop, with_shape
from ortgrad.ops.blocked_sums import unblocked_square_sum
from ortgrad.ops.pooling import argmax_among, max_over_windows, window_max
from ortgrad.ops.routing import straight_through


def _window(count: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
    """`ceil_mode` becomes extra padding at the end, but no window may start past the input."""
    settings = (per_axis(values, count) for values in (kernel, stride or kernel, dilation))
    kernel, stride, dilation = settings
    before = per_axis(padding, count)
    axes = zip(before, stride, kernel, dilation, strict=True)
    after = [min(pad + step - 1, (k - 1) * gap) if ceil else pad for pad, step, k, gap in axes]
    return Window(kernel, stride, dilation, before + after)


def _batched(op: Translator, x: Value, count: int) -> Value:
    return op.promote(x if rank(x) == count + 2 else op.Unsqueeze(x, [0]))[0]


def _result(op: Translator, y: Value) -> Value:
    sizes = op.result_sizes
    return op.reshape(with_shape(y, [1] * (rank(y) - len(sizes)) + sizes), sizes)


def _maxima(op: Translator, x: Value, y: Value, *positions: Value) -> list[Value]:
    """The maxima, and any indices converted to PyTorch's, which count within each image."""
    pixels = product(op.sizes(x)[2:])
    return [_result(op, y), *(op.Mod(_result(op, flat), pixels) for flat in positions)]


def _window_max(op: Translator, x: Value, window: Window) -> list[Value]:
    indices = len(op.results) - 1
    results = window_max(op, x, kernel=window.kernel, indices=indices, **window.settings())
    return _maxima(op, x, *as_tuple(results))


def max_pool(count: int, op: Translator, x: Value, *settings: Any) -> list[Value]:
    window = _window(count, *settings)
    axes = zip(op.arguments[0].shape[-count:], window.dilations, window.before, strict=True)
    if any(pad != 0 and gap > 1 and size < gap for size, gap, pad in axes):
        raise UnsupportedError("its dilation lets a window miss the input altogether")
    return _window_max(op, _batched(op, x, count), window)


def average_pool(
    count: int,
    op: Translator,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil: bool,
    with_pads: bool,
    divisor: Size | None = None,
) -> Value:
    x, window = _batched(op, x, count), _window(count, kernel, stride, padding, [1], ceil)
    pads, before = window.pads, window.before
    if divisor is None and with_pads and window.after != before:
        # The divisor includes the explicit padding, but not the extra padding of `ceil_mode`.
        padded = [size + 2 * pad for size, pad in zip(op.sizes(x)[2:], before, strict=True)]
        x, with_pads = pad_or_crop(op, x, [-pad for pad in before], padded), False
        pads = [pad - applied for pad, applied in zip(pads, before * 2, strict=True)]
    y = op.AveragePool(
        x,
        kernel_shape=window.kernel,
        strides=window.strides,
        pads=pads,
        count_include_pad=with_pads or divisor is not None,
    )
    y = _result(op, y)
    return y if divisor is None else y * math.prod(window.kernel) / divisor


def _even_window(op: Translator, x: Value, count: int) -> Window | None:
    """An adaptive pool's fixed window if the outputs divide the input evenly, or else None."""
    pairs: list[Any] = list(zip(op.sizes(x)[2:], op.result_sizes[-count:], strict=True))
    if not all(isinstance(a, int) and isinstance(b, int) and b and a % b == 0 for a, b in pairs):
        return None
    kernel = [a // b for a, b in pairs]
    return Window(kernel, kernel, [1] * count, [0 for _ in range(2 * count)])


def _adaptive_windows(op: Translator, length: Size, count: Size) -> tuple[Value, Value]:
    """Consecutive positions from each window's start, [count, taps], and its end, [count, 1]."""
    scaled = op.Unsqueeze(op.arange(count) * length, [1])
    ends = (scaled + (length + count - 1)) / count
    return scaled / count + op.arange((length + 2 * count - 2) // count), ends


@translation(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(op: Translator, x: Value, sizes: list[Size]) -> Value:
    x = _batched(op, x, len(sizes))
    if x.dtype == DataType.FLOAT and (window := _even_window(op, x, len(sizes))):
        if set(window.kernel) != {1}:
            x = op.AveragePool(x, kernel_shape=window.kernel, strides=window.strides)
        return _result(op, x)
    exact, fast = op.subgraph(), op.subgraph()
    by_matmul = by_gather = x
    for axis, count in enumerate(sizes, 2):
        taps, ends = _adaptive_windows(op, op.size(x, axis), count)
        starts, positions = op.Gather(taps, [0], axis=1), op.arange(op.size(x, axis))
        weight = op.Reciprocal(op.cast_like(ends - starts, x))
        inside = op.And(op.GreaterOrEqual(positions, starts), op.Less(positions, ends))
        perm = list(range(rank(x)))
        perm[axis], perm[-1] = perm[-1], perm[axis]
        matrix = op.Transpose(op.cast_like(inside, x) * weight)
        by_matmul = op.Transpose(op.MatMul(op.Transpose(by_matmul, perm=perm), matrix), perm=perm)
        weights = exact.expand_like(weight, taps)
        by_gather = blend(exact, by_gather, axis, taps, weights, exact.Less(taps, ends))
    # MatMul is far faster, but a zero weight would spread a NaN or an infinity to other windows.
    finite = op.Less(unblocked_square_sum(op, by_matmul), math.inf)
    y = op.If(finite, then_branch=fast.finish(by_matmul), else_branch=exact.finish(by_gather))
    notes.SAFE_BRANCH.set(y.producer(), "else_branch")
    return straight_through(op, _result(op, y), _result(op, by_matmul))


@translation(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(op: Translator, x: Value, sizes: list[Size]) -> list[Value]:
    x = _batched(op, x, len(sizes))
    if window := _even_window(op, x, len(sizes)):
        return _window_max(op, x, window)
    windows = [_adaptive_windows(op, *pair) for pair in zip(op.sizes(x)[2:], sizes, strict=True)]
    return _maxima(
        op, x, *max_over_windows(op, x, [op.Min(taps, end - 1) for taps, end in windows])
    )


@translation(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    op: Translator, x: Value, kernel: list[Size], counts: list[Size], samples: Value
) -> list[Value]:
    """Each image has its own windows, whose pseudo-random spacing follows from `samples`."""
    x, axes = _batched(op, x, len(kernel)), range(len(kernel))
    batch, channels, *image = op.sizes(x)
    samples = op.Slice(op.cast_like(samples, x), [0], [batch])
    samples = op.reshape(samples, [batch * channels, len(kernel)])
    corners = op.arange(batch * channels) * product(image)
    offsets = op.const(0, DataType.INT64)
    for axis, size, k, count in zip(axes, image, kernel, counts, strict=True):
        sample = op.Gather(samples, [1 - axis if len(kernel) == 2 else axis], axis=1)
        rate = op.cast_like(size - k, x) / op.Max(op.cast_like(count - 1, x), 1)
        steps, stride = op.arange(count), product(image[axis + 1 :])
        starts = op.Floor((op.cast_like(steps, x) + sample) * rate)
        starts = op.cast(starts - op.Floor(sample * rate), DataType.INT64)
        starts = op.Where(op.Less(steps, count - 1), starts, size - k)
        starts = op.reshape(starts, [batch * channels, *[1] * axis, count])
        corners = op.Unsqueeze(corners, [-1]) + starts * stride
        offsets = op.Unsqueeze(offsets, [-1]) + op.arange(k) * stride
    flat = op.reshape(x, [op.numel(x)])
    corners = op.reshape(corners, [batch, channels, *counts, 1])
    positions = argmax_among(op, flat, corners + op.reshape(offsets, [product(kernel)]), rank(x))
    return _maxima(op, x, op.Gather(flat, positions), positions)


@translation(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(op: Translator, x: Value, indices: Value, image: list[Size], *_: Any) -> Value:
    sizes = op.sizes(x)
    planes, count = product(sizes[: -len(image)]), product(sizes[-len(image) :])
    rows = (op.reshape(value, [planes, count]) for value in (nonnegative(op, indices), x))
    zeros = op.full([planes, product(image)], 0, op.result_dtype)
    return op.reshape(op.ScatterElements(zeros, *rows, axis=1), op.result_sizes)


for _count in (1, 2, 3):
    for _name in (f"max_pool{_count}d", f"max_pool{_count}d_with_indices"):
        translation(getattr(aten, _name))(functools.partial(max_pool, _count))
    translation(getattr(aten, f"avg_pool{_count}d"))(functools.partial(average_pool, _count))


@decomposition(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(dy: Tensor, x: Tensor, *rest: Any) -> Tensor:
    zeros = x.flatten(-2).clone().zero_()  # Unlike `new_zeros`, this gives `x` a gradient of zeros.
    return zeros.scatter_add(-1, rest[-1].flatten(-2), dy.flatten(-2)).view(x.shape)
