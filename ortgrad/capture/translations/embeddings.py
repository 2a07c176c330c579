"""`embedding` and `embedding_bag`."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.translations.indexing import nonnegative
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import dtype
from ortgrad.graph.windows import pad_or_crop, with_shape
from ortgrad.ops.indexing import expand_along, index_add
from ortgrad.ops.routing import keep_where, stop_gradient, straight_through

SUM, MEAN, MAX = range(3)


def _bincount(op: Translator, indices: Value, size: Size) -> Value:
    """How often each index below `size` occurs."""
    ones = op.full([op.numel(indices)], 1, DataType.INT64)
    return with_shape(index_add(op, ones, indices, [size], 0), [size])


def _refuse_sparse(sparse: bool) -> None:
    if sparse and torch.is_grad_enabled():
        raise UnsupportedError("ortgrad has no sparse gradients")


@translation(aten.embedding.default)
def embedding(
    op: Translator, weight: Value, indices: Value, padding: Size, by_frequency: bool, sparse: bool
) -> Value:
    _refuse_sparse(sparse)
    indices = nonnegative(op, indices)
    proxy = rows = op.Gather(weight, indices)
    if by_frequency:
        counts = op.Gather(_bincount(op, indices, op.size(weight, 0)), indices)
        proxy = proxy / op.Unsqueeze(op.cast_like(counts, rows), [-1])
    if not isinstance(padding, int) or padding >= 0:
        proxy = keep_where(op, proxy, op.Unsqueeze(op.Not(op.Equal(indices, padding)), [-1]))
    return rows if proxy is rows else straight_through(op, rows, proxy)


@decomposition(aten.embedding_renorm.default)
def renormalized(weight: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    indices = indices.reshape(-1).long()
    rows = weight[indices]
    norms = torch.linalg.vector_norm(rows, order, dim=1, keepdim=True)
    scaled = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return weight.index_put([indices], scaled)


@translation(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    op: Translator,
    weight: Value,
    indices: Value,
    offsets: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    with_last_offset: bool,
    padding: int,
) -> list[Value]:
    """The reduced bags, each index's bag, each bag's size, and the row of each maximum."""
    _refuse_sparse(sparse)
    if by_frequency and torch.is_grad_enabled():
        raise UnsupportedError("PyTorch's devices differ on scale_grad_by_freq for bags")
    weight, weights = op.promote(weight, weights)
    indices, (count, width), length = nonnegative(op, indices), op.result_sizes, op.numel(indices)
    starts = _bincount(op, nonnegative(op, offsets), length + 1)
    bags = op.CumSum(pad_or_crop(op, starts, [0], [length]), 0) - 1
    # A slot is a bag's index. Padding goes to one extra slot, which is dropped.
    slots, sizes = op.Where(op.Equal(indices, padding), count, bags), [count + 1, width]
    bag_sizes = pad_or_crop(op, _bincount(op, slots, count + 1), [0], [count])
    rows = op.Gather(weight, indices)
    if mode == MAX:
        winners = pad_or_crop(
            op, _first_largest(op, rows, slots, count + 1), [0, 0], [count, width]
        )
        y = op.GatherElements(pad_or_crop(op, rows, [0, 0], [length + 1, width]), winners)
        origins = op.Gather(pad_or_crop(op, indices, [0], [length + 1]), winners)
    else:
        if weights is not None:
            rows = rows * op.Unsqueeze(weights, [1])
        sums = with_shape(index_add(op, rows, slots, sizes, 0), sizes)
        y = pad_or_crop(op, sums, [0, 0], [count, width])
        if mode == MEAN:
            y = y / op.Unsqueeze(op.Max(op.cast_like(bag_sizes, y), 1), [1])
        origins = op.zeros_like(bag_sizes)
    shapes = [[op.size_of(size) for size in result.shape] for result in op.results[1:]]
    rest = zip((bags, bag_sizes, origins), shapes, strict=True)
    return [y, *(pad_or_crop(op, value, [0] * len(shape), shape) for value, shape in rest)]


def _first_largest(op: Translator, rows: Value, slots: Value, count: Size) -> Value:
    """For each slot and column, the first row with the maximum, or `len(rows)` if there is none.

    As in PyTorch, a NaN is the maximum only if it is in the bag's first row.
    """
    rows, (length, width) = stop_gradient(op, rows), op.sizes(rows)
    slots, row_indices = (
        expand_along(op, slots, rows, 0),
        expand_along(op, op.arange(length), rows, 0),
    )

    def best(values: Value, empty: Any, how: str) -> Value:
        start = op.Expand(op.value(empty, dtype(values)), [count, width])
        return op.ScatterElements(start, slots, values, reduction=how)

    first = op.Equal(op.GatherElements(best(row_indices, length, "min"), slots), row_indices)
    keys = op.Where(op.IsNaN(rows), op.Where(first, op.cast_like(math.inf, rows), -math.inf), rows)
    ties = op.Equal(op.GatherElements(best(keys, -math.inf, "max"), slots), keys)
    return best(op.Where(ties, row_indices, length), length, "min")
