"""Triangular systems, Cholesky factors, and products of Householder reflections.

A matrix that is singular, or not positive definite, fails the run, so that PyTorch decides the
result or the error.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.library_calls import Family, is_offered
from ortgrad.capture.translations.shapes import with_zero_gradient
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.windows import with_shape
from ortgrad.ops.factorizations import cholesky, cholesky_solve, on_diagonal, solve_triangular
from ortgrad.ops.linear_solves import identity_like, transposed

# The operators' bodies pass over the whole matrix once per row, so LAPACK is far faster beyond this
# many rows. Generated kernels keep up for longer.
MAX_ROWS, _MAX_ROWS_GENERATED = 32, 256


def limit_size(op: Translator, matrix: Tensor, *, generated: bool = False) -> None:
    """Refuse a matrix that is too large, or whose type PyTorch refuses.

    `generated` means that the operator has a generated kernel, or can call a GPU library.
    """
    max_rows = _MAX_ROWS_GENERATED if generated and matrix.device.type == "cpu" else MAX_ROWS
    in_library = generated and matrix.dtype in (torch.float32, torch.float64)
    in_library = in_library and is_offered(Family.TRIANGLES, matrix.dtype, matrix.device)
    if not in_library and any(size > max_rows for size in matrix.shape[-2:]):
        raise UnsupportedError(f"PyTorch is far quicker for a matrix of over {max_rows} rows")
    types = {x.dtype for x in op.arguments if isinstance(x, Tensor) and x.is_floating_point()}
    if types != {matrix.dtype} or matrix.dtype not in (torch.float32, torch.float64):
        raise UnsupportedError("its matrices must all be float32, or all float64")


def zero_results(op: Translator, *operands: Value) -> list[Value]:
    """Zeros in the shape of each result. The operands get gradients of zeros from them."""
    results = []
    for layout in op.results:
        kind = op.result_dtype if layout.dtype.is_floating_point else DataType.INT32
        y = op.full([op.size_of(size) for size in layout.shape], 0, kind)
        for x in operands:
            y = with_zero_gradient(op, y, x)
        results.append(y)
    return results


def success_info(op: Translator, y: Value) -> Value:
    """An operator's `info` result, which is zero. It depends on `y`, so that `y`'s checks run."""
    op.may_raise.append(y)
    return require(op, zero_results(op)[-1], op.Equal(y, y))


def is_empty(op: Translator) -> bool:
    return 0 in op.dims_of(op.result)


def batched(op: Translator, x: Value, batch: Any) -> Value:
    sizes = [*batch, *op.sizes(x)[-2:]]
    return with_shape(op.Expand(x, sizes), sizes)


def require_diagonal_above(op: Translator, y: Value, magnitudes: Value, floor: Any) -> Value:
    """`y`, but the run fails unless the diagonal of `magnitudes` is finite and above `floor`."""
    valid = op.And(op.Greater(magnitudes, floor), op.Less(magnitudes, math.inf))
    return require(op, y, op.Or(valid, op.Not(on_diagonal(op, magnitudes))))


def _transposed_if(op: Translator, x: Value, condition: bool) -> Value:
    return transposed(op, x) if condition else x


@translation(aten.linalg_solve_triangular.default)
def solve(
    op: Translator, a: Value, b: Value, upper: bool, left: bool, unitriangular: bool
) -> Value:
    limit_size(op, op.arguments[0], generated=True)
    if is_empty(op):
        return zero_results(op, a, b)[0]
    matrix, b = (_transposed_if(op, batched(op, x, op.result_sizes[:-2]), not left) for x in (a, b))
    b = b if unitriangular else require_diagonal_above(op, b, op.Abs(a), 0)
    x = solve_triangular(op, matrix, b, upper=upper == left, unit=unitriangular)
    return _transposed_if(op, x, not left)


@decomposition(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    settings = {"upper": upper != transpose, "unitriangular": unitriangular}
    x = torch.linalg.solve_triangular(a.mT if transpose else a, b, **settings)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@translation(aten.linalg_cholesky_ex.default)
def cholesky_with_info(op: Translator, a: Value, upper: bool, check_errors: bool = False) -> Any:
    limit_size(op, op.arguments[0], generated=True)
    if is_empty(op):
        return zero_results(op, a)
    factor = cholesky(op, _transposed_if(op, a, not upper))
    # For a barely positive definite matrix, rounding decides whether LAPACK succeeds.
    floor = op.Abs(a) * (2 * float(op.result_dtype.eps))
    factor = require_diagonal_above(op, factor, factor * factor, floor)
    return [_transposed_if(op, factor, not upper), success_info(op, factor)][: len(op.results)]


if hasattr(aten, "cholesky"):  # PyTorch 2.14 has removed it.
    translation(aten.cholesky.default)(cholesky_with_info)


@translation(aten.cholesky_solve.default)
def solve_with_factor(op: Translator, b: Value, factor: Value, upper: bool) -> Value:
    limit_size(op, op.arguments[-2], generated=True)
    if is_empty(op):
        return zero_results(op, b, factor)[0]
    b = require_diagonal_above(op, b, op.Abs(factor), 0)
    operands = _transposed_if(op, factor, not upper), b
    return cholesky_solve(op, *(batched(op, x, op.result_sizes[:-2]) for x in operands))


@translation(aten.cholesky_inverse.default)
def invert_with_factor(op: Translator, factor: Value, upper: bool) -> Value:
    return solve_with_factor(op, identity_like(op, factor), factor, upper)


def _reflections(a: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    """`v` and `w` such that the reflections' product is `I - v @ w`, in float64."""
    count, tau = tau.shape[-1], tau.double().unsqueeze(-1)
    if not tau.numel():
        # With no reflections, both gradients are None in PyTorch, as they are for a norm of order
        # 0.
        zero = torch.linalg.vector_norm(a[..., :count], 0) + torch.linalg.vector_norm(tau, 0)
        a, tau = a.detach() + zero, tau.detach()
    eye = torch.eye(a.shape[-2], count, dtype=tau.dtype, device=a.device)
    v = a[..., :count].double().tril(-1) + eye
    scaled = tau * v.mT
    return v, torch.linalg.solve_triangular(scaled @ v, scaled, upper=True, unitriangular=True)


def _same_full_precision(*tensors: Tensor) -> bool:
    return {x.dtype for x in tensors} in ({torch.float32}, {torch.float64})


@decomposition(aten.linalg_householder_product.default)
def householder_product(a: Tensor, tau: Tensor) -> Any:
    if not _same_full_precision(a, tau):
        return NotImplemented
    v, w = _reflections(a, tau)
    eye = torch.eye(*a.shape[-2:], dtype=v.dtype, device=a.device)
    return eye - v @ w[..., : a.shape[-1]]


@decomposition(aten.ormqr.default)
def ormqr(a: Tensor, tau: Tensor, c: Tensor, left: bool = True, transpose: bool = False) -> Any:
    if not _same_full_precision(a, tau, c):
        return NotImplemented
    (v, w), c = _reflections(a, tau), c.double()
    v, w = (w.mT, v.mT) if transpose else (v, w)
    return c - (v @ (w @ c) if left else c @ v @ w)
