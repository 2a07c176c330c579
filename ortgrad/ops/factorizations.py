"""Matrix factorizations, triangular systems and the matrix exponential.

All the operands of a node have the same batch axes.
"""

from __future__ import annotations

import math

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import repeat
from ortgrad.graph.sizes import minimum
from ortgrad.graph.values import rank
from ortgrad.graph.windows import with_shape
from ortgrad.ops.elementary import is_negative
from ortgrad.ops.linear_solves import identity_like, transposed
from ortgrad.ops.routing import keep_where


def _indices(op: Builder, a: Value) -> tuple[Value, Value]:
    """The row indices as a column, and the column indices as a row."""
    return op.Unsqueeze(op.arange(op.size(a, -2)), [1]), op.arange(op.size(a, -1))


def _row(op: Builder, a: Value, k: Value) -> Value:
    return op.Gather(a, op.Unsqueeze(k, [0]), axis=rank(a) - 2)


def _column(op: Builder, a: Value, k: Value) -> Value:
    return op.Gather(a, op.Unsqueeze(k, [0]), axis=rank(a) - 1)


def triangle(op: Builder, a: Value, *, upper: bool, strict: bool = False) -> Value:
    """`a` with zeros outside one triangle. `strict` zeroes the diagonal too."""
    rows, columns = _indices(op, a)
    first, second = (rows, columns) if upper else (columns, rows)
    return op.like(keep_where(op, a, (op.Less if strict else op.LessOrEqual)(first, second)), a)


def on_diagonal(op: Builder, a: Value) -> Value:
    """A mask that is true on the diagonal of the matrices in `a`."""
    return op.Equal(*_indices(op, a))


@operator
def solve_triangular(op: Builder, a: Value, b: Value, *, upper: bool, unit: bool) -> Value:
    """Solve `a @ x = b`, reading one triangle of `a`. `unit` takes its diagonal to be ones."""
    a, size, (rows, _) = op.cast(a, DataType.DOUBLE), op.size(a, -1), _indices(op, a)

    def step(op: Builder, trip: Value, x: Value) -> Value:
        k = size - 1 - trip if upper else trip
        column, row = _column(op, a, k), _row(op, x, k)
        row = row if unit else row / _row(op, column, k)
        unsolved = op.Less(rows, k) if upper else op.Greater(rows, k)
        others = op.Where(unsolved, x - column * row, x)
        return op.like(op.Where(op.Equal(rows, k), row, others), x)

    (x,) = repeat(op, op.value(size), [op.cast(b, DataType.DOUBLE)], step)
    return op.like(op.cast_like(x, b), b)


@operator
def cholesky(op: Builder, a: Value) -> Value:
    """The upper factor, computed from the upper triangle of `a`.

    If `a` is not positive definite, the factor has a zero or a NaN on its diagonal.
    """
    rows, _ = _indices(op, a)

    def step(op: Builder, k: Value, x: Value) -> Value:
        row = _row(op, x, k)
        row = row / op.Sqrt(_column(op, row, k))
        others = op.Where(op.Greater(rows, k), x - transposed(op, row) * row, x)
        return op.like(op.Where(op.Equal(rows, k), row, others), x)

    (factor,) = repeat(op, op.value(op.size(a, -1)), [op.cast(a, DataType.DOUBLE)], step)
    return triangle(op, op.like(op.cast_like(factor, a), a), upper=True)


@operator
def cholesky_solve(op: Builder, factor: Value, b: Value) -> Value:
    """The solution of `factor.T @ factor @ x = b`, for an upper factor."""
    half = solve_triangular(op, transposed(op, factor), b, upper=False, unit=False)
    return solve_triangular(op, factor, half, upper=True, unit=False)


def swapped_rows(op: Builder, rows: Value, first: Value, second: Value) -> Value:
    """The row indices with `first` and `second` swapped."""
    return op.Where(op.Equal(rows, first), second, op.Where(op.Equal(rows, second), first, rows))


