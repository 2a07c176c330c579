"""Solving linear systems, which ONNX has no operator for."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import repeat
from ortgrad.graph.values import INT64_MAX, rank


def transposed(op: Builder, x: Value) -> Value:
    return op.Transpose(x, perm=[*range(rank(x) - 2), rank(x) - 1, rank(x) - 2])


def identity_like(op: Builder, a: Value) -> Value:
    positions = op.arange(op.size(a, -1))
    return op.expand_like(op.cast_like(op.Equal(op.Unsqueeze(positions, [1]), positions), a), a)


@operator
def eliminate(op: Builder, a: Value, b: Value) -> list[Value]:
    """Gauss-Jordan elimination with row pivoting, for `a` and `b` with the same batch axes.

    Returns the solution of `a @ x = b`, `log|det a|`, and a column of pivots whose product is `det
    a`. The pivots have no gradient.
    """
    *batch, size, _ = op.sizes(a)
    rows = op.Unsqueeze(op.arange(size), [1])

    def step(op: Builder, k: Value, augmented: Value, pivots: Value) -> list[Value]:
        is_row_k, index = op.Equal(rows, k), op.Unsqueeze(k, [0])
        candidates = op.Where(op.Less(rows, k), -1, op.Abs(op.Gather(augmented, index, axis=-1)))
        best = op.ArgMax(candidates, axis=-2)
        order = op.Where(is_row_k, best, op.Where(op.Equal(rows, best), k, rows))
        swapped = op.GatherElements(augmented, op.expand_like(order, augmented), axis=-2)
        row, column = (op.Gather(swapped, index, axis=axis) for axis in (-2, -1))
        pivot = op.Gather(row, index, axis=-1)
        row = row / pivot
        cleared = op.Where(is_row_k, row, swapped - column * row)
        signed = op.Where(op.Equal(best, k), pivot, -pivot)
        return [op.like(cleared, augmented), op.like(op.Where(is_row_k, signed, pivots), pivots)]

    start = [op.Concat(a, b, axis=-1), op.Expand(op.cast_like(1, a), [*batch, size, 1])]
    augmented, pivots = repeat(op, op.value(size), start, step)
    solution = op.like(op.Slice(augmented, [size], [INT64_MAX], [-1]), b)
    return [solution, op.ReduceSum(op.Log(op.Abs(pivots)), [rank(a) - 2]), pivots]
