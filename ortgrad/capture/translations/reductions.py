"""Sums, products and extremes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.sizes import product
from ortgrad.graph.values import is_float, rank
from ortgrad.ops import scans
from ortgrad.ops.extrema import arg_extremum, extremum
from ortgrad.ops.routing import keep_where, with_slopes


def axes_of(x: Value, dims: int | list[int] | None) -> list[int]:
    """PyTorch's `dim` as a list of axes. None or [] means all, and a scalar accepts 0 and -1."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % rank(x) for dim in dims) if dims and rank(x) else list(range(rank(x)))


def reduce(op: Translator, op_type: str, x: Value, dims: int | list[int] | None) -> Value:
    axes = axes_of(x, dims)
    keepdims = len(op.result.shape) == rank(x)
    return op.emit(op_type, x, axes, keepdims=keepdims) if axes else x


def _by_scans(op: Translator, x: Value, dims: Any, start: int, scan: Callable[..., Value]) -> Value:
    """Reduce integers exactly, as the last element of a scan.

    The Reduce kernels of ONNX Runtime 1.32 compute in float64, so 2 ** 60 + 1 loses its last bit.
    """
    for axis in axes_of(x, dims):
        x = op.Gather(scan(op.Pad(x, [1, 0], start, [axis]), axis), [-1], axis=axis)
    return op.reshape(x, op.result_sizes)


@translation(aten.sum.default, aten.sum.dim_IntList)
def sum_(op: Translator, x: Value, dims: list[int] | None = None, keepdim: bool = False) -> Value:
    if x.dtype == op.result_dtype == DataType.INT64:
        return _by_scans(op, x, dims, 0, op.CumSum)
    return reduce(op, "ReduceSum", op.promote(x)[0], dims)


@translation(aten.mean.default, aten.mean.dim)
def mean(op: Translator, x: Value, dims: list[int] | None = None, keepdim: bool = False) -> Value:
    return sum_(op, x, dims) / product([op.size(x, axis) for axis in axes_of(x, dims)])


@translation(aten.prod.default, aten.prod.dim_int)
def prod(op: Translator, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    (x,) = op.promote(x)
    if is_float(x) and rank(x):
        x = op.reshape(x, [op.numel(x)]) if dim is None else x
        y = scans.prod(op, x, axis=(dim or 0) % rank(x), whole=dim is None)
        return op.reshape(y, op.result_sizes)
    if is_float(x):
        return x
    wide = op.cast(x, DataType.INT64)
    return _by_scans(op, wide, dim, 1, lambda x, i: scans.running_product(op, x, axis=i))


@translation(aten.any.default, aten.any.dim, aten.any.dims)
def any_(op: Translator, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    flags = op.cast(op.cast(x, DataType.BOOL), DataType.INT64)
    return op.Greater(flags if dims == [] else reduce(op, "ReduceSum", flags, dims), 0)


@translation(aten.all.default, aten.all.dim, aten.all.dims)
def all_(op: Translator, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    return op.Not(any_(op, op.Not(op.cast(x, DataType.BOOL)), dims))


def extreme(op: Translator, kind: str, x: Value, dims: Any, *, nan_is_tie: bool) -> Value:
    if not is_float(x) or rank(x) == 0:
        return reduce(op, f"Reduce{kind}", x, dims)
    y = extremum(op, x, kind=kind, axes=axes_of(x, dims), nan_is_tie=nan_is_tie)
    return op.reshape(y, op.result_sizes)


def _position(op: Translator, kind: str, x: Value, dim: int | None) -> tuple[Value, Value, int]:
    """The tensor that is searched, the extremum's index in it, and the axis."""
    if dim is None or rank(x) == 0:
        x, dim = op.reshape(x, [op.numel(x)]), 0
    axis = dim % rank(x)
    if is_float(x):
        return x, arg_extremum(op, x, kind=kind, axis=axis), axis
    return x, op.emit(f"Arg{kind}", x, axis=axis), axis


def _register_extremes(kind: str, plain: Any, over_axes: Any, position: Any) -> None:
    """`max()` and `amax` split the gradient among ties. `max(dim)` gives it all to one index."""

    @translation(plain.default)
    def of_all(op: Translator, x: Value) -> Value:
        return extreme(op, kind, x, None, nan_is_tie=True)

    @translation(over_axes.default)
    def of_axes(op: Translator, x: Value, dims: list[int], keepdim: bool) -> Value:
        return extreme(op, kind, x, dims, nan_is_tie=False)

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


@decomposition(aten.aminmax.default)
def aminmax(x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


@translation(aten.nansum.default)
def nansum(op: Translator, x: Value, dims: list[int] | None, keepdim: bool) -> Value:
    if is_float(x):
        not_nan = op.Equal(x, x)
        x = with_slopes(op, keep_where(op, x, not_nan), x, op.cast_like(not_nan, x))
    return sum_(op, x, dims)


@decomposition(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(x: torch.Tensor, dim: Any = None) -> torch.Tensor:
    return (x != 0).sum(dim)


@translation(aten.logsumexp.default)
def logsumexp(op: Translator, x: Value, dims: list[int], keepdim: bool) -> Value:
    return reduce(op, "ReduceLogSumExp", op.promote(x)[0], dims)


decomposition(aten._is_all_true.default)(torch.all)
decomposition(aten._is_any_true.default)(torch.any)
