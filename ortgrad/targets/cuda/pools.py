"""Max pooling with no wait.

The standard form asks whether its input is finite, and the host would wait for the answer.
ONNX Runtime's MaxPool cannot run unasked, since it mistakes NaN and the lowest values.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import product
from ortgrad.graph.values import attribute, inputs, is_float, rank
from ortgrad.graph.windows import Window, shaped

# Each tap costs a few nodes. A longer window is gathered and reduced, at a cost in memory.
_MOST_TAPS = 8


def window_max(op: Builder, node: Node) -> Any:
    """Compare the taps in turn, along one axis at a time. The last axis goes first."""
    x = inputs(node)[0]
    window = Window(*(attribute(node, name) for name in Window._fields))
    short = all(isinstance(k, int) and k <= _MOST_TAPS for k in window.kernel)
    if not (short and is_float(x) and window.has_plain_pads):
        return None
    batch, channels, *image = op.sizes(x)
    if any(window.pads):
        padded = [n + a + b for n, a, b in zip(image, window.before, window.after, strict=True)]
        x = op.Pad(x, [0, 0, *window.before, 0, 0, *window.after], -math.inf)
        shaped(x, [batch, channels, *padded])
    places: list[Value] = []  # Within an image, of the winners so far.
    for axis in reversed(range(len(image))):
        (x, *earlier), position = _along(op, [x, *places], window, axis)
        offset = op.Mul(position, product(image[axis + 1 :]))
        places = [op.Add(offset, *earlier) if earlier else offset]
    if len(node.outputs) == 1:
        return x
    planes = op.reshape(op.arange(batch * channels), [batch, channels, *[1] * len(image)])
    flat = op.Add(op.cast(places[0], DataType.INT64), op.Mul(planes, product(image)))
    return x, op.expand_like(flat, x)


def _along(op: Builder, given: list[Value], window: Window, axis: int) -> tuple[list[Value], Value]:
    """The elements of each tensor where the first has its maxima, and where that is on the axis."""
    taps, stride, gap = window.kernel[axis], window.strides[axis], window.dilations[axis]
    assert isinstance(taps, int)
    sizes, at = op.sizes(given[0]), axis + 2
    sizes[at] = count = (sizes[at] - (taps - 1) * gap - 1) // stride + 1

    def tap(shift: int) -> list[Value]:
        bounds = [shift], [shift + count * stride], [at], [stride]
        return [shaped(op.Slice(x, *bounds), sizes) for x in given]

    *best, chosen = *tap(0), op.const(0, DataType.INT32)
    for shift in range(gap, taps * gap, gap):
        new = tap(shift)
        wins = op.Or(op.Greater(new[0], best[0]), op.IsNaN(new[0]))
        best = [op.Where(wins, a, b) for a, b in zip(new, best, strict=True)]
        chosen = op.Where(wins, shift, chosen)
    starts = op.Sub(op.Mul(op.arange(count), stride), window.before[axis])
    starts = op.reshape(starts, [count, *[1] * (rank(given[0]) - at - 1)])
    position = op.Add(op.cast(starts, DataType.INT32), chosen)
    if window.before[axis]:  # The padding stays ahead only of -inf. Then the first real tap wins.
        position = op.Where(op.Less(position, 0), op.Mod(position, gap), position)
    return best, position if taps > 1 else op.expand_like(position, best[0])
