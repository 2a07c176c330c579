"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.operators.extrema import arg_extremum, extremum
from ortgrad.graph.sizes import product
from ortgrad.graph.values import is_float, rank


def axes_of(x: Value, dims: int | list[int] | None) -> list[int]:
    """PyTorch's `dim` argument, where nothing means every axis and a scalar accepts 0 and -1."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % rank(x) for dim in dims) if dims and rank(x) else list(range(rank(x)))


def reduce(op: Translator, op_type: str, x: Value, dims: int | list[int] | None) -> Value:
    axes = axes_of(x, dims)
    keepdims = len(op.result.shape) == rank(x)
    return op.emit(op_type, x, axes, keepdims=keepdims) if axes else x


@translation(aten.sum.default, aten.sum.dim_IntList)
def sum_(op: Translator, x: Value, dims: list[int] | None = None, keepdim: bool = False) -> Value:
    return reduce(op, "ReduceSum", *op.promote(x), dims)


@translation(aten.mean.default, aten.mean.dim)
def mean(op: Translator, x: Value, dims: list[int] | None = None, keepdim: bool = False) -> Value:
    return op.Div(sum_(op, x, dims), product([op.size(x, axis) for axis in axes_of(x, dims)]))


@translation(aten.prod.default, aten.prod.dim_int)
def prod(op: Translator, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return reduce(op, "ReduceProd", *op.promote(x), dim)


@translation(aten.any.default, aten.any.dim, aten.any.dims)
def any_(op: Translator, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    flags = op.cast(op.cast(x, DataType.BOOL), DataType.INT64)
    return op.Greater(flags if dims == [] else reduce(op, "ReduceSum", flags, dims), 0)


@translation(aten.all.default, aten.all.dim, aten.all.dims)
def all_(op: Translator, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    return op.Not(any_(op, op.Not(op.cast(x, DataType.BOOL)), dims))


def _extreme(op: Translator, kind: str, x: Value, dims: Any, *, nan_is_tie: bool) -> Value:
    if not is_float(x) or rank(x) == 0:
        return reduce(op, f"Reduce{kind}", x, dims)
    y = extremum(op, x, kind=kind, axes=axes_of(x, dims), nan_is_tie=nan_is_tie)
    return op.reshape(y, op.result_sizes)


def _position(op: Translator, kind: str, x: Value, dim: int | None) -> tuple[Value, Value, int]:
    """The tensor that is searched, the winner's position in it, and the axis."""
    if dim is None or rank(x) == 0:
        x, dim = op.reshape(x, [op.numel(x)]), 0
    axis = dim % rank(x)
    if is_float(x):
        return x, arg_extremum(op, x, kind=kind, axis=axis), axis
    return x, op.emit(f"Arg{kind}", x, axis=axis), axis


def _register_extremes(kind: str, plain: Any, over_axes: Any, position: Any) -> None:
    """At ties, `max()` and `amax` share the gradient, and `max(dim)` gives it to its index."""

    @translation(plain.default)
    def of_all(op: Translator, x: Value) -> Value:
        return _extreme(op, kind, x, None, nan_is_tie=True)

    @translation(over_axes.default)
    def of_axes(op: Translator, x: Value, dims: list[int], keepdim: bool) -> Value:
        return _extreme(op, kind, x, dims, nan_is_tie=False)

    @translation(plain.dim)
    def with_index(op: Translator, x: Value, dim: int, keepdim: bool) -> list[Value]:
        x, index, axis = _position(op, kind, x, dim)
        results = op.GatherElements(x, index, axis=axis), index
        return [op.reshape(result, op.result_sizes) for result in results]

    @translation(position.default)
    def only_index(op: Translator, x: Value, dim: int | None, keepdim: bool) -> Value:
        return op.reshape(_position(op, kind, x, dim)[1], op.result_sizes)


_register_extremes("Max", aten.max, aten.amax, aten.argmax)
_register_extremes("Min", aten.min, aten.amin, aten.argmin)


@translation(aten.cumsum.default)
def cumsum(op: Translator, x: Value, dim: int) -> Value:
    return op.CumSum(*op.promote(x), dim) if rank(x) else x


@translation(aten.logsumexp.default)
def logsumexp(op: Translator, x: Value, dims: list[int], keepdim: bool) -> Value:
    return reduce(op, "ReduceLogSumExp", *op.promote(x), dims)


@decomposition(aten.var.correction)
def var(x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(dim, keepdim=True)
    count = math.prod(x.shape[axis] for axis in dim) if dim and x.dim() else x.numel()
    freedom = torch.sym_max(count - (1 if correction is None else correction), 0)
    return ((centred * centred).sum(dim, keepdim) / freedom).to(x.dtype)


@decomposition(aten.std.correction)
def std(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    variance = var(x, *args, **kwargs)
    return variance.masked_fill(variance == 0, 0).sqrt()  # A constant input has no gradient.


@translation(aten.linalg_vector_norm.default)
def vector_norm(op: Translator, x: Value, order: float, dims: Any, keepdim: bool) -> Value:
    (x,) = op.promote(x)
    if order == 2 and rank(x):
        return reduce(op, "ReduceL2", x, dims)
    size = op.Abs(x)
    if math.isinf(order):
        return _extreme(op, "Max" if order > 0 else "Min", size, dims, nan_is_tie=True)
    if order in (0, 1) or rank(x) == 0:
        return reduce(op, "ReduceSum", size if order else op.Sign(size), dims)
    total = reduce(op, "ReduceSum", op.Pow(op.Where(op.Equal(x, 0), 0, size), order), dims)
    return op.Pow(op.Where(op.Equal(total, 0), 0, total), 1 / order)
