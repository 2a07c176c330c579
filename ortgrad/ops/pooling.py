"""Max pooling with PyTorch's rule: a window's last NaN wins, or else its first largest element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple, operator
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import is_float, rank
from ortgrad.graph.windows import Window, with_shape
from ortgrad.ops.blocked_sums import unblocked_square_sum


def argmax_among(op: Builder, flat: Value, candidates: Value, axis: int) -> Value:
    """The winning position in `flat` among the positions along one axis of `candidates`."""
    values = op.Gather(flat, candidates)
    ties = op.Equal(values, op.ReduceMax(values, [axis]))
    first = op.ReduceMin(op.Where(ties, candidates, op.size(flat, 0)), [axis], keepdims=0)
    nan = op.ReduceMax(op.Where(op.Equal(values, values), -1, candidates), [axis], keepdims=0)
    return op.Where(op.Less(nan, 0), first, nan)


def max_over_windows(op: Builder, x: Value, windows: Sequence[Value]) -> tuple[Value, Value]:
    """The maxima and their flat positions.

    `windows` has a [count, taps] table for each pooled axis, with the positions that each window
    reads.
    """
    flat = op.reshape(x, [op.numel(x)])
    indices = op.reshape(op.arange(op.numel(x)), op.sizes(x))
    for axis, positions in enumerate(windows, rank(x) - len(windows)):
        indices = argmax_among(op, flat, op.Gather(indices, positions, axis=axis), axis + 1)
    return op.Gather(flat, indices), indices


@operator
def window_max(
    op: Builder,
    x: Value,
    *,
    kernel: list[Any],
    strides: list[int],
    dilations: list[int],
    pads: list[Any],
    indices: int = 0,
) -> tuple[Value, ...]:
    """MaxPool, with its indices if `indices` is set.

    MaxPool in ONNX Runtime 1.22 and 1.32 can skip a NaN, and turns -inf into the lowest finite
    value. So it runs only on inputs whose sum of squares is finite.
    """
    window, outputs = Window(kernel, strides, dilations, pads), 1 + indices
    extents = window.covered([1] * len(kernel))
    axes = zip(op.sizes(x)[2:], window.before, window.after, extents, strides, strict=True)
    counts = [(n + before + after - extent) // step + 1 for n, before, after, extent, step in axes]
    if not is_float(x) or any(pad >= k for pad, k in zip(pads, kernel * 2, strict=True)):
        results = exact_pool(op, x, window, counts)[:outputs]
    else:
        stock, exact = op.subgraph(), op.subgraph()
        pooled = stock.MaxPool(x, kernel_shape=kernel, _outputs=outputs, **window.settings())
        total = unblocked_square_sum(op, x)
        results = op.If(
            op.IsNaN(total - total),
            then_branch=exact.finish(*exact_pool(exact, x, window, counts)[:outputs]),
            else_branch=stock.finish(*as_tuple(pooled)),
            _outputs=outputs,
        )
        notes.SAFE_BRANCH.set(as_tuple(results)[0].producer(), "then_branch")
    return tuple(with_shape(y, [*op.sizes(x)[:2], *counts]) for y in as_tuple(results))


def exact_pool(op: Builder, x: Value, window: Window, counts: list[Size]) -> tuple[Value, ...]:
    """Max pooling by gathers. A tap in the padding repeats a valid tap of the same window."""
    windows = []
    for axis, (size, count) in enumerate(zip(op.sizes(x)[2:], counts, strict=True)):
        taps = window.positions(op, axis, count)
        if window.before[axis] != 0 or window.after[axis] != 0:
            taps = op.Where(op.Less(taps, size), taps, -1)
            taps = op.Where(op.Less(taps, 0), op.ReduceMax(taps, [1]), taps)
        windows.append(taps)
    return max_over_windows(op, x, windows)
