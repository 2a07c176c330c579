"""The parts of a bounds check on indices, for GPU providers whose kernels make none."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import look_through

# The second input of these operators holds indices along one axis of the first.
INDEXED = ("Gather", "GatherElements", "ScatterElements")


def index_source(indices: Value) -> Value:
    """The indices before they were repeated or rearranged, which are cheaper to check."""
    return look_through(
        indices, "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"
    )


def count_out_of_range(op: Builder, indices: Value, size: Size | tuple[Size, ...]) -> Value:
    """How many of the indices lie outside an axis of this size, as a float32 scalar.

    For index tuples, `size` has the length of each axis that they index.
    """
    lowest = [-n for n in size] if isinstance(size, tuple) else -size
    outside = op.Or(op.Less(indices, lowest), op.GreaterOrEqual(indices, size))
    return op.ReduceSum(op.cast(outside, DataType.FLOAT), keepdims=0)
