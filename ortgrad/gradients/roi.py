"""Gradients of RoiAlign and MaxRoiPool. As in torchvision, the boxes get no gradient."""

from __future__ import annotations

import math

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_differentiable_inputs, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import product
from ortgrad.graph.values import attribute, inputs, opset
from ortgrad.ops.interpolation import Sampling, Taps
from ortgrad.ops.norms import widen
from ortgrad.ops.roi import bin_taps, index_column, largest_count
from ortgrad.ops.routing import keep_where

register_differentiable_inputs("RoiAlign", (0,))
register_differentiable_inputs("MaxRoiPool", (0,))


@register_gradient("RoiAlign")
def roi_align(op: Builder, node: Node, dy: Value) -> Gradients:
    x, rois, images = inputs(node)
    bins = [attribute(node, "output_height", 1), attribute(node, "output_width", 1)]
    corners = widen(op, rois) * attribute(node, "spatial_scale", 1.0)
    default = "half_pixel" if opset(node) >= 16 else "output_half_pixel"
    aligned = attribute(node, "coordinate_transformation_mode", default) == "half_pixel"
    settings = attribute(node, "sampling_ratio", 0), aligned
    per_axis = (bin_taps(op, x, corners, axis, bins[axis], *settings) for axis in range(2))
    axes, used, (samples_y, samples_x) = zip(*per_axis, strict=True)
    sampling = _sampling(op, x, images, bins, *axes)
    weights = sampling.weights()
    if attribute(node, "mode", "avg") == "avg":
        count = op.reshape(op.Max(samples_y * samples_x, 1), [op.size(rois, 0), 1, 1, 1])
        return _write(op, sampling, dy / op.cast_like(count, dy), weights)
    # In max mode, ONNX takes the largest weighted pixel, not the largest interpolated sample.
    rows, columns = (_on_axis(op, mask, axis) for axis, mask in enumerate(used))
    allowed = sampling.combine(op.And, [op.const([True]), rows, columns])
    winner = _first_largest(op, sampling, sampling.read() * weights, allowed)
    return _write(op, sampling, dy, weights, winner)


@register_gradient("MaxRoiPool")
def max_roi_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    x, rois = inputs(node)
    bins, rois = attribute(node, "pooled_shape"), widen(op, rois)
    scaled = rois * attribute(node, "spatial_scale", 1.0)
    corners = op.Sign(scaled) * op.Floor(op.Abs(scaled) + 0.5)  # Round halves away from zero.
    axes = []
    for axis, size in enumerate(op.sizes(x)[2:]):
        start, end = (op.Unsqueeze(op.Gather(corners, [i - axis], axis=1), [2]) for i in (2, 4))
        step = op.Max(end - start + 1, 1) / bins[axis]
        numbers = index_column(op, bins[axis], step)
        low = op.Max(op.Floor(numbers * step) + start, 0)
        high = op.Min(op.Ceil((numbers + 1) * step) + start, size)
        positions = low + op.cast_like(op.arange(largest_count(op, high - low)), low)
        positions = op.Where(op.Less(positions, high), positions, -1)
        axes.append(Taps(positions, op.Expand(op.cast_like(1, low), op.shape(positions))))
    sampling = _sampling(op, x, op.Gather(rois, 0, axis=1), bins, *axes)
    winner = _first_largest(op, sampling, sampling.read(), sampling.inside)
    return _write(op, sampling, dy, sampling.weights(), winner)


def _on_axis(op: Builder, value: Value, axis: int) -> Value:
    """Unsqueeze [regions, bins, taps] to broadcast as [regions, rows, columns, taps]."""
    return op.Unsqueeze(value, [2 - axis])


def _sampling(op: Builder, x: Value, images: Value, bins: list[int], *axes: Taps) -> Sampling:
    """Treat the batch as a third axis of one image, on which each region reads one position."""
    regions, like = op.size(images, 0), axes[0].positions
    batch = Taps(
        op.reshape(op.cast_like(images, like), [regions, 1, 1, 1]), op.cast_like([1], like)
    )
    placed = [
        Taps(_on_axis(op, taps.positions, axis), _on_axis(op, taps.weights, axis))
        for axis, taps in enumerate(axes)
    ]
    stack = op.Unsqueeze(op.Transpose(x, perm=[1, 0, 2, 3]), [0])
    return Sampling(op, stack, [regions, *bins], [batch, *placed])


def _first_largest(op: Builder, sampling: Sampling, values: Value, allowed: Value) -> Value:
    best = op.ArgMax(op.Where(allowed, values, -math.inf), axis=3)
    return op.Equal(best, op.arange(sampling.width))


def _write(
    op: Builder, sampling: Sampling, dy: Value, weights: Value, winner: Value | None = None
) -> Value:
    sizes = [1, sampling.channels, product(sampling.points), 1]
    terms = op.reshape(op.Transpose(dy, perm=[1, 0, 2, 3]), sizes) * weights
    stack = sampling.write(terms if winner is None else keep_where(op, terms, winner))
    return op.Transpose(op.Squeeze(stack, [0]), perm=[1, 0, 2, 3])
