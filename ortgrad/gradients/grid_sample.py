"""Gradients of GridSample and AffineGrid."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType, Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.sizes import product
from ortgrad.graph.values import attributes, dims, inputs
from ortgrad.ops.grid_sample import grid_taps
from ortgrad.ops.interpolation import slide_taps, spread_taps


@register_gradient("GridSample")
@register_gradient("GridSample", MICROSOFT)
def grid_sample(op: Builder, node: Node, dy: Value) -> Gradients:
    x, grid = inputs(node)
    axes, dx = grid_taps(op, node), None
    dy = op.reshape(dy, [*op.sizes(x)[:2], product(op.sizes(grid)[1:-1])])
    if op.wants(x):
        shape = op.value(op.sizes(x), DataType.INT64)
        dx = op.like(spread_taps(op, dy, shape, *(v for taps in axes for v in taps[:2])), x)
    if not op.wants(grid) or axes[0].slopes is None:
        return dx
    d_grid = slide_taps(op, dy, x, *(v for taps in axes for v in taps))
    return dx, op.cast_like(op.reshape_like(d_grid, grid), grid)


@register_gradient("AffineGrid")
def affine_grid(op: Builder, node: Node, dy: Value) -> Gradients:
    """The grid is `theta` times the identity's grid, in homogeneous coordinates."""
    theta, size = inputs(node)
    options = dims(theta)[1], dims(size)[0]
    known = [n - less for n, less in zip(options, (0, 2), strict=True) if isinstance(n, int)]
    if not known:
        raise UnsupportedError("the number of image axes is not known until run time")
    count = known[0]
    # The batch is two because ONNX's function body fails on a batch of one. ONNX Runtime 1.32 runs
    # that body for float16.
    identity = op.cast_like(np.stack([np.eye(count, count + 1)] * 2), theta)
    image = op.Slice(size, [2], [count + 2])
    base = op.AffineGrid(identity, op.Concat([2, 1], image, axis=0), **attributes(node))
    base = op.Pad(op.Gather(op.Reshape(base, [2, -1, count]), 0), [0, 0, 0, 1], 1)
    rows = op.reshape(dy, [op.size(theta, 0), op.size(base, 0), count])
    return op.MatMul(op.Transpose(rows, perm=[0, 2, 1]), base)
