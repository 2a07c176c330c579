"""The gradient of local response normalization."""

from __future__ import annotations

import functools

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import attribute, inputs


@register_gradient("LRN")
def lrn(op: Builder, node: Node, dy: Value) -> Gradients:
    x, size = inputs(node)[0], attribute(node, "size")
    alpha, beta = attribute(node, "alpha", 1e-4) / size, attribute(node, "beta", 0.75)
    below, above = (size - 1) // 2, size // 2
    squares = _sum_of_neighbours(op, x * x, below, above)
    base = squares * alpha + attribute(node, "bias", 1.0)
    direct = dy * op.Pow(base, -beta)
    shared = _sum_of_neighbours(op, direct * x / base, above, below)
    return direct - x * (2 * alpha * beta) * shared


def _sum_of_neighbours(op: Builder, x: Value, below: int, above: int) -> Value:
    padded, channels = op.Pad(x, [below, above], None, [1]), op.size(x, 1)
    shifts = range(below + above + 1)
    return functools.reduce(
        op.Add, [op.like(op.Slice(padded, [i], [channels + i], [1]), x) for i in shifts]
    )
