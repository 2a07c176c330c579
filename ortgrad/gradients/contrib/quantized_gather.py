"""The gradient of GatherBlockQuantized, a quantised embedding table, for its scales alone."""

from __future__ import annotations

from onnx_ir import DataType, Node, Shape, Value

from ortgrad.autodiff.registry import Gradients, register_differentiable_inputs, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.inference import expression, to_dim
from ortgrad.graph.shape_rules import shape_rule
from ortgrad.graph.values import attribute, attributes, dims, dtype, inputs, rank
from ortgrad.ops.indexing import index_add

register_differentiable_inputs("GatherBlockQuantized", (2,), MICROSOFT)


@shape_rule("GatherBlockQuantized", MICROSOFT)
def _shape(node: Node) -> None:
    (data, indices, scales, _), y = inputs(node, 4), node.outputs[0]
    y.type = scales.type
    axis, shape = attribute(node, "gather_axis", 0) % rank(data), list(dims(data))
    if data.dtype == DataType.UINT8:  # Each byte of the last axis holds several codes.
        shape[-1] = to_dim(expression(shape[-1]) * (8 // attribute(node, "bits", 4)))
    y.shape = Shape([*shape[:axis], *dims(indices), *shape[axis + 1 :]])


@register_gradient("GatherBlockQuantized", MICROSOFT)
def gather_block_quantized(op: Builder, node: Node, dy: Value) -> Gradients:
    """The result is linear in the scales, so the same node with scales of 1 gives the slopes."""
    data, indices, scales, zero_points = inputs(node, 4)
    gather_axis = attribute(node, "gather_axis", 0) % rank(data)
    block_axis = attribute(node, "quantize_axis", 1) % rank(data)
    ones = op.like(op.full(op.shape(scales), 1, dtype(scales)), scales)
    levels = op.GatherBlockQuantized(
        data, indices, ones, zero_points, **attributes(node), _domain=MICROSOFT
    )
    # An index out of range gives zeros in `levels`, so it can be wrapped to any row.
    length = op.size(data, gather_axis)
    rows = op.Mod(op.cast(op.reshape(indices, [op.numel(indices)]), DataType.INT64), length)
    sizes, after = op.sizes(dy), gather_axis + rank(indices)
    sizes = [*sizes[:gather_axis], op.size(rows, 0), *sizes[after:]]
    slopes = op.reshape(dy * levels, sizes)
    block = attribute(node, "block_size", 128) or op.size(data, block_axis)
    if block_axis == gather_axis:
        rows, length = rows / block, op.size(scales, block_axis)
    else:
        blocks = op.arange(sizes[block_axis]) / block
        sizes[block_axis] = op.size(scales, block_axis)
        slopes = index_add(op, slopes, blocks, sizes, block_axis)
    sizes[gather_axis] = length
    return None, None, index_add(op, slopes, rows, sizes, gather_axis)
