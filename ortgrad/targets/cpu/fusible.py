"""Further decompositions into the operators that the CPU's generated kernels handle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import expand
from ortgrad.graph.sizes import product
from ortgrad.graph.values import attribute, dims, inputs, rank
from ortgrad.graph.windows import as_sizes
from ortgrad.ops.norms import moments
from ortgrad.passes.lower import final
from ortgrad.passes.simplify import Rule
from ortgrad.passes.split import estimated_size
from ortgrad.targets import fusible
from ortgrad.targets.cpu.grids import grid_sample_by_taps


def _moments(op: Builder, node: Node) -> Any:
    """Mean and variance in one pass, shifted by one element so that a large mean does no harm."""
    x, axes = inputs(node)[0], attribute(node, "axes")
    if x.dtype != DataType.FLOAT or not fusible.is_nonempty_float(x):
        return expand(op, node)
    first = op.like(op.Slice(x, [0] * len(axes), [1] * len(axes), axes), node.outputs[0])
    offset, variance = moments(op, x - first, axes=axes)
    return first + final(offset), variance


def _is_pointwise(node: Node, kernel: Sequence[Any]) -> bool:
    strides, pads = attribute(node, "strides"), attribute(node, "pads")
    return {*kernel, *strides, attribute(node, "group")} == {1} and not any(pads)


def _rows(op: Builder, x: Value) -> Value:
    return op.reshape(x, [product(op.sizes(x)[:-1]), op.size(x, -1)])


def _pointwise_conv(op: Builder, node: Node) -> Any:
    """A 1x1 convolution as a matrix product."""
    x, w, shape, bias = inputs(node, 4)
    if not _is_pointwise(node, dims(w)[2:]):
        return None
    matrix = op.reshape(w, op.sizes(w)[:2])
    y = op.Gemm(_rows(op, x), matrix, bias, transB=not attribute(node, "transposed"))
    return op.reshape(y, as_sizes(op, shape, rank(x)))


def _pointwise_weight_grad(op: Builder, node: Node) -> Any:
    """A 1x1 convolution's weight gradient as a matrix product, unless it has few channels.

    A product divides its result among threads. With few channels, the pixels must be divided
    instead.
    """
    (x, dy, shape), sizes = inputs(node), dims(node.outputs[0])
    pixels = math.prod(map(estimated_size, dims(x)[:-1]))
    if not _is_pointwise(node, sizes[2:]) or pixels > 8 * min(map(estimated_size, sizes[:2])):
        return None
    return op.Reshape(op.Gemm(_rows(op, dy), _rows(op, x), transA=1), shape)


RULES: dict[str, Rule] = {
    **fusible.RULES,
    "ChannelsLastConv": _pointwise_conv,
    "ChannelsLastWeightGrad": _pointwise_weight_grad,
    "GridSample": grid_sample_by_taps,
    "Moments": _moments,
}
