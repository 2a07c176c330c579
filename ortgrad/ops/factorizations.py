"""Factorisations of matrices, and triangular systems. Operands share their batch axes."""

from __future__ import annotations

import math

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import repeat
from ortgrad.graph.sizes import minimum
from ortgrad.graph.values import rank
from ortgrad.graph.windows import shaped
from ortgrad.ops.elimination import identity_like, transposed
from ortgrad.ops.routing import keep_where


def _numbers(op: Builder, a: Value) -> tuple[Value, Value]:
    """Those of the rows as a column, and those of the columns as a row."""
    return op.Unsqueeze(op.arange(op.size(a, -2)), [1]), op.arange(op.size(a, -1))


def _row(op: Builder, a: Value, k: Value) -> Value:
    return op.Gather(a, op.Unsqueeze(k, [0]), axis=rank(a) - 2)


def _column(op: Builder, a: Value, k: Value) -> Value:
    return op.Gather(a, op.Unsqueeze(k, [0]), axis=rank(a) - 1)


def _wide(op: Builder, a: Value) -> Value:
    return op.cast(a, DataType.DOUBLE)


def triangle(op: Builder, a: Value, *, upper: bool, strict: bool = False) -> Value:
    rows, columns = _numbers(op, a)
    first, second = (rows, columns) if upper else (columns, rows)
    return op.like(keep_where(op, a, (op.Less if strict else op.LessOrEqual)(first, second)), a)


def on_diagonal(op: Builder, a: Value) -> Value:
    """True on the diagonal of a matrix with the shape of those in `a`."""
    return op.Equal(*_numbers(op, a))


@operator
def solve_triangular(op: Builder, a: Value, b: Value, *, upper: bool, unit: bool) -> Value:
    """The solution of `a @ x = b`. It reads one triangle of `a`, and with `unit` no diagonal."""
    a, size, (rows, _) = _wide(op, a), op.size(a, -1), _numbers(op, a)

    def step(op: Builder, trip: Value, x: Value) -> Value:
        k = size - 1 - trip if upper else trip
        column, row = _column(op, a, k), _row(op, x, k)
        row = row if unit else row / _row(op, column, k)
        due = op.Less(rows, k) if upper else op.Greater(rows, k)
        others = op.Where(due, x - column * row, x)
        return op.like(op.Where(op.Equal(rows, k), row, others), x)

    return op.like(op.cast_like(repeat(op, op.value(size), [_wide(op, b)], step)[0], b), b)


@operator
def cholesky(op: Builder, a: Value) -> Value:
    """The upper factor, from the upper triangle. Where `a` is not definite, its diagonal fails."""
    rows, _ = _numbers(op, a)

    def step(op: Builder, k: Value, x: Value) -> Value:
        row = _row(op, x, k)
        row = row / op.Sqrt(_column(op, row, k))
        others = op.Where(op.Greater(rows, k), x - transposed(op, row) * row, x)
        return op.like(op.Where(op.Equal(rows, k), row, others), x)

    (factor,) = repeat(op, op.value(op.size(a, -1)), [_wide(op, a)], step)
    return triangle(op, op.like(op.cast_like(factor, a), a), upper=True)


@operator
def cholesky_solve(op: Builder, factor: Value, b: Value) -> Value:
    """The solution of `factor.T @ factor @ x = b`, for an upper factor."""
    half = solve_triangular(op, transposed(op, factor), b, upper=False, unit=False)
    return solve_triangular(op, factor, half, upper=True, unit=False)


def exchanged(op: Builder, rows: Value, first: Value, second: Value) -> Value:
    """The rows' numbers, with two of them exchanged."""
    return op.Where(op.Equal(rows, first), second, op.Where(op.Equal(rows, second), first, rows))


