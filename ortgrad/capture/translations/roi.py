"""torchvision's `roi_align`."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, foreign
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.sizes import Size, Symbolic
from ortgrad.graph.windows import with_shape
from ortgrad.ops.indexing import in_range, index_add
from ortgrad.ops.roi import bin_taps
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
    """Build a flat list of taps, each of which adds one weighted pixel to one bin.

    Regions differ in their number of taps, and the list holds only the valid ones. Generated
    kernels process the list and its gradient one pixel at a time, whereas RoiAlign's template would
    store the channels of every tap.
    """
    if not (isinstance(height, int) and isinstance(width, int)):
        raise UnsupportedError("the size of its result varies")
    x, rois = op.promote(x, stop_gradient(op, rois))
    (batch, channels, rows, columns), regions = op.sizes(x), op.size(rois, 0)
    corners = op.Gather(rois, [1, 2, 3, 4], axis=1) * scale
    (y_taps, _, y_samples), (x_taps, _, x_samples) = (
        bin_taps(op, x, corners, axis, bins, max(ratio, 0), aligned)
        for axis, bins in enumerate((height, width))
    )
    images = op.cast(op.Gather(rois, 0, axis=1), DataType.INT64)
    in_batch = in_range(op, images, batch)
    images = require(op, images, in_batch, "regions whose images are in the batch")
    valid_rows = op.Unsqueeze(in_range(op, y_taps.positions, rows), [2, 4])
    valid_columns = op.Unsqueeze(in_range(op, x_taps.positions, columns), [1, 3])
    coordinates = op.NonZero(op.And(valid_rows, valid_columns))
    count = Symbolic(op, op.Shape(coordinates, start=1))
    region, i, j, i_tap, j_tap = (with_shape(op.Gather(coordinates, n), [count]) for n in range(5))

    def look_up(table: Value, bin: Value, tap: Value) -> Value:
        _, bins, taps = op.sizes(table)
        index = (region * bins + bin) * taps + tap
        return op.Gather(op.reshape(table, [op.numel(table)]), index)

    row = op.cast(look_up(y_taps.positions, i, i_tap), DataType.INT64)
    column = op.cast(look_up(x_taps.positions, j, j_tap), DataType.INT64)
    pixel = (op.Gather(images, region) * rows + row) * columns + column
    weight = look_up(y_taps.weights, i, i_tap) * look_up(x_taps.weights, j, j_tap)
    pixels = op.reshape(op.Transpose(x, perm=[0, 2, 3, 1]), [batch * rows * columns, channels])
    terms = op.Gather(pixels, pixel) * op.Unsqueeze(weight, [1])
    bins = (region * height + i) * width + j
    sums = index_add(op, terms, bins, [regions * height * width, channels], 0)
    samples = op.reshape(op.Max(y_samples * x_samples, 1), [regions, 1, 1, 1])
    y = op.reshape(sums, [regions, height, width, channels]) / samples
    return op.Transpose(y, perm=[0, 3, 1, 2])
