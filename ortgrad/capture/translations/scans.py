"""Running sums, products and extremes."""

from __future__ import annotations

import torch
from onnx_ir import DataType, Value

import ortgrad.capture.associative_scan  # noqa: F401
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import is_float, rank
from ortgrad.ops.elementary import is_nan
from ortgrad.ops.indexing import expand_along
from ortgrad.ops.routing import stop_gradient
from ortgrad.ops.scans import linear_scan, log_cum_sum_exp, parallel_scan, running_product


@translation(aten.cumsum.default)
def cumsum(op: Translator, x: Value, dim: int) -> Value:
    return op.CumSum(*op.promote(x), dim) if rank(x) else x


@translation(aten.cumprod.default)
def cumprod(op: Translator, x: Value, dim: int) -> Value:
    (x,) = op.promote(x)
    if rank(x) == 0 or op.size(x, dim) == 1:
        return x
    # The parallel scan multiplies runs of factors, which may overflow though no prefix does.
    wide = op.cast(x, DataType.DOUBLE) if is_float(x) else x
    return running_product(op, wide, axis=dim % rank(x))


@translation(aten.logcumsumexp.default)
def logcumsumexp(op: Translator, x: Value, dim: int) -> Value:
    (x,) = op.promote(x)
    return log_cum_sum_exp(op, x, axis=dim % rank(x), reverse=0) if rank(x) else x


@translation(torch.ops.ortgrad.linear_scan.default)
def linear_scan_(op: Translator, a: Value, b: Value, dim: int) -> Value:
    """Scan in the result's memory order. If time is the last axis, a unit axis is appended."""
    order = op.result.order()
    axis, last = order.index(dim), order[-1] == dim
    a, b = (op.Transpose(x, perm=order) for x in op.promote(a, b))
    a, b = (op.Unsqueeze(x, [-1]) if last else x for x in (a, b))
    y = linear_scan(op, a, b, axis=axis, reverse=0)
    y = op.Squeeze(y, [-1]) if last else y
    return op.Transpose(y, perm=[order.index(i) for i in range(len(order))])


def _running_extreme(op: Translator, x: Value, dim: int, at_least: str) -> list[Value]:
    """`cummax` or `cummin`. The latest of equal elements wins, and NaN wins over any number."""
    if rank(x) == 0:
        return [x, op.const(0, DataType.INT64)]
    axis, keys = dim % rank(x), stop_gradient(op, x)

    def combine(op: Builder, earlier: Value, later: Value) -> Value:
        old, new = (op.GatherElements(keys, index, axis=axis) for index in (earlier, later))
        return op.Where(op.Or(op.emit(at_least, new, old), is_nan(op, new)), later, earlier)

    index = parallel_scan(op, expand_along(op, op.arange(op.size(x, axis)), x, axis), axis, combine)
    return [op.GatherElements(x, index, axis=axis), index]


translation(aten.cummax.default)(lambda op, x, dim: _running_extreme(op, x, dim, "GreaterOrEqual"))
translation(aten.cummin.default)(lambda op, x, dim: _running_extreme(op, x, dim, "LessOrEqual"))
