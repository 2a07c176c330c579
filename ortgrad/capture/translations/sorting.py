"""Sorting, and picking elements by rank.

NaN ranks above infinity. Equal elements keep their order, which PyTorch's `topk`, `kthvalue` and
`mode` do not promise: among those, the index may differ from eager's, and the gradient follows it.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translations.indexing import require
from ortgrad.capture.translations.shapes import replacing
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import dims, is_float, rank
from ortgrad.ops.elementary import is_nan
from ortgrad.ops.indexing import along
from ortgrad.ops.routing import keep_where, stop_gradient, straight_through
from ortgrad.ops.scans import running


def _line(op: Translator, x: Value, dim: int) -> tuple[Value, int]:
    return (x, dim % rank(x)) if rank(x) else (op.reshape(x, [1]), 0)


def _order(op: Translator, x: Value, axis: int, count: Size, descending: bool = False) -> Value:
    """The positions of the first `count` elements in sorted order."""

    def first(keys: Value, count: Size) -> Value:
        index = op.TopK(keys, [count], axis=axis, largest=descending, _outputs=2)[1]
        return op.reshape(index, [count if i == axis else n for i, n in enumerate(op.sizes(x))])

    if not is_float(x):
        return first(x, count)
    # TopK cannot order NaN, so it becomes infinity, and infinity must make room.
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
    x, axis = _line(op, x, dim)
    return _picked(op, x, _order(op, x, axis, op.size(x, axis), descending), axis)


@translation(aten.topk.default)
def topk(op: Translator, x: Value, k: Size, dim: int, largest: bool, _: bool) -> list[Value]:
    count = k if rank(x) else 1
    x, axis = _line(op, x, dim)
    return _picked(op, x, _order(op, x, axis, count, largest), axis)


@translation(aten.kthvalue.default)
def kthvalue(op: Translator, x: Value, k: Size, dim: int, keepdim: bool) -> list[Value]:
    x, axis = _line(op, x, dim)
    return _picked(op, x, op.Gather(_order(op, x, axis, k), [-1], axis=axis), axis)


def _middle(op: Translator, x: Value, axis: int, skips_nan: bool) -> Value:
    """The position of the lower median. Unless they are skipped, the first NaN takes its place."""
    length = op.size(x, axis)
    numbers = op.ReduceSum(op.cast(op.Equal(x, x), DataType.INT64), [axis])
    if skips_nan:
        place = (op.Where(op.Equal(numbers, 0), length, numbers) - 1) / 2
    else:
        place = op.Where(op.Equal(numbers, length), (length - 1) // 2, numbers)
    return op.GatherElements(_order(op, x, axis, length), place, axis=axis)


def _register_median(packet: Any, skips_nan: bool) -> None:
    @translation(packet.dim)
    def with_index(op: Translator, x: Value, dim: int, keepdim: bool) -> list[Value]:
        x, axis = _line(op, x, dim)
        return _picked(op, x, _middle(op, x, axis, skips_nan), axis)

    @translation(packet.default)
    def of_all(op: Translator, x: Value) -> Value:
        """Ties share the gradient."""
        if 0 in dims(x):
            return replacing(op, op.const(math.nan, op.result_dtype), x)
        x = op.reshape(op.promote(x)[0], [op.numel(x)])
        y = _picked(op, x, _middle(op, x, 0, skips_nan), 0)[0]
        if not is_float(x):
            return y
        ties = op.Or(op.Equal(x, y), op.And(is_nan(op, x), is_nan(op, y)))
        total = op.ReduceSum(keep_where(op, x, ties), keepdims=0)
        return straight_through(op, y, total / op.ReduceSum(op.cast_like(ties, x), keepdims=0))


_register_median(aten.median, skips_nan=False)
_register_median(aten.nanmedian, skips_nan=True)


@translation(aten.mode.default)
def mode(op: Translator, x: Value, dim: int, keepdim: bool) -> list[Value]:
    """The last element of the first of the longest runs."""
    x, axis = _line(op, x, dim)
    length = op.size(x, axis)
    positions = op.arange(length)
    order = require(op, _order(op, x, axis, length), op.Equal(x, x))  # NaN upsets PyTorch's sort.
    ranked = op.GatherElements(x, order, axis=axis)
    repeats = op.Equal(ranked, op.Gather(ranked, op.Max(positions - 1, 0), axis=axis))
    places = along(op, positions, x, axis)
    starts = running(op, op.Where(repeats, 0, places), axis, lambda op, a, b: op.Max(a, b))
    end = op.ArgMax(places - starts, axis=axis)
    return _picked(op, x, op.GatherElements(order, end, axis=axis), axis)
