"""torchvision's `roi_align`."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, foreign
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.sizes import Size, Symbolic
from ortgrad.graph.windows import shaped
from ortgrad.ops.indexing import index_add
from ortgrad.ops.regions import bin_taps
from ortgrad.ops.routing import stop_gradient


@foreign(
    "torchvision::roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
    "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor"
)
def roi_align(
    op: Translator,
    x: Value,
    rois: Value,
    scale: float,
    height: Size,
    width: Size,
    ratio: int,
    aligned: bool,
) -> Value:
    """A list of taps, each of which adds one pixel's channels to one bin's.

    Regions differ in their number of taps, and the list holds only those that count. Kernels do
    this and its gradient a pixel at a time, where RoiAlign's template would store every tap's.
    """
    if not (isinstance(height, int) and isinstance(width, int)):
        raise UnsupportedError("the size of its result varies")
    x, rois = op.promote(x, stop_gradient(op, rois))
    (batch, channels, rows, columns), regions = op.sizes(x), op.size(rois, 0)
    corners = op.Gather(rois, [1, 2, 3, 4], axis=1) * scale
    (down, _, tall), (across, _, wide) = (
        bin_taps(op, x, corners, axis, bins, max(ratio, 0), aligned)
        for axis, bins in enumerate((height, width))
    )
    images = op.cast(op.Gather(rois, 0, axis=1), DataType.INT64)
    known = op.And(op.GreaterOrEqual(images, 0), op.Less(images, batch))
    images = require(op, images, known, "regions whose images are in the batch")
    inside = [
        op.Unsqueeze(op.And(op.GreaterOrEqual(at, 0), op.Less(at, size)), others)
        for at, size, others in (
            (down.positions, rows, [2, 4]),
            (across.positions, columns, [1, 3]),
        )
    ]
    found = op.NonZero(op.And(*inside))
    count = Symbolic(op, op.Shape(found, start=1))
    region, i, j, i_tap, j_tap = (shaped(op.Gather(found, n), [count]) for n in range(5))

    def listed(table: Value, bin: Value, tap: Value) -> Value:
        _, bins, taps = op.sizes(table)
        place = (region * bins + bin) * taps + tap
        return op.Gather(op.reshape(table, [op.numel(table)]), place)

    row = op.cast(listed(down.positions, i, i_tap), DataType.INT64)
    column = op.cast(listed(across.positions, j, j_tap), DataType.INT64)
    pixel = (op.Gather(images, region) * rows + row) * columns + column
    weight = op.Mul(listed(down.weights, i, i_tap), listed(across.weights, j, j_tap))
    pixels = op.reshape(op.Transpose(x, perm=[0, 2, 3, 1]), [batch * rows * columns, channels])
    terms = op.Gather(pixels, pixel) * op.Unsqueeze(weight, [1])
    bins = (region * height + i) * width + j
    sums = index_add(op, terms, bins, [regions * height * width, channels], 0)
    samples = op.reshape(op.Max(op.Mul(tall, wide), 1), [regions, 1, 1, 1])
    y = op.reshape(sums, [regions, height, width, channels]) / samples
    return op.Transpose(y, perm=[0, 3, 1, 2])
