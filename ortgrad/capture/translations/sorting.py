"""Sorting, and selecting elements by rank.

NaN sorts above infinity. Equal elements keep their order, which PyTorch's `topk`, `kthvalue` and
`mode` do not promise. So for ties those may return a different index from eager's, and the gradient
goes to that index.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translations.shapes import with_zero_gradient
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.checks import require
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import dims, is_float, rank
from ortgrad.ops.elementary import is_nan
from ortgrad.ops.indexing import expand_along
from ortgrad.ops.routing import keep_where, stop_gradient, straight_through
from ortgrad.ops.scans import parallel_scan


def _with_axis(op: Translator, x: Value, dim: int) -> tuple[Value, int]:
    """`x` with at least one axis, and `dim` as a non-negative axis."""
    return (x, dim % rank(x)) if rank(x) else (op.reshape(x, [1]), 0)


def _argsort(op: Translator, x: Value, axis: int, count: Size, descending: bool = False) -> Value:
    """The positions of the first `count` elements in sorted order."""

    def first(keys: Value, count: Size) -> Value:
        index = op.TopK(keys, [count], axis=axis, largest=descending, _outputs=2)[1]
        return op.reshape(index, [count if i == axis else n for i, n in enumerate(op.sizes(x))])

    if not is_float(x):
        return first(x, count)
    # TopK in ONNX Runtime 1.22 misplaces NaN, so NaN becomes infinity. Real infinities become
    # 1e300, or for float64 a second stable sort separates them from the NaNs.
    nan, keys = op.IsNaN(x), op.cast(stop_gradient(op, x), DataType.DOUBLE)
    if x.dtype != DataType.DOUBLE:
        return first(op.Where(nan, math.inf, op.Min(keys, 1e300)), count)
    rough = first(op.Where(nan, math.inf, keys), op.size(x, axis))
    flags = op.GatherElements(op.cast(nan, DataType.INT64), rough, axis=axis)
    return op.GatherElements(rough, first(flags, count), axis=axis)


def _picked(op: Translator, x: Value, index: Value, axis: int) -> list[Value]:
    results = op.GatherElements(x, index, axis=axis), index
    return [op.reshape(result, op.result_sizes) for result in results]


@translation(aten.sort.default, aten.sort.stable)
def sort(op: Translator, x: Value, dim: int, descending: bool, stable: Any = None) -> list[Value]:
    x, axis = _with_axis(op, x, dim)
    return _picked(op, x, _argsort(op, x, axis, op.size(x, axis), descending), axis)


@translation(aten.topk.default)
def topk(op: Translator, x: Value, k: Size, dim: int, largest: bool, _: bool) -> list[Value]:
    count = k if rank(x) else 1
    x, axis = _with_axis(op, x, dim)
    return _picked(op, x, _argsort(op, x, axis, count, largest), axis)


@translation(aten.kthvalue.default)
def kthvalue(op: Translator, x: Value, k: Size, dim: int, keepdim: bool) -> list[Value]:
    x, axis = _with_axis(op, x, dim)
    return _picked(op, x, op.Gather(_argsort(op, x, axis, k), [-1], axis=axis), axis)


def _median_index(op: Translator, x: Value, axis: int, skips_nan: bool) -> Value:
    """The index of the lower median, or of the first NaN if there is one and not `skips_nan`."""
    length = op.size(x, axis)
    valid_count = op.ReduceSum(op.cast(op.Equal(x, x), DataType.INT64), [axis])
    if skips_nan:
        position = (op.Where(op.Equal(valid_count, 0), length, valid_count) - 1) / 2
    else:
        position = op.Where(op.Equal(valid_count, length), (length - 1) // 2, valid_count)
    return op.GatherElements(_argsort(op, x, axis, length), position, axis=axis)


def _register_median(packet: Any, skips_nan: bool) -> None:
    @translation(packet.dim)
    def with_index(op: Translator, x: Value, dim: int, keepdim: bool) -> list[Value]:
        x, axis = _with_axis(op, x, dim)
        return _picked(op, x, _median_index(op, x, axis, skips_nan), axis)

    @translation(packet.default)
    def of_all(op: Translator, x: Value) -> Value:
        """Ties split the gradient."""
        if 0 in dims(x):
            return with_zero_gradient(op, op.const(math.nan, op.result_dtype), x)
        x = op.reshape(op.promote(x)[0], [op.numel(x)])
        y = _picked(op, x, _median_index(op, x, 0, skips_nan), 0)[0]
        if not is_float(x):
            return y
        ties = op.Or(op.Equal(x, y), op.And(is_nan(op, x), is_nan(op, y)))
        total = op.ReduceSum(keep_where(op, x, ties), keepdims=0)
        return straight_through(op, y, total / op.ReduceSum(op.cast_like(ties, x), keepdims=0))


_register_median(aten.median, skips_nan=False)
_register_median(aten.nanmedian, skips_nan=True)


@translation(aten.mode.default)
def mode(op: Translator, x: Value, dim: int, keepdim: bool) -> list[Value]:
    """The last element of the first longest run in sorted order."""
    x, axis = _with_axis(op, x, dim)
    length = op.size(x, axis)
    positions = op.arange(length)
    # A NaN disturbs the sort inside PyTorch's `mode`, so that case is left to PyTorch.
    order = require(op, _argsort(op, x, axis, length), op.Equal(x, x))
    ranked = op.GatherElements(x, order, axis=axis)
    repeats = op.Equal(ranked, op.Gather(ranked, op.Max(positions - 1, 0), axis=axis))
    all_positions = expand_along(op, positions, x, axis)
    starts = parallel_scan(
        op, op.Where(repeats, 0, all_positions), axis, lambda op, a, b: op.Max(a, b)
    )
    end = op.ArgMax(all_positions - starts, axis=axis)
    return _picked(op, x, op.GatherElements(order, end, axis=axis), axis)
