"""Matrix products on groups of adjacent rows, as in a mixture of experts.

`ends` holds each group's exclusive end row, and never decreases. Rows after the last end belong to
no group.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import repeat
from ortgrad.graph.values import dtype
from ortgrad.graph.windows import with_shape


def _rows_of_group(op: Builder, ends: Value) -> Callable[[Builder, Value, Value], Value]:
    starts = op.Concat([0], ends, axis=0)

    def rows(op: Builder, x: Value, group: Value) -> Value:
        at = op.Unsqueeze(group, [0])
        return op.Slice(x, op.Gather(starts, at), op.Gather(ends, at), [0])

    return rows


@operator
def grouped_product(op: Builder, x: Value, weights: Value, ends: Value, *, flipped: bool) -> Value:
    """Each group's rows of `x` times the group's matrix, which is transposed if `flipped`.

    Rows that belong to no group give zeros.
    """
    rows, sizes = _rows_of_group(op, ends), [op.size(x, 0), op.size(weights, 1 if flipped else 2)]

    def step(op: Builder, group: Value, parts: Value) -> Value:
        part = op.Gemm(rows(op, x, group), op.Gather(weights, group), transB=flipped)
        return op.SequenceInsert(parts, part)

    start = op.SequenceConstruct(op.full([0, sizes[1]], 0, dtype(x)))
    (parts,) = repeat(op, op.value(op.size(ends, 0)), [start], step)
    y = op.ConcatFromSequence(parts, axis=0)
    missing = op.value(sizes[:1]) - op.Shape(y, end=1)
    return with_shape(op.Pad(y, op.Concat([0, 0], missing, [0], axis=0)), sizes)


@operator
def grouped_outer(op: Builder, a: Value, b: Value, ends: Value) -> Value:
    """For each group, the transpose of its rows of `a` times its rows of `b`."""
    rows, sizes = _rows_of_group(op, ends), [op.size(ends, 0), op.size(a, 1), op.size(b, 1)]

    def step(op: Builder, group: Value) -> Value:
        return op.Gemm(rows(op, a, group), rows(op, b, group), transA=1)

    return op.reshape(repeat(op, op.value(sizes[0]), [], step)[0], sizes)
