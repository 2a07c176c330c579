"""`one_hot` and `histc`."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import HALF, is_float
from ortgrad.ops.indexing import in_range, index_add


@translation(aten.one_hot.default)
def one_hot(op: Translator, x: Value, classes: Size) -> Value:
    if op.arguments[1] < 0:
        raise UnsupportedError("the number of classes depends on the data")
    x = require(op, x, in_range(op, x, classes), "classes from 0 to num_classes - 1")
    return op.Equal(op.Unsqueeze(x, [-1]), op.arange(classes))


@translation(aten.histc.default)
def histc(op: Translator, x: Value, bins: Size, low: Any, high: Any) -> Value:
    """Compute bins in PyTorch's order of operations, as rounding decides a value on an edge."""
    if op.needs_grad:
        raise UnsupportedError("its result requires a gradient, which PyTorch does not define")
    if x.dtype in HALF or (not is_float(x) and op.result.device.type == "cpu"):
        raise UnsupportedError(f"ortgrad does not count in {op.result.dtype}")
    x = op.reshape(x if is_float(x) else op.cast(x, DataType.DOUBLE), [op.numel(x)])
    if op.arguments[2] == op.arguments[3]:
        x = require(op, x, op.Less(op.Abs(x), math.inf), "finite values")
        low, high = op.ReduceMin(x), op.ReduceMax(x)
        margin = op.cast_like(op.Equal(low, high), x)
        low, high = low - margin, high + margin
    low, high = op.cast_like(low, x), op.cast_like(high, x)
    span = high - low
    span = require(op, span, op.And(op.Greater(span, 0), op.Less(span, math.inf)), "a finite range")
    inside = op.And(op.GreaterOrEqual(x, low), op.LessOrEqual(x, high))
    index = op.Where(inside, (x - low) * bins / span, 0)
    index = op.Min(op.cast(index, DataType.INT64), bins - 1)
    return index_add(op, op.cast(inside, DataType.INT64), index, [bins], 0)
