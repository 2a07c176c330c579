"""Cutting a signal into overlapping frames, and adding the frames back up."""

from __future__ import annotations

import functools

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.sizes import Size
from ortgrad.graph.windows import as_sizes, with_shape
from ortgrad.ops.axis_lengths import fit_length
from ortgrad.ops.indexing import index_add

_MAX_LAYERS = 16  # If more frames than this overlap, a scatter is faster.


def _positions(op: Builder, count: Size, size: Size, step: int) -> Value:
    return op.Unsqueeze(op.arange(count) * step, [1]) + op.arange(size)


@operator
def frames(op: Builder, x: Value, count: Value, *, axis: int, size: int, step: int) -> Value:
    """Replace the axis by two: `count` frames that start `step` apart, of `size` samples each."""
    return op.Gather(x, _positions(op, as_sizes(op, count, 1)[0], size, step), axis=axis)


@operator
def overlap_add(op: Builder, x: Value, length: Value, *, axis: int, step: int) -> Value:
    """The transpose of Frames."""
    sizes, (total,) = op.sizes(x), as_sizes(op, length, 1)
    before, (count, size), after = sizes[:axis], sizes[axis : axis + 2], sizes[axis + 2 :]
    assert isinstance(size, int)
    result = [*before, total, *after]
    if not 0 < size <= _MAX_LAYERS * step:
        return index_add(op, x, _positions(op, count, size, step), result, axis)
    # Cut each frame into chunks of length `step`. Layer i holds chunk i of every frame. The chunks
    # of a layer do not overlap, so the result is the sum of the shifted layers.
    layers = -(-size // step)
    rows = count + (layers - 1)

    def layer(i: int) -> Value:
        part = op.Slice(x, [i * step], [(i + 1) * step], [axis + 1])
        pads = [i, 0, layers - 1 - i, max((i + 1) * step - size, 0)]
        return with_shape(op.Pad(part, pads, None, [axis, axis + 1]), [*before, rows, step, *after])

    summed = functools.reduce(op.Add, map(layer, range(layers)))
    return with_shape(
        fit_length(op, op.reshape(summed, [*before, rows * step, *after]), axis, total), result
    )
