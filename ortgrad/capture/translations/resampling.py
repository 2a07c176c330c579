"""`interpolate`, `grid_sample` and `affine_grid`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, dim_of, maximum
from ortgrad.graph.values import is_float, rank
from ortgrad.graph.windows import pad_or_crop, with_shape
from ortgrad.ops.interpolation import cubic_taps, linear_taps
from ortgrad.ops.routing import stop_gradient, straight_through

Scale = float | None
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
# A grid coordinate so far out that no filter reaches the image, even one of a single pixel.
_OUTSIDE = 8


@formula
def blend(
    op: Builder, x: Value, axis: int, taps: Value, weights: Value, inside: Value | None = None
) -> Value:
    """Weighted sums along an axis.

    `taps` (the positions), `weights` and `inside` are [count, taps]. A tap that is not `inside`
    reads zero.
    """
    sizes = op.sizes(x)
    if inside is not None:  # A weight of zero would still spread a NaN.
        x = pad_or_crop(op, x, [0] * len(sizes[axis:]), [sizes[axis] + 1, *sizes[axis + 1 :]])
        taps = op.Where(inside, taps, sizes[axis])
    count, width = op.sizes(taps)
    weights = op.reshape(op.Transpose(weights), [width, count, *[1] * (rank(x) - axis - 1)])
    terms = op.Gather(x, op.Transpose(taps), axis=axis) * weights
    y = op.ReduceSum(terms, [axis], keepdims=0)
    return with_shape(y, [*sizes[:axis], count, *sizes[axis + 1 :]])


def _scales(op: Translator, scale_args: tuple[Any, ...]) -> list[Scale]:
    """Each axis's scale. The `vec` overloads pass a list or None, and the others one per axis."""
    scales = scale_args[0] if isinstance(scale_args[0], list) else list(scale_args)
    return scales if any(scales) else [None] * (len(op.result.shape) - 2)


def _refuse_shortcuts(op: Translator, scales: list[Scale], *factors: int) -> None:
    """Refuse a scale that some PyTorch kernels ignore, when a size grows by one of `factors`."""
    for old, new, scale in zip(op.arguments[0].shape[2:], op.result.shape[2:], scales, strict=True):
        if scale and old != 1 and any(f < scale < f + 1 and new == f * old for f in factors):
            raise UnsupportedError(f"PyTorch's kernels disagree on a scale of {scale} at this size")


def _step(op: Translator, old: Size, new: Size, scale: Scale, corners: bool, dtype: Any) -> Value:
    """The distance between two outputs, measured in input pixels and rounded as in PyTorch."""
    if corners:
        step = op.value(old - 1, dtype) / op.value(maximum(new - 1, 1), dtype)
        return step * op.Min(op.value(new - 1, dtype), 1)
    if scale:
        return op.const(1 / scale, dtype)
    return op.value(old, dtype) / op.value(new, dtype)


def _whole_factor(old: Size, new: Size, scale: Scale) -> float | None:
    if scale is None and isinstance(old, int) and isinstance(new, int):
        scale = new / old
    return scale if scale and float(scale).is_integer() else None


def nearest(offset: float, op: Translator, x: Value, size: Any, *scale_args: Any) -> Value:
    """Resize divides by the scale where PyTorch multiplies, so it is used only where they agree."""
    axes = list(zip(op.sizes(x)[2:], op.result_sizes[2:], _scales(op, scale_args), strict=True))
    if not offset:
        _refuse_shortcuts(op, _scales(op, scale_args), 1, 2)
    factors: list[Any] = [_whole_factor(*axis) for axis in axes]
    if x.dtype == DataType.FLOAT and all(f and float(np.float32(1 / f)) >= 1 / f for f in factors):
        scales = op.const([1, 1, *factors], DataType.FLOAT)
        mode = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(x, None, scales, **mode)
    for axis, (old, new, scale) in enumerate(axes, 2):
        step = _step(op, old, new, scale, False, DataType.FLOAT)
        points = (op.cast(op.arange(new), DataType.FLOAT) + offset) * step
        x = op.Gather(x, op.Min(op.cast(points, DataType.INT64), old - 1), axis=axis)
    return x


def _floats(op: Translator, x: Value) -> Value:
    if not is_float(x):
        raise UnsupportedError("PyTorch interpolates integers in fixed point")
    return op.promote(x)[0]


def _spans_input(old: Size, new: Size, scale: Scale) -> bool:
    """Whether the outputs span the input exactly, so that the sizes determine the scale."""
    return not scale or float(scale).is_integer() or (isinstance(old, int) and old * scale == new)


def smooth(
    mode: str, op: Translator, x: Value, size: Any, corners: bool, *scale_args: Any
) -> Value:
    x = _floats(op, x)
    axes = list(zip(op.sizes(x)[2:], op.result_sizes[2:], _scales(op, scale_args), strict=True))
    if mode == "cubic" and not corners:
        _refuse_shortcuts(op, _scales(op, scale_args), 1)
    if x.dtype == DataType.FLOAT and (corners or all(_spans_input(*axis) for axis in axes)):
        sizes = op.result_sizes
        if rank(x) == 3:
            # Resize in ONNX Runtime 1.22 and 1.32 takes a tensor of rank 3 for a volume.
            x, sizes = op.Unsqueeze(x, [2]), [*sizes[:2], 1, sizes[2]]
        transform = "align_corners" if corners else "half_pixel"
        y = op.Resize(x, None, None, sizes, mode=mode, coordinate_transformation_mode=transform)
        return op.reshape(with_shape(y, sizes), op.result_sizes)
    for axis, (old, new, scale) in enumerate(axes, 2):
        step = _step(op, old, new, scale, corners, x.dtype)
        if mode == "linear":  # PyTorch copies an axis that keeps its length, whatever the scale.
            step = op.Where(op.Equal(op.value(old), op.value(new)), 1, step)
        offset = 0 if corners else 0.5
        points = (op.cast_like(op.arange(new), x) + offset) * step - offset
        taps = linear_taps(op, op.Max(points, 0)) if mode == "linear" else cubic_taps(op, points)
        positions = op.Max(op.Min(op.cast(taps.positions, DataType.INT64), old - 1), 0)
        x = blend(op, x, axis, positions, taps.weights)
    return x


