"""Gradients of operators that rearrange, repeat, join or cut a tensor."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, maximum, minimum
from ortgrad.graph.values import DOMAIN, attribute, attributes, inputs, integers, rank
from ortgrad.graph.windows import as_sizes
from ortgrad.ops.indexing import index_add, spread
from ortgrad.ops.slices import insert


@register_gradient("Reshape")
@register_gradient("Flatten")
@register_gradient("Squeeze")
@register_gradient("Unsqueeze")
def reshape(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.reshape_like(dy, inputs(node)[0])


@register_gradient("Transpose")
def transpose(op: Builder, node: Node, dy: Value) -> Gradients:
    perm = attribute(node, "perm")
    if not perm:  # Reversing the axes is its own inverse.
        return op.Transpose(dy)
    return op.Transpose(dy, perm=sorted(range(len(perm)), key=perm.__getitem__))


@register_gradient("Expand")
def expand(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy


@register_gradient("Tile")
def tile(op: Builder, node: Node, dy: Value) -> Gradients:
    x, repeats = inputs(node)
    if rank(x) == 0:
        return dy
    pairs = op.Concat(op.Unsqueeze(repeats, [1]), op.Unsqueeze(op.shape(x), [1]), axis=1)
    tiles = op.Reshape(dy, op.Reshape(pairs, [2 * rank(x)]), allowzero=1)
    return op.ReduceSum(tiles, list(range(0, 2 * rank(x), 2)), keepdims=0)


@register_gradient("Concat")
def concat(op: Builder, node: Node, dy: Value) -> Gradients:
    axis, parts = attribute(node, "axis"), inputs(node)
    if len(parts) == 1:
        return dy
    return op.Split(dy, [op.size(part, axis) for part in parts], axis=axis, _outputs=len(parts))


@register_gradient("Split")
def split(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    parts = [
        op.zeros_like(y) if dy is None else dy for y, dy in zip(node.outputs, dys, strict=True)
    ]
    return op.Concat(*parts, axis=attribute(node, "axis", 0))


@register_gradient("Slice", since=10)
def slice_(op: Builder, node: Node, dy: Value) -> Gradients:
    x = inputs(node)[0]
    arguments: list[Any] = [integers(node, "", position) for position in range(1, 5)]
    starts, _, axes, steps = arguments
    if x.shape is None or isinstance(axes, Value) or (axes is None and isinstance(starts, Value)):
        return by_source_indices(op, node, dy)
    axes = [axis % rank(x) for axis in (range(len(starts)) if axes is None else axes)]
    if isinstance(starts, list) and (steps is None or steps == [1] * len(axes)):
        sizes = op.sizes(x)
        before = [_clamp(start, sizes[axis]) for start, axis in zip(starts, axes, strict=True)]
        after = [sizes[a] - b - op.size(dy, a) for a, b in zip(axes, before, strict=True)]
        return op.Pad(dy, [*before, *after], None, axes)
    for i, axis in enumerate(axes):
        start, end, _, step = (v and op.Gather(v, [i]) for v in inputs(node, 5)[1:])
        taken = op.Slice(op.arange(op.size(x, axis)), start, end, None, step)
        sizes = op.sizes(dy)
        sizes[axis] = op.size(x, axis)
        dy = index_add(op, dy, taken, sizes, axis)
    return dy


@register_gradient("Insert", DOMAIN)
def insert_(op: Builder, node: Node, dy: Value) -> Gradients:
    (_, new, start), axis = inputs(node), attribute(node, "axis")
    (first,) = as_sizes(op, start, 1)
    cuts = [-first, first + op.size(new, axis) - op.size(dy, axis)]
    d_old = insert(op, dy, op.zeros_like(new), start, axis=axis)
    return d_old, op.like(op.Pad(dy, cuts, None, [axis]), new)


def _clamp(start: int, size: Size) -> Size:
    if start == 0:
        return 0
    return minimum(start, size) if start > 0 else maximum(size + start, 0)


@register_gradient("Pad", since=11)
def pad(op: Builder, node: Node, dy: Value) -> Gradients:
    x, pads, fill, axes = inputs(node, 4)
    if attribute(node, "mode", "constant") != "constant":
        return by_source_indices(op, node, dy, [pads, None, axes])
    dx = op.Pad(dy, -pads, None, axes)
    if not op.wants(fill):
        return dx
    border = dy * op.Pad(op.zeros_like(x), pads, 1, axes)
    return dx, None, op.reshape_like(op.ReduceSum(border, keepdims=0), fill)


@register_gradient("CenterCropPad")
def center_crop_pad(op: Builder, node: Node, dy: Value) -> Gradients:
    x = inputs(node)[0]
    sizes = [op.size(x, axis) for axis in attribute(node, "axes", range(rank(x)))]
    return op.CenterCropPad(dy, sizes, **attributes(node))


@register_gradient("Compress")
@register_gradient("ReverseSequence")
def by_source_indices(
    op: Builder, node: Node, dy: Value, others: list[Value | None] | None = None
) -> Gradients:
    """The gradient of any operator that only copies elements of its first input.

    Applying the operator to the elements' flat indices shows where each output came from.
    """
    x, others = inputs(node)[0], others or inputs(node)[1:]
    count = op.Size(x) if x.shape is None else op.value(op.numel(x), DataType.INT64)
    indices = op.reshape_like(op.Range(0, count, 1), x)
    origins = op.Reshape(op.emit(node.op_type, indices, *others, **attributes(node)), [-1])
    flat = spread(op, op.Reshape(dy, [-1]), origins, op.Reshape(count, [1]), axis=0)
    return op.reshape_like(flat, x)


@register_gradient("Range")
def range_(op: Builder, node: Node, dy: Value) -> Gradients:
    """The limit only decides how many elements there are."""
    start, _, delta = inputs(node)
    steps = op.cast_like(op.arange(op.size(dy, 0)), dy)
    d_start, d_delta = op.ReduceSum(dy), op.ReduceSum(dy * steps)
    return op.reshape_like(d_start, start), None, op.reshape_like(d_delta, delta)


@register_gradient("Trilu")
def trilu(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.Trilu(dy, *node.inputs[1:], **attributes(node))


@register_gradient("SpaceToDepth")
def space_to_depth(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.DepthToSpace(dy, **attributes(node))


@register_gradient("DepthToSpace")
def depth_to_space(op: Builder, node: Node, dy: Value) -> Gradients:
    block = attribute(node, "blocksize")
    batch, channels, height, width = op.sizes(inputs(node)[0])
    blocks = op.reshape(dy, [batch, channels // block**2, height, block, width, block])
    perm = [0, 1, 3, 5, 2, 4] if attribute(node, "mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return op.reshape(op.Transpose(blocks, perm=perm), [batch, channels, height, width])
