"""Replacing a slice of a tensor."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.values import INT64_MAX
from ortgrad.graph.windows import as_sizes


@operator
def insert(op: Builder, old: Value, new: Value, start: Value, *, axis: int) -> Value:
    """`old`, with `new` written over it from `start` along the axis. `new` must fit."""
    (first,) = as_sizes(op, start, 1)
    before = op.Slice(old, [0], [first], [axis])
    after = op.Slice(old, [first + op.size(new, axis)], [INT64_MAX], [axis])
    return op.like(op.Concat(before, new, after, axis=axis), old)
