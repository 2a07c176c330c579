"""Helpers for indices, and scatters into zeros."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import dims, dtype, rank


@operator
def spread(op: Builder, updates: Value, indices: Value, shape: Value, *, axis: int) -> Value:
    """Add `updates` into zeros of `shape`: the transpose of GatherElements."""
    zeros = op.full(shape, 0, dtype(updates))
    return op.ScatterElements(zeros, indices, updates, axis=axis, reduction="add")


def in_range(op: Builder, x: Value, end: Size) -> Value:
    """`0 <= x < end`, element by element."""
    return op.And(op.GreaterOrEqual(x, 0), op.Less(x, end))


def expand_along(op: Builder, indices: Value, like: Value, axis: int) -> Value:
    """Expand a vector of indices, which lies along `axis`, to the shape of `like`."""
    others = [other for other in range(rank(like)) if other != axis]
    return op.expand_like(op.Unsqueeze(indices, others) if others else indices, like)


def index_add(op: Builder, updates: Value, indices: Value, sizes: list[Size], axis: int) -> Value:
    """Add slices of `updates` into zeros of `sizes`: the transpose of Gather."""
    count = op.numel(indices)
    updates = op.reshape(updates, [*sizes[:axis], count, *sizes[axis + 1 :]])
    indices = expand_along(op, op.reshape(indices, [count]), updates, axis)
    return spread(op, updates, indices, op.value(sizes, DataType.INT64), axis=axis)


@formula
def flatten_indices(
    op: Builder, data: Value, indices: Value, batch_dims: int = 0
) -> tuple[list[Size], Value]:
    """View `data` as a matrix. Return its sizes, and GatherND's indices as its row indices."""
    depth = dims(indices)[-1]
    if not isinstance(depth, int):
        raise UnsupportedError("the length of an index tuple is not known until run time")
    sizes, end = op.sizes(data), batch_dims + depth
    strides = [product(sizes[axis + 1 : end]) for axis in range(batch_dims, end)]
    wrapped = op.Where(op.Less(indices, 0), indices + sizes[batch_dims:end], indices)
    rows = op.ReduceSum(op.Mul(wrapped, strides), [rank(indices) - 1], keepdims=0)
    if batch_dims:
        batch = op.arange(product(sizes[:batch_dims])) * product(sizes[batch_dims:end])
        ones = [1] * (rank(rows) - batch_dims)
        rows = rows + op.reshape(batch, [*sizes[:batch_dims], *ones])
    return [product(sizes[:end]), product(sizes[end:])], op.reshape(rows, [op.numel(rows)])


def flatten_scatter(
    op: Builder, data: Value, indices: Value, updates: Value
) -> tuple[Value, Value, Value]:
    """ScatterND's inputs, as those of a ScatterElements along axis 0 of a matrix."""
    sizes, rows = flatten_indices(op, data, indices)
    updates = op.reshape(updates, [op.size(rows, 0), sizes[1]])
    return op.reshape(data, sizes), expand_along(op, rows, updates, 0), updates
