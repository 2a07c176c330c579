"""Gradients of products with packed low-bit weights. Backward unpacks the weights again."""

from __future__ import annotations

from onnx_ir import Node, Shape, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.gradients.matmul import as_rows, transposed
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.shape_rules import shape_rule
from ortgrad.graph.values import attribute, dims, inputs
from ortgrad.ops.indexing import index_add
from ortgrad.ops.packed_matmul import bnb4_weights, nbits_weights


@register_gradient("MatMulNBits", MICROSOFT)
def matmul_nbits(op: Builder, node: Node, dy: Value) -> Gradients:
    _, _, scales, zero_points, groups, bias = inputs(node, 6)
    n, k, block = (attribute(node, name) for name in ("N", "K", "block_size"))
    blocks, d_weights = -(-k // block), _weights_gradient(op, node, dy)
    groups = op.arange(k) / block if groups is None else op.Slice(groups, [0], [k])

    def sum_blocks(per_weight: Value) -> Value:
        return index_add(op, per_weight, groups, [n, blocks], 1)

    levels = nbits_weights(op, node, op.expand_like(op.cast_like(1, scales), scales))
    d_scales, d_zero = op.reshape_like(sum_blocks(d_weights * levels), scales), None
    if op.wants(zero_points):
        d_zero = -(sum_blocks(d_weights) * op.reshape(scales, [n, blocks]))
        d_zero = op.reshape_like(d_zero, zero_points)
    return op.MatMul(dy, nbits_weights(op, node, scales)), None, d_scales, d_zero, None, bias and dy


@register_gradient("MatMulBnb4", MICROSOFT)
def matmul_bnb4(op: Builder, node: Node, dy: Value) -> Gradients:
    absmax, count = inputs(node)[2], attribute(node, "N") * attribute(node, "K")
    levels = bnb4_weights(op, node, op.expand_like(op.cast_like(1, absmax), absmax))
    terms = op.reshape(_weights_gradient(op, node, dy) * levels, [count])
    blocks = op.arange(count) / attribute(node, "block_size")
    d_absmax = index_add(op, terms, blocks, op.sizes(absmax), 0)
    return op.MatMul(dy, bnb4_weights(op, node, absmax)), None, d_absmax


def _weights_gradient(op: Builder, node: Node, dy: Value) -> Value:
    return op.MatMul(transposed(op, as_rows(op, dy)), as_rows(op, inputs(node)[0]))


@shape_rule("MatMulBnb4", MICROSOFT)
def _bnb4_shape(node: Node) -> None:
    a, y = inputs(node)[0], node.outputs[0]
    y.type = a.type
    y.shape = Shape([*dims(a)[:-1], attribute(node, "N" if attribute(node, "transB", 1) else "K")])