@operator
def factor_lu(op: Builder, a: Value) -> list[Value]:
    """L and U packed into one matrix, the row permutation, and the pivots.

    The last two are integer columns. Row `i` of `L @ U` is row `permutation[i]` of `a`, and step
    `k` swapped row `k` with row `pivots[k]`.
    """
    (*batch, height, width), (rows, columns) = op.sizes(a), _indices(op, a)

    def step(op: Builder, k: Value, x: Value, order: Value, pivots: Value) -> list[Value]:
        candidates = op.Where(op.Less(rows, k), -1, op.Abs(_column(op, x, k)))
        best = op.ArgMax(candidates, axis=-2)
        swap = op.like(swapped_rows(op, rows, k, best), order)
        y = op.like(op.GatherElements(x, op.expand_like(swap, x), axis=-2), x)
        row = _row(op, y, k)
        ratios = _column(op, y, k) / _column(op, row, k)
        right = op.Where(op.Greater(columns, k), y - ratios * row, y)
        y = op.Where(op.Greater(rows, k), op.Where(op.Equal(columns, k), ratios, right), y)
        new_order = op.GatherElements(order, swap, axis=-2)
        new_pivots = op.Where(op.Equal(rows, k), best, pivots)
        return [op.like(y, x), op.like(new_order, order), op.like(new_pivots, pivots)]

    start = with_shape(op.Expand(rows, [*batch, height, 1]), [*batch, height, 1])
    factors, *rest = repeat(
        op, op.value(minimum(height, width)), [op.cast(a, DataType.DOUBLE), start, start], step
    )
    return [op.like(op.cast_like(factors, a), a), *(op.like(x, start) for x in rest)]


@operator
def factor_qr(op: Builder, a: Value) -> list[Value]:
    """Reduced Q and R of a tall or square matrix, by Householder's method with LAPACK's signs."""
    (*batch, _, width), (rows, columns) = op.sizes(a), _indices(op, a)

    def reflected(op: Builder, x: Value, v: Value) -> Value:
        return op.like(x - v * op.MatMul(transposed(op, v), x), x)

    def clear_column(op: Builder, k: Value, x: Value, reflectors: Value) -> list[Value]:
        column = _column(op, x, k)
        head, tail = _row(op, column, k), keep_where(op, column, op.Greater(rows, k))
        rest = op.ReduceSumSquare(tail, [rank(a) - 2])
        length = op.Sqrt(head * head + rest)
        negative = is_negative(op, head)
        head = head + op.Where(negative, -length, length)
        v = op.Where(op.Equal(rows, k), head, tail) / op.Sqrt(length * op.Abs(head))
        # A column that is already zero below the diagonal is not reflected.
        v = keep_where(op, v, op.Not(op.Equal(rest, 0)))
        return [reflected(op, x, v), op.like(op.Where(op.Equal(columns, k), v, reflectors), x)]

    wide = op.cast(a, DataType.DOUBLE)
    r, reflectors = (op.like(x, a) for x in repeat(op, op.value(width), [wide, wide], clear_column))

    def accumulate_q(op: Builder, trip: Value, q: Value) -> Value:
        return reflected(op, q, _column(op, reflectors, width - 1 - trip))

    start = op.expand_like(op.cast_like(on_diagonal(op, a), wide), a)
    (q,) = repeat(op, op.value(width), [start], accumulate_q)
    r = with_shape(op.Slice(r, [0], [width], [rank(a) - 2]), [*batch, width, width])
    return [op.like(op.cast_like(q, a), a), triangle(op, op.cast_like(r, a), upper=True)]


@operator
def matrix_exp(op: Builder, a: Value) -> Value:
    """Scaling and squaring: halve `a` until its norm is at most 1, sum Taylor's series, square."""
    norm = op.ReduceMax(op.ReduceSum(op.Abs(a), [rank(a) - 2]), [rank(a) - 1])
    halvings = op.Max(op.Ceil(op.Log(norm) / math.log(2)), 0)
    halvings = keep_where(op, halvings, op.Less(norm, math.inf))
    x = a * op.Pow(op.cast_like(0.5, a), halvings)
    square = op.MatMul(x, x)
    powers = identity_like(op, a), x, square, op.MatMul(square, x)
    fourth, y = op.MatMul(square, square), None
    for first in range(16 if a.dtype == DataType.DOUBLE else 8, -1, -4):
        for n, power in reversed(list(enumerate(powers, first))):
            term = power / float(math.factorial(n))
            y = term if y is None else y + term
        y = op.MatMul(fourth, y) if first else y

    def step(op: Builder, trip: Value, y: Value) -> Value:
        return op.like(op.Where(op.Less(op.cast_like(trip, y), halvings), op.MatMul(y, y), y), y)

    assert y is not None
    trips = op.cast(op.ReduceMax(halvings, keepdims=0), DataType.INT64)
    return op.like(repeat(op, trips, [op.like(y, a)], step)[0], a)
