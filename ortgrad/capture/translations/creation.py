"""Operators that create tensors, such as `zeros`, `full` and `arange`."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.sizes import Size
from ortgrad.ops.routing import stop_gradient


def _filled(op: Translator, fill: Any) -> Value:
    if isinstance(fill, bool | int | float) and op.result.shape:
        return op.full(op.result_sizes, fill, op.result_dtype)
    element = op.cast(op.value(fill, op.result_dtype), op.result_dtype)
    return op.Expand(element, op.result_sizes) if op.result.shape else element


@translation(
    aten.zeros, aten.zeros_like, aten.new_zeros, aten.empty, aten.empty_like, aten.new_empty,
    aten.empty_strided, aten.new_empty_strided, aten.empty_permuted,
)  # fmt: skip
def zeros(op: Translator, *_: Any) -> Value:
    return _filled(op, 0)


@translation(aten.ones, aten.ones_like, aten.new_ones)
def ones(op: Translator, *_: Any) -> Value:
    return _filled(op, 1)


@translation(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
def full(op: Translator, *args: Any) -> Value:
    return _filled(op, args[-1])


@translation(aten.arange)
def arange(op: Translator, *bounds: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    # PyTorch computes each element in the widest type. Range would accumulate rounding errors.
    wide = DataType.DOUBLE if op.result.dtype.is_floating_point else DataType.INT64
    counts = op.cast(op.arange(op.result_sizes[0]), wide)
    return counts * step + start


@translation(aten.linspace)
def linspace(op: Translator, start: Any, end: Any, steps: Size) -> Value:
    """Compute each half from its nearer end, so that both ends are exact."""
    if not op.result.dtype.is_floating_point:
        raise UnsupportedError("which integers PyTorch rounds its steps to depends on the device")
    start, end = (stop_gradient(op, op.cast(x, DataType.DOUBLE)) for x in op.promote(start, end))
    counts, last = op.cast(op.arange(steps), DataType.DOUBLE), op.cast_like(steps - 1, start)
    step = (end - start) / op.Max(last, 1)
    rising, falling = start + counts * step, (last - counts) * step
    return op.Where(op.LessOrEqual(counts, last / 2), rising, end - falling)


@translation(aten.eye)
def eye(op: Translator, *_: Any) -> Value:
    rows, columns = map(op.arange, op.result_sizes)
    return op.Equal(op.Unsqueeze(rows, [1]), columns)
