"""Products, linear recurrences and other scans along an axis. Running sums use CumSum."""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import DataType, Shape, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import repeat, scan
from ortgrad.graph.sizes import dim_of
from ortgrad.graph.values import INT64_MAX, dtype, rank
from ortgrad.ops.elementary import log_add_exp

_DISTANCES = [2**k for k in range(62)]


def parallel_scan(
    op: Builder, x: Value, axis: int, combine: Callable[[Builder, Value, Value], Value]
) -> Value:
    """Scan with an associative `combine(op, earlier, later)`, in log2(length) parallel steps."""
    length = op.size(x, axis)
    positions = op.arange(length)

    def step(op: Builder, distance: Value | int, state: Value) -> Value:
        origins = positions - distance
        earlier = op.like(op.Gather(state, op.Max(origins, 0), axis=axis), state)
        has_earlier = op.reshape(
            op.GreaterOrEqual(origins, 0), [length, *[1] * (rank(x) - axis - 1)]
        )
        return op.like(op.Where(has_earlier, combine(op, earlier, state), state), state)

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
    return parallel_scan(op, x, axis, lambda op, a, b: a * b)


@operator
def prod(op: Builder, x: Value, *, axis: int, whole: int) -> Value:
    """The product along an axis, which is kept. `whole` means `torch.prod` without a `dim`."""
    return op.ReduceProd(x, [axis])


@operator
def linear_scan(op: Builder, a: Value, b: Value, *, axis: int, reverse: int) -> Value:
    """`y[t] = a[t] * y[t - 1] + b[t]`, or with `reverse`, `y[t] = a[t + 1] * y[t + 1] + b[t]`."""
    order = [axis, *(other for other in range(rank(b)) if other != axis)]
    # a[0] is never used, so it is replaced by zero in case it is NaN.
    gates = pad_step(op, without_step(op, a, axis, first=True), axis, first=not reverse)
    series = [op.Transpose(x, perm=order) for x in (op.like(gates, b), b)]
    zeros = op.full(op.sizes(series[1])[1:], 0, dtype(b))

    def step(op: Builder, state: Value, a: Value, b: Value) -> list[Value]:
        return [a * state + b] * 2

    y = op.like(scan(op, [zeros], series, step, reverse=bool(reverse))[1], series[1])
    return op.Transpose(y, perm=[order.index(i) for i in range(rank(b))])


def without_step(op: Builder, x: Value, axis: int, *, first: bool) -> Value:
    """`x` without its first step along an axis, or without its last."""
    sizes = op.sizes(x)
    kept = op.Slice(x, [int(first)], [sizes[axis] - int(not first)], [axis])
    sizes[axis] -= 1
    kept.shape = Shape([dim_of(size) for size in sizes])
    return kept


def pad_step(op: Builder, x: Value, axis: int, *, first: bool) -> Value:
    """`x` with a step of zeros added at the start of an axis, or at the end."""
    return op.Pad(x, [1, 0] if first else [0, 1], None, [axis])


@operator
def log_cum_sum_exp(op: Builder, x: Value, *, axis: int, reverse: int) -> Value:
    def ordered(x: Value) -> Value:
        return op.Slice(x, [-1], [-INT64_MAX], [axis], [-1]) if reverse else x

    wide = ordered(op.cast(x, DataType.DOUBLE))
    return op.cast_like(ordered(parallel_scan(op, wide, axis, log_add_exp)), x)
