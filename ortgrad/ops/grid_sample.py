"""The pixels that a GridSample node reads, and their weights."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, maximum, product
from ortgrad.graph.values import attribute, inputs
from ortgrad.ops.interpolation import Taps, cubic_taps, linear_taps, nearest_taps
from ortgrad.ops.norms import widen
from ortgrad.ops.routing import keep_where


def grid_taps(op: Builder, node: Node) -> list[Taps]:
    """The taps for each axis of the image, with the grid's points flattened."""
    x, grid = inputs(node)
    batch, _, *image = op.sizes(x)
    wide = op.reshape(widen(op, grid), [batch, product(op.sizes(grid)[1:-1]), len(image)])
    # The grid lists the last axis first.
    coordinates = [op.Gather(wide, i, axis=-1) for i in reversed(range(len(image)))]
    return [_taps(op, node, *pair) for pair in zip(coordinates, image, strict=True)]


@formula
def _taps(op: Builder, node: Node, coordinate: Value, size: Size) -> Taps:
    mode = attribute(node, "mode", "linear").removeprefix("bi")
    padding, corners = attribute(node, "padding_mode", "zeros"), attribute(node, "align_corners", 0)
    # This follows the kernels' order of operations, so that rounding puts a point on the same side
    # of a pixel.
    span = op.cast_like(size - 1 if corners else size, coordinate)
    scaled = (coordinate + 1) * span
    points, rate = (scaled if corners else scaled - 1) / 2, span / 2
    if mode == "linear" and padding != "zeros":
        points, direction = _bring_inside(op, points, size, padding, corners)
        rate = op.Unsqueeze(rate * direction, [-1])
    taps = {"nearest": nearest_taps, "linear": linear_taps, "cubic": cubic_taps}[mode](op, points)
    if mode != "linear" and padding != "zeros":
        taps = taps._replace(positions=_bring_inside(op, taps.positions, size, padding, corners)[0])
    return taps._replace(slopes=taps.slopes and taps.slopes * rate)


def _bring_inside(
    op: Builder, points: Value, size: Size, padding: str, corners: int
) -> tuple[Value, Value]:
    """The points clamped or reflected into the image, and that map's slope (0 on the border)."""
    direction = op.cast_like(1, points)
    if padding == "reflection":
        low, span = (0, maximum(size - 1, 1)) if corners else (-0.5, size)
        shifted = points - low
        flips = op.Floor(op.Abs(shifted) / span)
        rest = op.Abs(shifted) - flips * span
        odd = op.Greater(flips, op.Floor(flips / 2) * 2)
        points = op.Where(odd, span - rest, rest) + low
        direction = op.Where(op.Xor(odd, op.Less(shifted, 0)), -1, direction)
    interior = op.And(op.Greater(points, 0), op.Less(points, size - 1))
    border = op.cast_like(op.Greater(points, 0), points) * (size - 1)
    return op.Where(interior, points, border), keep_where(op, direction, interior)