def _triangle(op: Translator, t: Value) -> Value:
    return 1 - t


def _cubic(op: Translator, t: Value) -> Value:
    near = (t * 1.5 - 2.5) * (t * t) + 1
    far = (((t - 5) * t + 8) * t - 4) * -0.5
    return op.Where(op.Less(t, 1), near, far)


def _lanczos(op: Translator, t: Value) -> Value:
    angle = t * math.pi
    waves = op.Sin(angle) * op.Sin(angle / 3) * 3
    return op.Where(op.Equal(t, 0), 1, waves / (angle * angle))


def antialiased(
    kernel: Callable[..., Value],
    radius: int,
    op: Translator,
    x: Value,
    size: Any,
    corners: bool,
    *scale_args: Any,
) -> Value:
    """When downsampling, the filter `kernel` is stretched by the step. It is cut at the border."""
    x = _floats(op, x)
    axes = zip(op.sizes(x)[2:], op.result_sizes[2:], _scales(op, scale_args), strict=True)
    if not corners:
        _refuse_shortcuts(op, _scales(op, scale_args), 1)
    for axis, (old, new, scale) in enumerate(axes, 2):
        if dim_of(old) == dim_of(new):
            continue
        step = _step(op, old, new, scale, corners, x.dtype)
        stretch = op.Max(step, 1)
        reach, max_radius = stretch * radius, radius * old // maximum(new - int(corners), 1) + 1
        max_radius = math.ceil(radius / scale) if scale and not corners else max_radius
        centres = op.Unsqueeze((op.cast_like(op.arange(new), x) + 0.5) * step, [1])
        starts = op.Max(op.Floor(centres - reach + 0.5), 0)
        ends = op.Min(op.Floor(centres + reach + 0.5), old)
        taps = starts + op.cast_like(op.arange(2 * maximum(max_radius, radius) + 1), x)
        inside = op.Less(taps, ends)
        distances = op.Abs((taps - centres + 0.5) / stretch)
        weights = op.Where(op.And(inside, op.Less(distances, radius)), kernel(op, distances), 0)
        total = op.ReduceSum(weights, [1])
        weights = weights / op.Where(op.Equal(total, 0), 1, total)
        x = blend(op, x, axis, op.cast(taps, DataType.INT64), weights, inside)
    return x


for _name, _translate in {
    **{f"upsample_nearest{n}d": functools.partial(nearest, 0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": functools.partial(nearest, 0.5) for n in (1, 2, 3)},
    "upsample_linear1d": functools.partial(smooth, "linear"),
    "upsample_bilinear2d": functools.partial(smooth, "linear"),
    "upsample_trilinear3d": functools.partial(smooth, "linear"),
    "upsample_bicubic2d": functools.partial(smooth, "cubic"),
    "_upsample_bilinear2d_aa": functools.partial(antialiased, _triangle, 1),
    "_upsample_bicubic2d_aa": functools.partial(antialiased, _cubic, 2),
    "_upsample_lanczos2d_aa": functools.partial(antialiased, _lanczos, 3),
}.items():
    if hasattr(aten, _name):  # PyTorch 2.11 has no Lanczos mode.
        translation(getattr(aten, _name))(_translate)


@translation(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(
    op: Translator, x: Value, grid: Value, mode: int, padding: int, corners: bool
) -> Value:
    x, grid = op.promote(x, grid)
    points = grid
    if padding != REFLECTION:
        # GridSample in ONNX Runtime 1.22 and 1.32 mishandles a coordinate of NaN or 1e20.
        points = op.Where(op.IsNaN(points), -_OUTSIDE, points)
        points = straight_through(op, op.Clip(points, -_OUTSIDE, _OUTSIDE), grid)
    elif mode == NEAREST:
        # GridSample rounds before it reflects, and PyTorch after. They differ halfway between
        # pixels.
        turns = op.Round((grid - 1) / 4)
        points = 1 - op.Abs(grid - 1 - turns * 4)
    y = op.GridSample(
        x,
        points,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=corners,
    )
    if rank(x) == 4 and (mode == CUBIC or (mode, padding) == (LINEAR, ZEROS)):
        # Here PyTorch gives NaN for a point that is not finite.
        nan_if_not_finite = op.Add(*(op.Gather(grid - grid, axis, axis=3) for axis in range(2)))
        y = y + stop_gradient(op, op.Unsqueeze(nan_if_not_finite, [1]))
    return y


@translation(aten.affine_grid_generator.default)
def affine_grid(op: Translator, theta: Value, size: list[Size], corners: bool) -> Value:
    """Unlike AffineGrid, PyTorch puts an axis of length 1 at 0 even with `align_corners`."""
    (theta,), (batch, _, *image) = op.promote(theta), size
    *columns, grid = (
        op.reshape(op.Gather(theta, i, axis=2), [batch, *[1] * len(image), len(image)])
        for i in range(len(image) + 1)
    )
    for later, (column, length) in enumerate(zip(columns, reversed(image), strict=True)):
        twice = op.cast_like(op.arange(length) * 2 - (length - 1), theta)
        line = twice / maximum(length - int(corners), 1)
        grid = grid + op.reshape(line, [length, *[1] * (later + 1)]) * column
    return grid
