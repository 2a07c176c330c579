"""Gradients of matrix products and Det. Later passes fold the Transposes into the products."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import product
from ortgrad.graph.values import attribute, inputs, rank


def transposed(op: Builder, x: Value) -> Value:
    """`x` with its last two axes exchanged."""
    last = rank(x) - 1
    return op.Transpose(x, perm=[*range(last - 1), last, last - 1])


def as_rows(op: Builder, x: Value) -> Value:
    """Flatten all axes of `x` but the last into rows."""
    *batch, width = op.sizes(x)
    return op.reshape(x, [product(batch), width])


def as_columns(op: Builder, x: Value) -> Value:
    """Put a batch of matrices side by side, as one matrix."""
    *batch, height, width = op.sizes(x)
    x = op.Transpose(x, perm=[len(batch), *range(len(batch)), len(batch) + 1])
    return op.reshape(x, [height, product(batch) * width])


@register_gradient("MatMul")
def matmul(op: Builder, node: Node, dy: Value) -> Gradients:
    left, right = a, b = inputs(node)
    if rank(right) == 1:
        b, dy = op.Unsqueeze(b, [1]), op.Unsqueeze(dy, [-1])
    if rank(left) == 1:
        a, dy = op.Unsqueeze(a, [0]), op.Unsqueeze(dy, [-2])
    # For an operand with no batch axes, one large product replaces a batched product and a sum.
    if rank(a) == 2 and rank(b) > 2:
        da = op.MatMul(as_columns(op, dy), transposed(op, as_columns(op, b)))
    else:
        da = op.MatMul(dy, transposed(op, b))
    if rank(b) == 2:
        db = op.MatMul(transposed(op, as_rows(op, a)), as_rows(op, dy))
    else:
        db = op.MatMul(transposed(op, a), dy)
    return da, op.Squeeze(db, [-1]) if rank(right) == 1 else db


@register_gradient("Gemm")
def gemm(op: Builder, node: Node, dy: Value) -> Gradients:
    a, b, c = inputs(node, 3)
    if a.shape is not None and rank(a) != 2:
        raise UnsupportedError("its first input is not a matrix", remedy="Use MatMul.")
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
    return da, db, None if c is None else dy if beta == 1 else dy * beta


@register_gradient("Det")
def det(op: Builder, node: Node, dy: Value) -> Gradients:
    """Use cofactors, which also exist for a singular matrix. They take n**4 elements a matrix.

    Cofactor (i, j) is the determinant with row i replaced by the j-th unit vector.
    """
    x = inputs(node)[0]
    positions = op.arange(op.size(x, -1))
    eye = op.Equal(op.Unsqueeze(positions, [1]), positions)
    units = op.cast_like(op.Unsqueeze(eye, [1]), x)
    replaced = op.Where(op.Unsqueeze(eye, [1, 3]), units, op.Unsqueeze(x, [-4, -3]))
    return op.Unsqueeze(dy, [-2, -1]) * op.Det(replaced)
