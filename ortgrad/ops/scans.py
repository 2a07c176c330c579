"""Scans other than sums."""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import repeat
from ortgrad.graph.values import INT64_MAX, rank
from ortgrad.ops.elementary import log_add_exp

_DISTANCES = [2**k for k in range(62)]


def running(
    op: Builder, x: Value, axis: int, combine: Callable[[Builder, Value, Value], Value]
) -> Value:
    """Scan with an associative `combine(op, earlier, later)`, in log(length) whole-tensor steps."""
    length = op.size(x, axis)
    positions = op.arange(length)

    def step(op: Builder, distance: Value | int, state: Value) -> Value:
        origins = op.Sub(positions, distance)
        earlier = op.like(op.Gather(state, op.Max(origins, 0), axis=axis), state)
        reaches = op.reshape(op.GreaterOrEqual(origins, 0), [length, *[1] * (rank(x) - axis - 1)])
        return op.like(op.Where(reaches, combine(op, earlier, state), state), state)

    if isinstance(length, int):
        for distance in _DISTANCES[: max(length - 1, 0).bit_length()]:
            x = step(op, distance, x)
        return x
    needed = op.cast(op.Less(_DISTANCES, op.value(length)), DataType.INT64)
    trips = op.ReduceSum(needed, keepdims=0)
    (y,) = repeat(op, trips, [x], lambda op, k, state: step(op, op.Gather(_DISTANCES, k), state))
    return op.like(y, x)


@operator
def running_product(op: Builder, x: Value, *, axis: int) -> Value:
    return running(op, x, axis, lambda op, a, b: op.Mul(a, b))


@operator
def prod(op: Builder, x: Value, *, axis: int, whole: int) -> Value:
    """The product along an axis, which is kept. `whole` says that no axis was named."""
    return op.ReduceProd(x, [axis])


@operator
def log_cum_sum_exp(op: Builder, x: Value, *, axis: int, reverse: int) -> Value:
    def ordered(x: Value) -> Value:
        return op.Slice(x, [-1], [-INT64_MAX], [axis], [-1]) if reverse else x

    wide = ordered(op.cast(x, DataType.DOUBLE))
    return op.cast_like(ordered(running(op, wide, axis, log_add_exp)), x)
