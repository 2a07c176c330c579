"""The points at which RoiAlign samples an image, for each bin of each region of interest."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, Symbolic
from ortgrad.ops.interpolation import Taps, linear_taps


def bin_taps(
    op: Builder, x: Value, corners: Value, axis: int, bins: int, ratio: int, aligned: bool
) -> tuple[Taps, Value, Value]:
    """One axis's taps as [regions, bins, taps], a mask of those in use, and the samples per bin."""
    start, end = (op.Unsqueeze(op.Gather(corners, [i - axis], axis=1), [2]) for i in (1, 3))
    if aligned:
        start, end = start - 0.5, end - 0.5
        step = (end - start) / bins
    else:
        step = op.Max(end - start, 1) / bins
    max_count: Size = ratio
    count = op.zeros_like(step) + max_count if max_count != 0 else op.Max(op.Ceil(step), 0)
    max_count = max_count if max_count != 0 else largest_count(op, count)
    samples = op.cast_like(op.arange(max_count), step)
    first = start + index_column(op, bins, step) * step
    points = first + (samples + 0.5) * step / op.Max(count, 1)
    size, used = op.size(x, axis + 2), op.Less(samples, count)
    inside = op.And(op.And(op.GreaterOrEqual(points, -1), op.LessOrEqual(points, size)), used)
    positions, weights, _ = linear_taps(op, op.Min(op.Max(points, 0), size - 1))
    positions = op.Where(op.Unsqueeze(inside, [3]), positions, -1)
    sizes = [op.size(corners, 0), bins, 2 * max_count]
    used = op.Expand(op.Unsqueeze(used, [3]), op.shape(positions))
    taps = Taps(op.reshape(positions, sizes), op.reshape(weights, sizes))
    return taps, op.reshape(used, sizes), count


def index_column(op: Builder, count: int, like: Value) -> Value:
    """The column [[0], [1], ...] of `count` rows, in the type of `like`."""
    return op.cast_like([[i] for i in range(count)], like)


def largest_count(op: Builder, counts: Value) -> Size:
    """The largest count, and at least 1."""
    flat = op.Concat(op.Reshape(counts, [-1]), [1], axis=0)
    return Symbolic(op, op.cast(op.ReduceMax(flat), DataType.INT64))
