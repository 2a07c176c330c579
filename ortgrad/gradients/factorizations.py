"""Gradients of factorisations and triangular solves. Where not unique, they are PyTorch's."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import maximum
from ortgrad.graph.values import DOMAIN, attribute, inputs, rank
from ortgrad.graph.windows import pad_or_crop
from ortgrad.ops.factorizations import (
    cholesky_solve,
    matrix_exp,
    on_diagonal,
    solve_triangular,
    triangle,
)
from ortgrad.ops.indexing import spread
from ortgrad.ops.linear_solves import transposed
from ortgrad.ops.routing import stop_gradient


def _over_transpose(op: Builder, x: Value, upper: Value) -> Value:
    """`x @ inverse(upper.T)`, for an upper triangular matrix."""
    return transposed(op, solve_triangular(op, upper, transposed(op, x), upper=True, unit=False))


def _mirrored(op: Builder, x: Value) -> Value:
    """The symmetric matrix that has the upper triangle of `x`."""
    above = triangle(op, x, upper=True, strict=True)
    return triangle(op, x, upper=True) + transposed(op, above)


@register_gradient("SolveTriangular", DOMAIN)
def solve_triangular_(op: Builder, node: Node, dx: Value) -> Gradients:
    upper, unit = attribute(node, "upper"), attribute(node, "unit")
    db = solve_triangular(op, transposed(op, inputs(node)[0]), dx, upper=not upper, unit=unit)
    da = -op.MatMul(db, transposed(op, node.outputs[0]))
    return triangle(op, da, upper=upper, strict=unit), db


@register_gradient("Cholesky", DOMAIN)
def cholesky_(op: Builder, node: Node, du: Value) -> Gradients:
    """The gradient is symmetric, although the operator reads only one triangle."""
    u = node.outputs[0]
    middle = _mirrored(op, op.MatMul(du, transposed(op, u))) * 0.5
    return _over_transpose(op, solve_triangular(op, u, middle, upper=True, unit=False), u)


@register_gradient("CholeskySolve", DOMAIN)
def cholesky_solve_(op: Builder, node: Node, dx: Value) -> Gradients:
    """The factor's gradient is a full matrix, although the operator reads only one triangle."""
    factor = inputs(node)[0]
    db = cholesky_solve(op, factor, dx)
    outer = op.MatMul(db, transposed(op, node.outputs[0]))
    return -op.MatMul(factor, outer + transposed(op, outer)), db


@register_gradient("FactorLu", DOMAIN)
def factor_lu_(op: Builder, node: Node, d: Value, *_: None) -> Gradients:
    """The factors of a rectangular matrix are first padded to squares with the identity."""
    (a,), (factors, order, _pivots) = inputs(node), node.outputs
    height, width = op.sizes(a)[-2:]
    square = [maximum(height, width)] * 2
    factors, d, inside = (
        pad_or_crop(op, x, [0, 0], square)
        for x in (factors, d, op.expand_like(op.cast_like(1, a), a))
    )
    eye = on_diagonal(op, factors)
    lower = op.Where(eye, 1, triangle(op, factors, upper=False))
    upper = op.Where(op.And(eye, op.Equal(inside, 0)), 1, triangle(op, factors, upper=True))
    below = op.MatMul(transposed(op, lower), triangle(op, d, upper=False, strict=True))
    above = op.MatMul(triangle(op, d, upper=True), transposed(op, upper))
    middle = triangle(op, below, upper=False, strict=True) + triangle(op, above, upper=True)
    left = solve_triangular(op, transposed(op, lower), middle, upper=True, unit=True)
    permuted = pad_or_crop(op, _over_transpose(op, left, upper), [0, 0], [height, width])
    rows = op.expand_like(order, a)
    return op.like(spread(op, permuted, rows, op.shape(a), axis=rank(a) - 2), a)


@register_gradient("FactorQr", DOMAIN)
def factor_qr_(op: Builder, node: Node, dq: Value | None, dr: Value | None) -> Gradients:
    q, r = node.outputs
    dq, dr = dq or op.zeros_like(q), dr or op.zeros_like(r)
    middle = op.MatMul(dr, transposed(op, r)) - op.MatMul(transposed(op, q), dq)
    return _over_transpose(op, dq + op.MatMul(q, _mirrored(op, middle)), r)


@register_gradient("MatrixExp", DOMAIN)
def matrix_exp_(op: Builder, node: Node, dy: Value) -> Gradients:
    """The gradient is the upper right block of `exp([[a.T, dy], [0, a.T]])`."""
    a = transposed(op, inputs(node)[0])
    size, zeros = op.size(a, -1), op.zeros_like(a)
    # That block is linear in `dy`. Scaling `dy` down saves squarings, and their rounding errors.
    scale = op.Max(op.ReduceMax(op.ReduceSum(op.Abs(dy), [rank(a) - 2]), [rank(a) - 1]), 1)
    scale = stop_gradient(op, scale)
    halves = op.Concat(a, dy / scale, axis=-1), op.Concat(zeros, a, axis=-1)
    y = matrix_exp(op, op.Concat(*halves, axis=-2))
    return pad_or_crop(op, y, [0, size], [size, size]) * scale
