"""Matrix products. The Transposes written here are folded into the products by later passes."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import product
from ortgrad.graph.values import attribute, inputs, rank


def transposed(op: Builder, x: Value) -> Value:
    """`x` with its last two axes exchanged."""
    last = rank(x) - 1
    return op.Transpose(x, perm=[*range(last - 1), last, last - 1])


def _rows(op: Builder, x: Value) -> Value:
    *batch, width = op.sizes(x)
    return op.reshape(x, [product(batch), width])


@register_gradient("MatMul")
def matmul(op: Builder, node: Node, dy: Value) -> Gradients:
    left, right = a, b = inputs(node)
    if rank(right) == 1:
        b, dy = op.Unsqueeze(b, [1]), op.Unsqueeze(dy, [-1])
    if rank(left) == 1:
        a, dy = op.Unsqueeze(a, [0]), op.Unsqueeze(dy, [-2])
    da = op.MatMul(dy, transposed(op, b))
    if rank(b) == 2:  # One product over all rows, in place of one for each batch and a sum.
        db = op.MatMul(transposed(op, _rows(op, a)), _rows(op, dy))
    else:
        db = op.MatMul(transposed(op, a), dy)
    return da, op.Squeeze(db, [-1]) if rank(right) == 1 else db


@register_gradient("Gemm")
def gemm(op: Builder, node: Node, dy: Value) -> Gradients:
    a, b, c = inputs(node, 3)
    flip_a, flip_b = attribute(node, "transA", 0), attribute(node, "transB", 0)
    alpha, beta = attribute(node, "alpha"), attribute(node, "beta", 1.0)
    da = db = None
    if op.wants(a) and flip_a:
        da = op.Gemm(b, dy, transA=flip_b, transB=1, alpha=alpha)
    elif op.wants(a):
        da = op.Gemm(dy, b, transB=not flip_b, alpha=alpha)
    if op.wants(b) and flip_b:
        db = op.Gemm(dy, a, transA=1, transB=flip_a, alpha=alpha)
    elif op.wants(b):
        db = op.Gemm(a, dy, transA=not flip_a, alpha=alpha)
    return da, db, None if c is None else dy if beta == 1 else op.Mul(dy, beta)
