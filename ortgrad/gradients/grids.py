"""GridSample and AffineGrid."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.sizes import Size, maximum, product
from ortgrad.graph.values import attribute, attributes, dims, inputs
from ortgrad.ops.flow import keep_where
from ortgrad.ops.norms import widen
from ortgrad.ops.taps import Sampling, Taps, cubic_taps, linear_taps, nearest_taps


@register_gradient("GridSample")
@register_gradient("GridSample", MICROSOFT)
def grid_sample(op: Builder, node: Node, dy: Value) -> Gradients:
    x, grid = inputs(node)
    batch, channels, *image = op.sizes(x)
    points, wide = op.sizes(grid)[1:-1], widen(op, grid)
    # The grid lists the last axis first.
    coordinates = [op.Gather(wide, i, axis=-1) for i in reversed(range(len(image)))]
    axes = [_taps(op, node, *pair) for pair in zip(coordinates, image, strict=True)]
    sampling = Sampling(op, x, points, axes)
    dy = op.reshape(dy, [batch, channels, product(points), 1])
    dx = sampling.write(op.Mul(dy, sampling.weights())) if op.wants(x) else None
    if not op.wants(grid) or axes[0].slopes is None:
        return dx
    d_grid = op.Concat(*reversed(sampling.coordinate_gradients(dy)), axis=3)
    return dx, op.cast_like(op.reshape_like(d_grid, grid), grid)


def _taps(op: Builder, node: Node, coordinate: Value, size: Size) -> Taps:
    mode = attribute(node, "mode", "linear").removeprefix("bi")
    padding, corners = attribute(node, "padding_mode", "zeros"), attribute(node, "align_corners", 0)
    # The order of these steps is the kernels', so that a point falls on the same side of a pixel.
    span = op.cast_like(size - 1 if corners else size, coordinate)
    scaled = op.Mul(op.Add(coordinate, 1), span)
    points, rate = op.Div(scaled if corners else op.Sub(scaled, 1), 2), op.Div(span, 2)
    if mode == "linear" and padding != "zeros":
        points, direction = _bring_inside(op, points, size, padding, corners)
        rate = op.Unsqueeze(op.Mul(rate, direction), [-1])
    taps = {"nearest": nearest_taps, "linear": linear_taps, "cubic": cubic_taps}[mode](op, points)
    if mode != "linear" and padding != "zeros":
        taps = taps._replace(positions=_bring_inside(op, taps.positions, size, padding, corners)[0])
    return taps._replace(slopes=taps.slopes and op.Mul(taps.slopes, rate))


def _bring_inside(
    op: Builder, points: Value, size: Size, padding: str, corners: int
) -> tuple[Value, Value]:
    """Points clamped or reflected into the image, and the slope of that: 0 on the border."""
    direction = op.cast_like(1, points)
    if padding == "reflection":
        low, span = (0, maximum(size - 1, 1)) if corners else (-0.5, size)
        shifted = op.Sub(points, low)
        flips = op.Floor(op.Div(op.Abs(shifted), span))
        rest = op.Sub(op.Abs(shifted), op.Mul(flips, span))
        odd = op.Greater(flips, op.Mul(op.Floor(op.Div(flips, 2)), 2))
        points = op.Add(op.Where(odd, op.Sub(span, rest), rest), low)
        direction = op.Where(op.Xor(odd, op.Less(shifted, 0)), -1, direction)
    free = op.And(op.Greater(points, 0), op.Less(points, size - 1))
    border = op.Mul(op.cast_like(op.Greater(points, 0), points), size - 1)
    return op.Where(free, points, border), keep_where(op, direction, free)


@register_gradient("AffineGrid")
def affine_grid(op: Builder, node: Node, dy: Value) -> Gradients:
    """The grid is `theta` times the identity's grid, in homogeneous coordinates."""
    theta, size = inputs(node)
    options = dims(theta)[1], dims(size)[0]
    known = [n - less for n, less in zip(options, (0, 2), strict=True) if isinstance(n, int)]
    if not known:
        raise UnsupportedError("the number of image axes is not known until run time")
    count = known[0]
    # Two of them: ONNX's body, which a runtime may use for a kernel, fails on a batch of one.
    identity = op.cast_like(np.stack([np.eye(count, count + 1)] * 2), theta)
    image = op.Slice(size, [2], [count + 2])
    base = op.AffineGrid(identity, op.Concat([2, 1], image, axis=0), **attributes(node))
    base = op.Pad(op.Gather(op.Reshape(base, [2, -1, count]), 0), [0, 0, 0, 1], 1)
    rows = op.reshape(dy, [op.size(theta, 0), op.size(base, 0), count])
    return op.MatMul(op.Transpose(rows, perm=[0, 2, 1]), base)
