"""Max pooling that never makes the host wait.

The standard body branches on whether its input is finite, and the host would wait for the answer.
ONNX Runtime 1.25's MaxPool cannot run without that test: it mishandles NaN and the lowest values.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import product
from ortgrad.graph.values import attribute, inputs, is_float, rank
from ortgrad.graph.windows import Window, with_shape

# Each window element, or tap, costs a few nodes. A longer window is gathered and reduced, which
# takes more memory.
_MOST_TAPS = 8


def window_max(op: Builder, node: Node) -> Any:
    """Compare the window's elements in turn, along one axis at a time, from the last axis."""
    x = inputs(node)[0]
    window = Window(*(attribute(node, name) for name in Window._fields))
    short = all(isinstance(k, int) and k <= _MOST_TAPS for k in window.kernel)
    if not (short and is_float(x) and window.has_plain_pads):
        return None
    batch, channels, *image = op.sizes(x)
    if any(window.pads):
        padded = [n + a + b for n, a, b in zip(image, window.before, window.after, strict=True)]
        x = op.Pad(x, [0, 0, *window.before, 0, 0, *window.after], -math.inf)
        with_shape(x, [batch, channels, *padded])
    indices: list[Value] = []  # The position of each maximum so far, within its image.
    for axis in reversed(range(len(image))):
        (x, *earlier), position = _along(op, [x, *indices], window, axis)
        offset = position * product(image[axis + 1 :])
        indices = [op.Add(offset, *earlier) if earlier else offset]
    if len(node.outputs) == 1:
        return x
    planes = op.reshape(op.arange(batch * channels), [batch, channels, *[1] * len(image)])
    flat = op.cast(indices[0], DataType.INT64) + planes * product(image)
    return x, op.expand_like(flat, x)


def _along(
    op: Builder, tensors: list[Value], window: Window, axis: int
) -> tuple[list[Value], Value]:
    """Pool the first tensor along one axis, and select the same elements from the others.

    Returns the pooled tensors, and the position of each maximum on that axis.
    """
    taps, stride, dilation = window.kernel[axis], window.strides[axis], window.dilations[axis]
    assert isinstance(taps, int)
    sizes, at = op.sizes(tensors[0]), axis + 2
    sizes[at] = count = (sizes[at] - (taps - 1) * dilation - 1) // stride + 1

    def tap(shift: int) -> list[Value]:
        bounds = [shift], [shift + count * stride], [at], [stride]
        return [with_shape(op.Slice(x, *bounds), sizes) for x in tensors]

    *best, chosen = *tap(0), op.const(0, DataType.INT32)
    for shift in range(dilation, taps * dilation, dilation):
        new = tap(shift)
        wins = op.Or(op.Greater(new[0], best[0]), op.IsNaN(new[0]))
        best = [op.Where(wins, a, b) for a, b in zip(new, best, strict=True)]
        chosen = op.Where(wins, shift, chosen)
    starts = op.arange(count) * stride - window.before[axis]
    starts = op.reshape(starts, [count, *[1] * (rank(tensors[0]) - at - 1)])
    position = op.cast(starts, DataType.INT32) + chosen
    # Padding wins only in a window of -inf. There, take the first real element.
    if window.before[axis]:
        position = op.Where(op.Less(position, 0), op.Mod(position, dilation), position)
    return best, position if taps > 1 else op.expand_like(position, best[0])
