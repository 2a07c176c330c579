"""Logical and bitwise operators."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value

from ortgrad.capture.torchlib import adopt
from ortgrad.graph.checks import require
from ortgrad.capture.translations.shapes import replacing
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.ops.routing import keep_where, straight_through

adopt(aten.bitwise_not, aten.logical_not, aten.logical_and, aten.logical_or, aten.logical_xor)


def _bitwise(name: str) -> Any:
    def translate(op: Translator, a: Any, b: Any) -> Value:
        kind = "" if op.result_dtype == DataType.BOOL else "Bitwise"
        return op.emit(kind + name, *op.promote(a, b))

    return translate


translation(aten.bitwise_and)(_bitwise("And"))
translation(aten.bitwise_or)(_bitwise("Or"))
translation(aten.bitwise_xor)(_bitwise("Xor"))


def _as_factor(op: Translator, x: Any, count: Any) -> tuple[Value, Value]:
    """`x` and `2 ** count`. BitShift takes no signed integers, so a shift multiplies or divides."""
    x, count = (op.cast(v, DataType.INT64) for v in op.promote(x, count))
    powers = op.const([2**k for k in range(63)], DataType.INT64)
    return x, op.Gather(powers, require(op, count, op.GreaterOrEqual(count, 0)))


@translation(aten.bitwise_left_shift, aten.__lshift__)
def shift_left(op: Translator, x: Any, count: Any) -> Value:
    x, factor = _as_factor(op, x, count)
    return x * factor


@translation(aten.bitwise_right_shift, aten.__rshift__)
def shift_right(op: Translator, x: Any, count: Any) -> Value:
    x, factor = _as_factor(op, x, count)
    return (x - op.Mod(x, factor)) / factor


@translation(aten.nextafter.default)
def nextafter(op: Translator, x: Value, goal: Value) -> Value:
    """Add just over half a unit in the last place, and let rounding reach the next float."""
    if op.result_dtype not in (DataType.FLOAT, DataType.DOUBLE):
        raise UnsupportedError(f"ortgrad does not step through {op.result.dtype}")
    (x, goal), limits = op.promote(x, goal), torch.finfo(op.result.dtype)
    # Small numbers are scaled up first, so that the step does not underflow.
    scale = op.Where(op.Less(op.Abs(x), 1), op.cast_like(limits.eps**-2, x), 1)
    scaled = x * scale
    half_ulp = op.Abs(scaled) * (limits.eps / 2 * (1 + limits.eps))
    step = op.Max(half_ulp, scale * limits.eps * limits.tiny)
    y = (scaled + op.Where(op.Less(goal, x), -step, step)) / scale
    y = op.Where(op.Equal(op.Abs(x), math.inf), op.Sign(x) * limits.max, y)
    same = op.Equal(x, goal)
    y = op.Where(op.Or(same, op.IsNaN(goal)), goal, y)
    return replacing(op, straight_through(op, y, keep_where(op, x, op.Not(same))), goal)
