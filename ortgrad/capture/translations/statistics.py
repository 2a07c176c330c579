"""Variances, norms and distances."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from ortgrad.capture.translations.reductions import axes_of, extreme, reduce
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.sizes import product
from ortgrad.graph.values import rank
from ortgrad.graph.windows import with_shape
from ortgrad.ops.extrema import extremum
from ortgrad.ops.linear_solves import transposed
from ortgrad.ops.routing import (
    keep_where,
    requires_grad_like,
    stop_gradient,
    straight_through,
    with_slopes,
)


def _root(op: Translator, square: Value) -> Value:
    """A square root whose gradient at zero is zero."""
    return op.Sqrt(keep_where(op, square, op.Not(op.Equal(square, 0))))


@translation(aten.var_mean.correction)
def var_mean(op: Translator, x: Value, dims: Any, correction: Any, keepdim: bool) -> list[Value]:
    x, correction = op.promote(x, 1 if correction is None else correction)
    axes = axes_of(x, dims)
    count = op.cast_like(product([op.size(x, axis) for axis in axes]), x)

    def average(value: Value) -> Value:
        return (op.ReduceSum(value, axes) if axes else value) / count

    # A second pass corrects the mean's rounding error, so that equal elements have zero variance.
    rough = average(x)
    shifted = x - rough
    error = stop_gradient(op, average(shifted))
    centred = shifted - error
    squares = with_slopes(op, centred * centred, x, shifted * 2)
    freedom = op.Max(count - correction, 0)
    variance = reduce(op, "ReduceSum", squares, dims) / freedom
    return [variance, op.reshape(rough + error, op.result_sizes)]


@translation(aten.std_mean.correction)
def std_mean(op: Translator, *args: Any, **kwargs: Any) -> list[Value]:
    variance, mean = var_mean(op, *args, **kwargs)
    return [_root(op, variance), mean]


translation(aten.var.correction)(lambda op, *args, **kwargs: var_mean(op, *args, **kwargs)[0])
translation(aten.std.correction)(lambda op, *args, **kwargs: std_mean(op, *args, **kwargs)[0])


@translation(aten.linalg_vector_norm.default)
def vector_norm(op: Translator, x: Value, order: float, dims: Any, keepdim: bool) -> Value:
    y = _norm(op, x, order, dims)
    return requires_grad_like(op, stop_gradient(op, y), x) if order == 0 else y


def _norm(op: Translator, x: Value, order: float, dims: Any) -> Value:
    (x,) = op.promote(x)
    if order == 2 and rank(x):
        return reduce(op, "ReduceL2", x, dims)
    magnitude, nonzero = op.Abs(x), op.Not(op.Equal(x, 0))
    if math.isinf(order):
        return extreme(op, "Max" if order > 0 else "Min", magnitude, dims, nan_is_tie=True)
    if order == 0:
        ones = straight_through(op, op.cast_like(nonzero, x), op.Sign(x))
        return reduce(op, "ReduceSum", ones, dims)
    if order == 1 or all(op.size(x, axis) == 1 for axis in axes_of(x, dims)):
        return reduce(op, "ReduceSum", magnitude, dims)
    total = reduce(op, "ReduceSum", op.Pow(keep_where(op, magnitude, nonzero), order), dims)
    return op.Pow(keep_where(op, total, op.Not(op.Equal(total, 0))), 1 / order)


@decomposition(aten.norm.Scalar, aten.norm.ScalarOpt_dim)
def norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim)


@translation(aten.dist.default)
def dist(op: Translator, a: Value, b: Value, p: float) -> Value:
    a, b = op.promote(a, b)
    return vector_norm(op, a - b, p, None, False)


@decomposition(aten.renorm.default)
def renorm(x: Tensor, p: float, dim: int, limit: float) -> Tensor:
    others = [axis for axis in range(x.dim()) if axis != dim % x.dim()]
    norms = torch.linalg.vector_norm(x, p, others, keepdim=True)
    over = norms > limit
    return x * torch.where(over, limit / (torch.where(over, norms, 1) + 1e-7), 1)


@translation(aten._cdist_forward.default)
def cdist(op: Translator, a: Value, b: Value, p: float, compute_mode: Any) -> Value:
    differences = op.Unsqueeze(a, [-2]) - op.Unsqueeze(b, [-3])
    if not math.isinf(p):
        return _norm(op, differences, p, [-1])
    # Unlike in a norm, each of the largest differences gets the whole gradient.
    magnitude = op.Abs(differences)
    y = op.Max(extreme(op, "Max", magnitude, [-1], nan_is_tie=False), 0)
    largest = keep_where(op, magnitude, op.Equal(magnitude, op.Unsqueeze(y, [-1])))
    return straight_through(op, y, reduce(op, "ReduceSum", largest, [-1]))


@translation(aten._euclidean_dist.default)
def euclidean_dist(op: Translator, a: Value, b: Value) -> Value:
    a, b = op.promote(a, b)
    b = transposed(op, b)
    lengths = op.ReduceSumSquare(a, [-1]) + op.ReduceSumSquare(b, [-2])
    square = lengths - op.MatMul(a * 2, b)
    return op.Sqrt(keep_where(op, square, op.Not(op.LessOrEqual(square, 0))))


@translation(aten._pdist_forward.default)
def pairwise_distances(op: Translator, x: Value, p: float) -> Value:
    """For p = inf, each of the largest differences gets the whole gradient, unlike in a norm."""
    (x,), rows = op.promote(x), op.arange(op.size(x, 0))
    pairs = with_shape(op.NonZero(op.Less(op.Unsqueeze(rows, [1]), rows)), [2, *op.result_sizes])
    gaps = op.Abs(op.Sub(*(op.Gather(x, op.Gather(pairs, i)) for i in (0, 1))))
    if p == 2:
        return op.ReduceL2(gaps, [1], keepdims=0)
    if p in (0, 1):
        return op.ReduceSum(gaps if p else op.Sign(gaps), [1], keepdims=0)
    if math.isinf(p):
        y = extremum(op, gaps, kind="Max", axes=[1])
        ties = op.ReduceSum(keep_where(op, gaps, op.Equal(gaps, y)), [1])
        return op.Squeeze(straight_through(op, y, ties), [1])
    total = op.ReduceSum(op.Pow(op.Where(op.Equal(gaps, 0), 0, gaps), p), [1], keepdims=0)
    return op.Pow(op.Where(op.Equal(total, 0), 0, total), 1 / p)
