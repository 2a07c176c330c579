"""Gradients of the Gather and Scatter families.

Repeated indices are summed by ScatterElements, because ScatterND with a reduction loses updates on
several threads in ONNX Runtime 1.32.
"""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import optional_output
from ortgrad.graph.values import DOMAIN, attribute, attributes, inputs, rank
from ortgrad.ops.indexing import flatten_indices, flatten_scatter, index_add, spread
from ortgrad.ops.routing import keep_where


@register_gradient("Gather")
def gather(op: Builder, node: Node, dy: Value) -> Gradients:
    x, indices = inputs(node)
    return index_add(op, dy, indices, op.sizes(x), attribute(node, "axis", 0) % rank(x))


@register_gradient("GatherElements")
def gather_elements(op: Builder, node: Node, dy: Value) -> Gradients:
    x, indices = inputs(node)
    return spread(op, dy, indices, op.shape(x), axis=attribute(node, "axis", 0) % rank(x))


@register_gradient("GatherND")
def gather_nd(op: Builder, node: Node, dy: Value) -> Gradients:
    x, indices = inputs(node)
    sizes, rows = flatten_indices(op, x, indices, attribute(node, "batch_dims", 0))
    return op.reshape_like(index_add(op, dy, rows, sizes, 0), x)


@register_gradient("Spread", DOMAIN)
def spread_(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.GatherElements(dy, node.inputs[1], axis=attribute(node, "axis"))


@register_gradient("Scatter")
@register_gradient("ScatterElements")
def scatter_elements(op: Builder, node: Node, dy: Value) -> Gradients:
    data, indices, updates = inputs(node)
    axis, reduction = attribute(node, "axis", 0), attribute(node, "reduction", "none")
    d_data, d_updates = _scatter(op, data, indices, updates, node.outputs[0], dy, axis, reduction)
    return d_data, None, d_updates


@register_gradient("ScatterND")
def scatter_nd(op: Builder, node: Node, dy: Value) -> Gradients:
    data, indices, updates = inputs(node)
    flat = flatten_scatter(op, data, indices, updates)
    y, dy = op.reshape_like(node.outputs[0], flat[0]), op.reshape_like(dy, flat[0])
    d_data, d_updates = _scatter(op, *flat, y, dy, 0, attribute(node, "reduction", "none"))
    return op.reshape_like(d_data, data), None, op.reshape_like(d_updates, updates)


def _scatter(
    op: Builder,
    data: Value,
    indices: Value,
    updates: Value,
    y: Value,
    dy: Value,
    axis: int,
    reduction: str,
) -> tuple[Value, Value]:
    def take(value: Value) -> Value:
        return op.like(op.GatherElements(value, indices, axis=axis), updates)

    def put(into: Value, values: Value, how: str) -> Value:
        return op.ScatterElements(into, indices, values, axis=axis, reduction=how)

    if reduction == "none":
        return put(dy, op.zeros_like(updates), "none"), take(dy)
    if reduction == "add":
        return dy, take(dy)
    if reduction == "mul":  # The product of the other factors, with no division by a zero.
        zero = op.Equal(updates, 0)
        flags, nonzero = op.cast_like(zero, dy), op.Where(zero, 1, updates)
        others = take(dy * put(data, nonzero, "mul")) / nonzero
        count, other_zero = (
            take(put(op.zeros_like(data), own, "add")) - own
            for own in (flags, keep_where(op, updates, zero))
        )
        # If exactly one other factor is zero, it stays in the product for the second derivative.
        factor = op.Where(op.Equal(count, 0), 1, keep_where(op, other_zero, op.Equal(count, 1)))
        return put(dy, updates, "mul"), others * factor
    # For "max" and "min", tied elements share the gradient evenly.
    data_wins = op.cast_like(op.Equal(data, y), dy)
    update_wins = op.cast_like(op.Equal(updates, take(y)), dy)
    share = dy / put(data_wins, update_wins, "add")
    return share * data_wins, take(share) * update_wins


@register_gradient("TensorScatter")
def tensor_scatter(op: Builder, node: Node, dy: Value) -> Gradients:
    cache, update, starts = inputs(node, 3)
    axis, count = attribute(node, "axis", -2) % rank(cache), rank(cache)
    length = op.size(update, axis)
    positions = op.reshape(op.arange(length), [length, *[1] * (count - axis - 1)])
    if starts is not None:
        positions = positions + op.Unsqueeze(starts, list(range(1, count)))
    if attribute(node, "mode") == "circular":
        positions = op.Mod(positions, op.size(cache, axis))
    d_cache = op.TensorScatter(dy, op.zeros_like(update), starts, **attributes(node))
    return d_cache, op.GatherElements(dy, op.expand_like(positions, update), axis=axis)


@register_gradient("Unique")
def unique(op: Builder, node: Node, dy: Value, *_: None) -> Gradients:
    """The first of several equal elements gets the gradient."""
    x, axis, first = inputs(node)[0], attribute(node, "axis"), optional_output(node, 1)
    if axis is None:
        return op.reshape_like(index_add(op, dy, first, [op.numel(x)], 0), x)
    return index_add(op, dy, first, op.sizes(x), axis % rank(x))


@register_gradient("OneHot")
def one_hot(op: Builder, node: Node, dy: Value) -> Gradients:
    indices, depth, values = inputs(node)
    if not op.wants(values):
        return None
    hot = op.OneHot(indices, depth, op.cast_like([0, 1], dy), axis=attribute(node, "axis", -1))
    sums = [op.ReduceSum(dy * mask, keepdims=0) for mask in (1 - hot, hot)]
    return None, None, op.Concat(*(op.Unsqueeze(total, [0]) for total in sums), axis=0)