@operator
def factor_lu(op: Builder, a: Value) -> list[Value]:
    """Both factors in one matrix, and two columns of integers.

    The first has the row of `a` at each row of their product, and the second each step's pivot.
    """
    (*batch, height, width), (rows, columns) = op.sizes(a), _numbers(op, a)

    def step(op: Builder, k: Value, x: Value, order: Value, pivots: Value) -> list[Value]:
        candidates = op.Where(op.Less(rows, k), -1, op.Abs(_column(op, x, k)))
        best = op.ArgMax(candidates, axis=-2)
        swap = op.like(exchanged(op, rows, k, best), order)
        y = op.like(op.GatherElements(x, op.expand_like(swap, x), axis=-2), x)
        row = _row(op, y, k)
        ratios = _column(op, y, k) / _column(op, row, k)
        right = op.Where(op.Greater(columns, k), y - ratios * row, y)
        y = op.Where(op.Greater(rows, k), op.Where(op.Equal(columns, k), ratios, right), y)
        moved, chosen = (
            op.GatherElements(order, swap, axis=-2),
            op.Where(op.Equal(rows, k), best, pivots),
        )
        return [op.like(y, x), op.like(moved, order), op.like(chosen, pivots)]

    start = shaped(op.Expand(rows, [*batch, height, 1]), [*batch, height, 1])
    factors, *rest = repeat(
        op, op.value(minimum(height, width)), [_wide(op, a), start, start], step
    )
    return [op.like(op.cast_like(factors, a), a), *(op.like(x, start) for x in rest)]


@operator
def factor_qr(op: Builder, a: Value) -> list[Value]:
    """The reduced factors of a matrix that is not wide, by reflections with LAPACK's signs."""
    (*batch, _, width), (rows, columns) = op.sizes(a), _numbers(op, a)

    def reflected(op: Builder, x: Value, v: Value) -> Value:
        return op.like(x - v * op.MatMul(transposed(op, v), x), x)

    def clear(op: Builder, k: Value, x: Value, mirrors: Value) -> list[Value]:
        column = _column(op, x, k)
        head, tail = _row(op, column, k), keep_where(op, column, op.Greater(rows, k))
        rest = op.ReduceSumSquare(tail, [rank(a) - 2])
        length = op.Sqrt(head * head + rest)
        signs = op.Less(head + op.Reciprocal(head), 0)  # A negative zero counts too.
        head = head + op.Where(signs, -length, length)
        v = op.Where(op.Equal(rows, k), head, tail) / op.Sqrt(length * op.Abs(head))
        v = keep_where(op, v, op.Not(op.Equal(rest, 0)))  # A column that is clear stays as it is.
        return [reflected(op, x, v), op.like(op.Where(op.Equal(columns, k), v, mirrors), x)]

    wide = _wide(op, a)
    r, mirrors = (op.like(x, a) for x in repeat(op, op.value(width), [wide, wide], clear))

    def gather(op: Builder, trip: Value, q: Value) -> Value:
        return reflected(op, q, _column(op, mirrors, width - 1 - trip))

    start = op.expand_like(op.cast_like(on_diagonal(op, a), wide), a)
    (q,) = repeat(op, op.value(width), [start], gather)
    r = shaped(op.Slice(r, [0], [width], [rank(a) - 2]), [*batch, width, width])
    return [op.like(op.cast_like(q, a), a), triangle(op, op.cast_like(r, a), upper=True)]


@operator
def matrix_exp(op: Builder, a: Value) -> Value:
    """Taylor's series for a matrix that is halved until its norm is at most 1, then squarings."""
    norm = op.ReduceMax(op.ReduceSum(op.Abs(a), [rank(a) - 2]), [rank(a) - 1])
    halvings = op.Max(op.Ceil(op.Log(norm) / math.log(2)), 0)
    halvings = keep_where(op, halvings, op.Less(norm, math.inf))
    x = a * op.Pow(op.cast_like(0.5, a), halvings)
    square = op.MatMul(x, x)
    powers = identity_like(op, a), x, square, op.MatMul(square, x)
    fourth, y = op.MatMul(square, square), None
    for first in range(16 if a.dtype == DataType.DOUBLE else 8, -1, -4):
        for n, power in reversed(list(enumerate(powers, first))):
            term = op.Div(power, float(math.factorial(n)))
            y = term if y is None else y + term
        y = op.MatMul(fourth, y) if first else y

    def step(op: Builder, trip: Value, y: Value) -> Value:
        return op.like(op.Where(op.Less(op.cast_like(trip, y), halvings), op.MatMul(y, y), y), y)

    assert y is not None
    trips = op.cast(op.ReduceMax(halvings, keepdims=0), DataType.INT64)
    return op.like(repeat(op, trips, [op.like(y, a)], step)[0], a)
