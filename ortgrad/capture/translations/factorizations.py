"""LU, QR and the matrix exponential, for small matrices.

A singular or nearly singular matrix fails the run, because rounding would decide its factors.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.translations.triangular import (
    MAX_ROWS,
    batched,
    is_empty,
    limit_size,
    require_diagonal_above,
    success_info,
    zero_results,
)
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.loops import repeat
from ortgrad.graph.values import dims, dtype, rank
from ortgrad.graph.windows import pad_or_crop, with_shape
from ortgrad.ops.factorizations import (
    factor_lu,
    factor_qr,
    matrix_exp,
    on_diagonal,
    solve_triangular,
    swapped_rows,
    triangle,
)
from ortgrad.ops.indexing import in_range
from ortgrad.ops.linear_solves import transposed

_MAX_ELEMENTS = 2**15


def _limit_work(op: Translator) -> None:
    a = op.arguments[0]
    limit_size(op, a)
    if min(a.shape[-2:]) > MAX_ROWS // 2 and a.numel() > _MAX_ELEMENTS:
        raise UnsupportedError("PyTorch is far quicker for so many matrices of this size")


def _require_nonsingular(op: Translator, y: Value, triangular: Value, a: Value) -> Value:
    """`y`, but the run fails if the diagonal of `triangular` is tiny compared with `a`."""
    floor = op.ReduceMax(op.Abs(a), [rank(a) - 2]) * (MAX_ROWS * float(dtype(a).eps))
    return require_diagonal_above(op, y, op.Abs(triangular), floor)


@translation(aten.linalg_lu_factor_ex.default)
def lu_factor(op: Translator, a: Value, pivot: bool, check_errors: bool) -> list[Value]:
    _limit_work(op)
    if not pivot:
        raise UnsupportedError("ortgrad always pivots")
    if is_empty(op):
        return zero_results(op, a)
    factors, _, pivots = factor_lu(op, a)
    factors = _require_nonsingular(op, factors, factors, a)
    pivots = pad_or_crop(op, op.Squeeze(pivots, [-1]), [0], [op.size_of(op.results[1].shape[-1])])
    pivots = require(op, pivots + 1, op.Equal(factors, factors))
    return [factors, pivots, success_info(op, factors)]


@decomposition(aten.linalg_lu.default)
def lu(a: Tensor, pivot: bool = True) -> Any:
    return torch.lu_unpack(*torch.linalg.lu_factor_ex(a, pivot=pivot)[:2])


def _permutation(op: Translator, pivots: Value, height: Any) -> Value:
    """The row permutation that LAPACK's pivots describe, as a column like FactorLu's."""
    *batch, count = op.sizes(pivots)
    pivots = op.cast(pivots, DataType.INT64) - 1
    pivots = require(op, pivots, in_range(op, pivots, height))
    rows = op.arange(height)

    def step(op: Any, k: Value, order: Value) -> Value:
        swap = swapped_rows(op, rows, k, op.Gather(pivots, op.Unsqueeze(k, [0]), axis=-1))
        return op.like(op.GatherElements(order, swap, axis=-1), order)

    start = with_shape(op.Expand(rows, [*batch, height]), [*batch, height])
    return op.reshape(repeat(op, op.value(count), [start], step)[0], [*batch, height, 1])


@translation(aten.lu_unpack.default)
def lu_unpack(op: Translator, factors: Value, pivots: Value, data: bool, permutation: bool) -> Any:
    results, height = zero_results(op, factors), op.size(factors, -2)
    results[0] = zero_results(op)[0]
    if permutation and not is_empty(op):
        order = transposed(op, _permutation(op, pivots, height))
        results[0] = op.Equal(op.Unsqueeze(op.arange(height), [1]), order)
    if data and 0 not in dims(factors):
        lower, upper = (pad_or_crop(op, factors, [0, 0], op.sizes(y)[-2:]) for y in results[1:])
        results[1] = op.Where(on_diagonal(op, lower), 1, triangle(op, lower, upper=False))
        results[2] = triangle(op, upper, upper=True)
    return results


@translation(aten.linalg_lu_solve.default)
def lu_solve(
    op: Translator, factors: Value, pivots: Value, b: Value, left: bool, adjoint: bool
) -> Value:
    limit_size(op, op.arguments[0], generated=True)
    if is_empty(op):
        return zero_results(op, factors, b)[0]
    b = require_diagonal_above(op, b if left else transposed(op, b), op.Abs(factors), 0)
    order = _permutation(op, pivots, op.size(factors, -1))
    factors, b = (batched(op, x, op.result_sizes[:-2]) for x in (factors, b))
    rows, axis, untransposed = op.expand_like(order, b), rank(b) - 2, left != adjoint
    x = op.like(op.GatherElements(b, rows, axis=axis), b) if untransposed else b
    for upper in (False, True):
        matrix = factors if untransposed else transposed(op, factors)
        x = solve_triangular(op, matrix, x, upper=upper, unit=upper != untransposed)
    x = x if untransposed else op.ScatterElements(op.zeros_like(x), rows, x, axis=axis)
    return x if left else transposed(op, x)


@translation(aten.linalg_qr.default)
def qr(op: Translator, a: Value, mode: str) -> list[Value]:
    _limit_work(op)
    height, width = op.arguments[0].shape[-2:]
    if (mode == "complete" and height > width) or (mode == "r" and op.needs_grad):
        raise UnsupportedError(f"PyTorch has no gradient for mode={mode!r} here")
    if 0 in dims(a):
        return zero_results(op, a)
    # A wide matrix has the same Q as its leading square block.
    square = a if height >= width else pad_or_crop(op, a, [0], [op.size(a, -2)])
    q, r = factor_qr(op, square)
    q, r = (_require_nonsingular(op, x, r, square) for x in (q, r))
    if height < width:
        rest = pad_or_crop(op, a, [op.size(a, -2)], [op.size(a, -1) - op.size(a, -2)])
        r = op.Concat(r, op.MatMul(transposed(op, q), rest), axis=-1)
    return [zero_results(op)[0] if mode == "r" else q, r]


@translation(aten.linalg_matrix_exp.default)
def exponential(op: Translator, a: Value) -> Value:
    """Repeated squaring magnifies rounding errors, so small matrices use float64."""
    if a.dtype not in (DataType.FLOAT, DataType.DOUBLE):
        raise UnsupportedError("its matrices must be float32 or float64")
    if is_empty(op):
        return zero_results(op, a)[0]
    a = require(op, a, op.Less(op.Abs(a), math.inf), "finite values")
    return matrix_exp(op, op.cast(a, DataType.DOUBLE) if op.result.shape[-1] <= MAX_ROWS else a)
