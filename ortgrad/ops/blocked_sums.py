"""Sums computed in short blocks.

ReduceSum and CumSum in ONNX Runtime 1.32 keep one running total, which in float32 drifts by
percents over millions of values.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from onnx_ir import DataType, Shape, Value

from ortgrad.graph import notes
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.inference import unknown
from ortgrad.graph.loops import body_input, counters
from ortgrad.graph.sizes import Size, Symbolic, maximum, product
from ortgrad.graph.values import rank
from ortgrad.graph.windows import with_shape

BLOCK = 64
# The name, which survives in a file, of the If branch that computes the other branch's sum in
# blocks.
IN_BLOCKS = "in_blocks"
_LEVELS = 4  # The levels of blocks for a dynamic length. Blocks stay near `BLOCK` up to 2e7 values.


def mark_unblocked(value: Value) -> Value:
    """Mark the value's producer so that its sum is not rewritten into blocks."""
    node = value.producer()
    assert node is not None
    notes.PLAIN_SUM.set(node, True)
    return value


def unblocked_square_sum(op: Builder, x: Value) -> Value:
    """The sum of all squares, without blocks. It shows in one pass whether `x` is finite."""
    return mark_unblocked(op.ReduceSumSquare(x, keepdims=0))


def blocked_sum(op: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The sum over `axes`, which are kept and must not be empty."""
    sizes = op.sizes(x)
    for summed, group in itertools.groupby(reversed(range(rank(x))), axes.__contains__):
        run = list(group)
        start, end = run[-1], run[0] + 1
        if summed:
            parts = sizes[:start], sizes[start:end], sizes[end:]
            x = _sum_middle(op, x, *map(product, parts))
            sizes[start:end] = [1] * len(run)
    return op.reshape(x, sizes)


def blocked_sum_at_run_time(op: Builder, x: Value, axes: Value) -> Value:
    """Like `blocked_sum`, for a rank or axes that are unknown until run time."""
    shape, (trip, condition) = op.Shape(x), counters()
    flat, sizes = body_input(x, (None,)), body_input(shape, (None,))
    body = op.subgraph([trip, condition, flat, sizes])
    count = body.Size(sizes)
    offsets = body.Sub(body.Range(0, count, 1), body.Mod(body.Gather(axes, trip), count))
    sides = (body.emit(test, offsets, 0) for test in ("Less", "Equal", "Greater"))
    parts = (Symbolic(body, body.ReduceProd(body.Where(side, sizes, 1))) for side in sides)
    total = body.Reshape(_sum_middle(body, flat, *parts), [-1])
    graph = body.finish(condition, total, body.Where(body.Equal(offsets, 0), 1, sizes))
    states = op.Reshape(x, [-1]), shape
    return op.Reshape(*op.Loop(op.Size(axes), True, *states, body=graph, _outputs=2), allowzero=1)


def _sum_middle(op: Builder, x: Value, outer: Size, length: Size, inner: Size) -> Value:
    """Sum the middle axis of `x`, viewed as [outer, length, inner]."""
    if isinstance(length, int):
        while length > BLOCK:
            block = next((n for n in range(BLOCK, 7, -1) if length % n == 0), BLOCK)
            x, count = _in_blocks(op, x, outer, length, inner, [block])
            x, length = _sum(op, x, 2), count
            assert isinstance(length, int)
        return _sum(op, op.reshape(x, [outer, length, inner]), 1)
    x, _ = _in_blocks(op, x, outer, length, inner, [_root(op, length)] * (_LEVELS - 1))
    for axis in range(_LEVELS, 0, -1):
        x = _sum(op, x, axis)
    return x


def _sum(op: Builder, x: Value, axis: int) -> Value:
    return mark_unblocked(op.ReduceSum(x, [axis], keepdims=0))


def _root(op: Builder, length: Symbolic) -> Size:
    root = op.cast(op.Pow(op.cast(length.value, DataType.FLOAT), 1 / _LEVELS), DataType.INT64)
    return Symbolic(op, root)


def _opaque(op: Builder, size: Value) -> Symbolic:
    """Hide a size's formula from shape inference, which would be slow to simplify it."""
    notes.SYMBOLIC_VALUE.set(size, [unknown()])
    size.shape = Shape([1])
    return Symbolic(op, size)


def _in_blocks(
    op: Builder, x: Value, outer: Size, length: Size, inner: Size, block: list[Size]
) -> tuple[Value, Size]:
    """`x` as [outer, count, *block, inner], with the last block zero-padded, and that count."""
    size = product(block)
    if isinstance(length, int) and isinstance(size, int):
        count: Size = -(-length // size)
    else:
        count = _opaque(op, op.Div([length + size - 1], [size]))
    if (missing := count * size - length) != 0:
        x = op.Pad(op.reshape(x, [outer, length, inner]), [0, 0, 0, 0, missing, 0])
    return op.reshape(x, [outer, count, *block, inner]), count


@formula
def blocked_running_sum(op: Builder, x: Value, axis: int, exclusive: int, reverse: int) -> Value:
    """CumSum along a non-empty axis: a scan within each block, plus the earlier blocks' totals."""
    sizes = op.sizes(x)
    outer, length, inner = product(sizes[:axis]), sizes[axis], product(sizes[axis + 1 :])
    if isinstance(length, int):
        levels = next(n for n in itertools.count(1) if BLOCK**n >= length)
        block: list[Size] = [round(length ** (1 / levels))] * (levels - 1)
    else:
        block = [maximum(_root(op, length), 1)] * (_LEVELS - 1)
    x, count = _in_blocks(op, x, outer, length, inner, block)
    last = len(block) + 1
    y, earlier = mark_unblocked(op.CumSum(x, last, exclusive=exclusive, reverse=reverse)), None
    for level in range(last - 1, 0, -1):
        x = mark_unblocked(op.ReduceSum(x, [level + 1]))
        totals = mark_unblocked(op.CumSum(x, level, exclusive=1, reverse=reverse))
        earlier = totals if earlier is None else earlier + totals
    y = op.reshape(y + earlier, [outer, count * product(block), inner])
    return op.reshape(with_shape(op.Slice(y, [0], [length], [1]), [outer, length, inner]), sizes)
