"""Products on groups of rows, for mixtures of experts."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, foreign, translation
from ortgrad.graph.checks import require
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import attribute, inputs, made_by, rank
from ortgrad.ops.elimination import transposed
from ortgrad.ops.groups import grouped_outer, grouped_product


def _ends(op: Translator, offsets: Value, length: Size) -> Value:
    """PyTorch slices by them, so one may lie past the end. It has no use for any that fall."""
    ends = op.cast(offsets, DataType.INT64)
    starts = op.like(op.Slice(op.Concat([0], ends, axis=0), [0], [-1]), ends)
    return op.Min(require(op, ends, op.LessOrEqual(starts, ends), "offsets that rise"), length)


def _product(op: Translator, x: Value, weights: Value, offsets: Value) -> Value:
    """Transposed weights are read as they are stored, and their gradient is written so."""
    flipped = False
    while (turn := made_by(weights, "Transpose")) and attribute(turn, "perm") == [0, 2, 1]:
        weights, flipped = inputs(turn)[0], not flipped
    return grouped_product(op, x, weights, _ends(op, offsets, op.size(x, 0)), flipped=flipped)


@foreign("transformers::grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> Tensor")
@translation(aten._grouped_mm.default)
def grouped_mm(op: Translator, a: Value, b: Value, offsets: Value, *_: Any) -> Value:
    """What lies past the last offset is zero, where PyTorch leaves it uninitialised."""
    if rank(a) == rank(b) == 3:
        return op.MatMul(a, b)
    if rank(b) == 3:
        return _product(op, a, b, offsets)
    if rank(a) == 3:
        return transposed(op, _product(op, transposed(op, b), transposed(op, a), offsets))
    return grouped_outer(op, transposed(op, a), b, _ends(op, offsets, op.size(b, 0)))
