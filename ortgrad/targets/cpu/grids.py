"""GridSample as a generated kernel, since ONNX Runtime's is several times slower than eager's."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Node

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import inputs
from ortgrad.ops.grid_sample import grid_taps
from ortgrad.ops.interpolation import read_taps


def grid_sample_by_taps(op: Builder, node: Node) -> Any:
    """GridSample as a weighted sum of the neighbouring pixels, called its taps."""
    x, grid = inputs(node)
    if x.dtype != grid.dtype or x.dtype not in (DataType.FLOAT, DataType.DOUBLE):
        return None
    if x.shape is None or grid.shape is None:
        return None
    y = read_taps(op, x, *(value for taps in grid_taps(op, node) for value in taps[:2]))
    return op.reshape(y, [*op.sizes(x)[:2], *op.sizes(grid)[1:-1]])
