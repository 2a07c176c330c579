"""`segment_reduce`, which reduces runs of adjacent elements."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.sizes import product
from ortgrad.graph.values import dtype, rank
from ortgrad.graph.windows import pad_or_crop
from ortgrad.ops.routing import divide_positive_grad, keep_where, straight_through

_STARTS = {"max": -math.inf, "min": math.inf, "sum": 0, "mean": 0, "prod": 1}


@translation(aten.segment_reduce.default)
def segment_reduce(
    op: Translator,
    x: Value,
    kind: str,
    lengths: Value | None,
    indices: None,
    offsets: Value | None,
    axis: int,
    unsafe: bool,
    initial: Any,
) -> Value:
    segments, axis = lengths or offsets, axis % rank(x)
    kind = {"amax": "max", "amin": "min"}.get(kind, kind)
    assert segments is not None
    if kind not in _STARTS or rank(segments) != axis + 1 or not segments.dtype.is_integer():  # type: ignore[union-attr]
        raise UnsupportedError("PyTorch refuses these arguments")
    sizes, count = op.sizes(x), op.result_sizes[axis]
    outer, length, inner = product(sizes[:axis]), sizes[axis], product(sizes[axis + 1 :])
    edges = op.reshape(op.cast(segments, DataType.INT64), [outer, op.size(segments, -1)])
    if lengths is not None:
        edges = op.CumSum(pad_or_crop(op, edges, [-1], [count + 1]), 1)
        if not unsafe:
            edges = require(op, edges, op.Equal(op.Gather(edges, count, axis=1), length))
    starts, ends = (pad_or_crop(op, edges, [i], [count]) for i in range(2))
    edges = require(op, edges, op.And(op.GreaterOrEqual(starts, 0), op.LessOrEqual(starts, ends)))
    # An element's slot is the number of edges at or before it. The first and last slots collect the
    # elements outside every segment.
    marks = op.full([outer, length + 1], 0, DataType.INT64)
    marks = op.ScatterElements(
        marks, edges, op.expand_like(op.const(1), edges), axis=1, reduction="add"
    )
    slots = op.CumSum(pad_or_crop(op, marks, [0], [length]), 1)
    x = op.reshape(op.promote(x)[0], [outer, length, inner])
    slots = op.expand_like(op.reshape(slots, [outer, length, 1]), x)

    def reduced(values: Value, start: float, how: str) -> Value:
        table = op.full([outer, count + 2, inner], start, dtype(values))
        return op.ScatterElements(table, slots, values, axis=1, reduction=how)

    start = _STARTS[kind] if initial is None else initial
    y = reduced(x, start, {"sum": "add", "mean": "add", "prod": "mul"}.get(kind, kind))
    if kind in ("max", "min"):
        x = require(op, x, op.Equal(x, x), "values that are not NaN")
        wins = op.Equal(x, op.GatherElements(y, slots, axis=1))
        ties = op.GatherElements(reduced(op.cast_like(wins, x), 0, "add"), slots, axis=1)
        winners = keep_where(op, divide_positive_grad(op, x, op.Max(ties, 1)), wins)
        y = straight_through(op, reduced(x, start, kind), reduced(winners, 0, "add"))
    y = pad_or_crop(op, y, [1, 0], [count, inner])
    if kind == "mean":
        segment_sizes = op.cast_like(op.Unsqueeze(ends - starts, [2]), y)
        y = y / op.Max(segment_sizes, 1)
        y = op.Where(op.Equal(segment_sizes, 0), math.nan, y) if initial is None else y
    return op.reshape(y, op.result_sizes)
