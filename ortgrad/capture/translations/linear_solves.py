"""Inverses, determinants and linear systems of small matrices, computed in float64.

A singular or nearly singular matrix fails the run, so that PyTorch decides the result or the error.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.translations.triangular import MAX_ROWS, success_info
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.values import dtype, rank
from ortgrad.ops.linear_solves import eliminate, identity_like, transposed
from ortgrad.ops.routing import stop_gradient, straight_through


def _eliminate(op: Translator, a: Value, b: Value) -> list[Value]:
    if op.arguments[0].shape[-1] > MAX_ROWS:
        raise UnsupportedError(f"PyTorch is far quicker for a matrix of over {MAX_ROWS} rows")
    noise = MAX_ROWS * float(dtype(a).eps)
    a, b = (op.cast(x, DataType.DOUBLE) for x in (a, b))
    solution, log_abs_det, pivots = eliminate(op, a, b)
    pivots = stop_gradient(op, pivots)
    floor = op.ReduceMax(op.Abs(a), [rank(a) - 2]) * noise
    nonsingular = op.Greater(op.Abs(transposed(op, pivots)), floor)
    return [require(op, result, nonsingular) for result in (solution, log_abs_det, pivots)]


def _solve(op: Translator, a: Value, b: Value, left: bool) -> Value:
    """Solve `a @ x = b` if `left`, or else `x @ a = b`. `b` may be a batch of vectors."""
    b = op.Expand(b, op.result_sizes)
    b = op.Unsqueeze(b, [-1 if left else -2]) if rank(b) < rank(a) else b
    a = op.Expand(a, [*op.sizes(b)[:-2], *op.sizes(a)[-2:]])
    if left:
        return op.reshape(_eliminate(op, a, b)[0], op.result_sizes)
    x = _eliminate(op, transposed(op, a), transposed(op, b))[0]
    return op.reshape(transposed(op, x), op.result_sizes)


@translation(aten.linalg_inv_ex.default)
def inverse(op: Translator, a: Value, check_errors: bool) -> list[Value]:
    y = _eliminate(op, a, identity_like(op, a))[0]
    return [y, success_info(op, y)]


@decomposition(aten._linalg_check_errors.default)
def check_errors(info: Tensor, name: str, is_matrix: bool) -> None:
    """Do nothing: a translated operator reports no error, and any other has already fallen back."""


@translation(aten.linalg_solve.default)
def solve(op: Translator, a: Value, b: Value, left: bool) -> Value:
    op.may_raise.append(y := _solve(op, a, b, left))
    return y


@translation(aten.linalg_solve_ex.default)
def solve_with_info(op: Translator, a: Value, b: Value, left: bool, check_errors: bool) -> Any:
    y = _solve(op, a, b, left)
    return [y, success_info(op, y)]


def _determinant(op: Translator, a: Value) -> tuple[Value, Value]:
    """The pivots, and the logarithm of the determinant's absolute value."""
    _, log_abs_det, pivots = _eliminate(op, a, op.full([*op.sizes(a)[:-1], 0], 0, dtype(a)))
    return op.reshape(pivots, op.sizes(a)[:-1]), op.reshape(log_abs_det, op.result_sizes)


def _product(op: Translator, x: Value) -> Value:
    return op.ReduceProd(x, [rank(x) - 1], keepdims=0)


@translation(aten.linalg_det.default)
def det(op: Translator, a: Value) -> Value:
    pivots, log_abs_det = _determinant(op, a)
    proxy = _product(op, op.Sign(pivots)) * op.Exp(log_abs_det)
    return straight_through(op, _product(op, pivots), proxy)


@translation(aten.linalg_slogdet.default)
def slogdet(op: Translator, a: Value) -> list[Value]:
    pivots, log_abs_det = _determinant(op, a)
    return [straight_through(op, _product(op, op.Sign(pivots)), op.Sign(log_abs_det)), log_abs_det]


@decomposition(aten.logdet.default)
def logdet(a: Tensor) -> Tensor:
    sign, log_abs_det = torch.linalg.slogdet(a)
    return torch.where(sign == -1, math.nan, log_abs_det)
