"""Logical and bitwise operators."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.checks import require

adopt(aten.bitwise_not, aten.logical_not)


def _bitwise(name: str) -> Any:
    def translate(op: Translator, a: Any, b: Any) -> Value:
        kind = "" if op.result_dtype == DataType.BOOL else "Bitwise"
        return op.emit(kind + name, *op.promote(a, b))

    return translate


translation(aten.bitwise_and, aten.logical_and)(_bitwise("And"))
translation(aten.bitwise_or, aten.logical_or)(_bitwise("Or"))
translation(aten.bitwise_xor, aten.logical_xor)(_bitwise("Xor"))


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
