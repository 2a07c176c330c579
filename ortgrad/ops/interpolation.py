"""Interpolating an image between its pixels, and the gradients of that.

A *tap* is one pixel that contributes to a sampled point, together with its weight.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import rank
from ortgrad.graph.windows import as_sizes, pad_or_crop, with_shape
from ortgrad.ops.indexing import in_range, spread
from ortgrad.ops.routing import keep_where


class Taps(NamedTuple):
    """The taps of some points along one image axis. Each field's last axis runs over the taps."""

    positions: Value  # Whole numbers, as floats. A position outside the image reads zero.
    weights: Value
    slopes: Value | None = None  # The weights' derivatives with respect to the coordinate.


def nearest_taps(op: Builder, points: Value) -> Taps:
    return Taps(op.Unsqueeze(op.Round(points), [-1]), op.cast_like([1], points))


def linear_taps(op: Builder, points: Value) -> Taps:
    points = op.Unsqueeze(points, [-1])
    low, slopes = op.Floor(points), op.cast_like([-1, 1], points)
    return Taps(op.Add(low, [0, 1]), op.Add((points - low) * slopes, [1, 0]), slopes)


def cubic_taps(op: Builder, points: Value, a: float = -0.75) -> Taps:
    """Keys's cubic convolution. Each of the four weights is a cubic in the fractional part."""
    points = op.Unsqueeze(points, [-1])
    low = op.Floor(points)
    t = points - low
    c3, c2 = [a, a + 2, -a - 2, -a], [-2 * a, -a - 3, 2 * a + 3, a]
    c1, c0 = [a, 0, -a, 0], [0, 1, 0, 0]
    weights = ((t * c3 + c2) * t + c1) * t + c0
    slopes = (t * 3 * c3 + [2 * c for c in c2]) * t + c1
    return Taps(op.Add(low, [-1, 0, 1, 2]), weights, slopes)


class Sampling:
    """The outer product of all the axes' taps, for images [batch, channels, *image].

    Each axis's taps broadcast to [batch, *points, taps]. The methods flatten the points into one
    axis.
    """

    def __init__(
        self,
        op: Builder,
        x: Value,
        points: Sequence[Size],
        axes: Sequence[Taps],
        sizes: Sequence[Size] | None = None,
    ) -> None:
        """If the images' `sizes` are passed, `x` only supplies the type and `read` is unusable."""
        self.op, self.x, self.axes, self.points = op, x, axes, list(points)
        self.batch, self.channels, *image = self.sizes = sizes or op.sizes(x)
        self.pixels, self.count = product(image), product(self.points)
        self.widths = [op.size(taps.positions, -1) for taps in axes]
        self.width = product(self.widths)
        masks, offsets = [], []
        for axis, (taps, size) in enumerate(zip(axes, image, strict=True)):
            mask = in_range(op, taps.positions, size)
            position = op.cast(op.Where(mask, taps.positions, 0), DataType.INT64)
            masks.append(mask)
            offsets.append(position * product(image[axis + 1 :]))
        self.inside = self.combine(op.And, masks)
        # Taps outside the image all point at one extra pixel, which is zero.
        flat = op.Where(self.inside, self.combine(op.Add, offsets), self.pixels)
        sizes = [self.batch, self.channels, self.count * self.width]
        flat = op.reshape(flat, [self.batch, 1, sizes[2]])
        self.indices = with_shape(op.Expand(flat, sizes), sizes)

    def combine(self, join: Callable[..., Value], factors: Sequence[Value]) -> Value:
        """The outer product of one factor per axis under `join`, as [batch, 1, points, taps]."""
        op, count = self.op, len(factors)
        unsqueezed = [
            op.Unsqueeze(factor, others) if others else factor
            for axis, factor in enumerate(factors)
            for others in [[rank(factor) - 1 + i for i in range(count) if i != axis]]
        ]
        expanded = op.Expand(
            functools.reduce(join, unsqueezed), [self.batch, *self.points, *self.widths]
        )
        return op.reshape(expanded, [self.batch, 1, self.count, self.width])

    def weights(self, slope_of: int | None = None) -> Value:
        """The taps' weights, or their derivatives with respect to coordinate `slope_of`."""
        factors = [
            (taps.slopes if axis == slope_of else None) or taps.weights
            for axis, taps in enumerate(self.axes)
        ]
        weights = keep_where(self.op, self.combine(self.op.Mul, factors), self.inside)
        return self.op.cast_like(weights, self.x)

    def read(self) -> Value:
        """The pixel that each tap reads, as [batch, channels, points, taps]."""
        op, sizes = self.op, [self.batch, self.channels]
        flat = pad_or_crop(op, op.reshape(self.x, [*sizes, self.pixels]), [0], [self.pixels + 1])
        taken = op.GatherElements(flat, self.indices, axis=2)
        return op.reshape(taken, [*sizes, self.count, self.width])

    def write(self, terms: Value) -> Value:
        """The transpose of `read`."""
        op, sizes = self.op, [self.batch, self.channels, self.pixels + 1]
        terms = op.reshape(terms, [*sizes[:2], self.count * self.width])
        flat = spread(op, terms, self.indices, op.value(sizes, DataType.INT64), axis=2)
        return op.reshape(pad_or_crop(op, with_shape(flat, sizes), [0], [self.pixels]), self.sizes)

    def coordinate_gradients(self, dy: Value) -> list[Value]:
        """Each axis's gradient, [batch, 1, points, 1]. `dy` is [batch, channels, points, 1]."""
        op = self.op
        d_weights = op.ReduceSum(self.read() * dy, [1])
        return [
            op.ReduceSum(d_weights * self.weights(slope_of=axis), [3])
            for axis in range(len(self.axes))
        ]


@operator
def read_taps(op: Builder, x: Value, *taps: Value) -> Value:
    """Interpolated samples of the images, as [batch, channels, points].

    `taps` holds the positions and the weights for each axis in turn.
    """
    axes = [Taps(*taps[i : i + 2]) for i in range(0, len(taps), 2)]
    sampling = Sampling(op, x, [op.size(taps[0], 1)], axes)
    return op.ReduceSum(sampling.read() * sampling.weights(), [3], keepdims=0)


@operator
def spread_taps(op: Builder, dy: Value, shape: Value, *taps: Value) -> Value:
    """The gradient of ReadTaps for its images, which have `shape`."""
    axes = [Taps(*taps[i : i + 2]) for i in range(0, len(taps), 2)]
    sampling = Sampling(op, dy, [op.size(dy, 2)], axes, as_sizes(op, shape, len(axes) + 2))
    return sampling.write(op.Unsqueeze(dy, [3]) * sampling.weights())


@operator
def slide_taps(op: Builder, dy: Value, x: Value, *taps: Value) -> Value:
    """The gradient of ReadTaps for its points' coordinates, as [batch, points, axes].

    As in a grid, the last image axis comes first. `taps` holds the positions, the weights and the
    slopes for each axis in turn.
    """
    axes = [Taps(*taps[i : i + 3]) for i in range(0, len(taps), 3)]
    batch, _, count = op.sizes(dy)
    parts = Sampling(op, x, [count], axes).coordinate_gradients(op.Unsqueeze(dy, [3]))
    return op.reshape(op.Concat(*reversed(parts), axis=3), [batch, count, len(axes)])
