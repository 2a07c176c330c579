"""Maxima and minima that propagate NaN, as PyTorch's do.

ReduceMax and ArgMax in ONNX Runtime 1.32 skip the NaN in [1, NaN, 2].
"""

from __future__ import annotations

import math

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator


def _nan_flags(op: Builder, x: Value) -> Value:
    return op.cast(op.IsNaN(x), DataType.FLOAT)


@operator
def extremum(op: Builder, x: Value, *, kind: str, axes: list[int], nan_is_tie: int = 0) -> Value:
    """Reduce by `kind`, "Max" or "Min", keeping the axes.

    Where the result is NaN, `nan_is_tie` splits its gradient among the NaN inputs. Without that
    flag, the gradient is NaN.
    """
    has_nan = op.Greater(op.ReduceMax(_nan_flags(op, x), axes), 0)
    return op.Where(has_nan, math.nan, op.emit(f"Reduce{kind}", x, axes))


@operator
def arg_extremum(op: Builder, x: Value, *, kind: str, axis: int) -> Value:
    """The first position of the "Max" or "Min", keeping the axis."""
    flags = _nan_flags(op, x)
    has_nan = op.Greater(op.ReduceMax(flags, [axis]), 0)
    return op.Where(has_nan, op.ArgMax(flags, axis=axis), op.emit(f"Arg{kind}", x, axis=axis))
