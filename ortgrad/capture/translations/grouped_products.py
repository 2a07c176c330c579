"""Matrix products on groups of rows, for mixtures of experts."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.translator import Translator, aten, foreign, translation
from ortgrad.graph.checks import require
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import attribute, inputs, produced_by, rank
from ortgrad.ops.grouped_products import grouped_outer, grouped_product
from ortgrad.ops.linear_solves import transposed


def _ends(op: Translator, offsets: Value, length: Size) -> Value:
    """The offsets, clipped to `length` as PyTorch's slices are. Decreasing offsets fail the run."""
    ends = op.cast(offsets, DataType.INT64)
    starts = op.like(op.Slice(op.Concat([0], ends, axis=0), [0], [-1]), ends)
    return op.Min(require(op, ends, op.LessOrEqual(starts, ends), "offsets that rise"), length)


def _product(op: Translator, x: Value, weights: Value, offsets: Value) -> Value:
    """Fold a Transpose of the weights into the product, so they and their gradient need no copy."""
    flipped = False
    while (transpose := produced_by(weights, "Transpose")) and attribute(transpose, "perm") == [
        0,
        2,
        1,
    ]:
        weights, flipped = inputs(transpose)[0], not flipped
    return grouped_product(op, x, weights, _ends(op, offsets, op.size(x, 0)), flipped=flipped)


@foreign("transformers::grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> Tensor")
@translation(aten._grouped_mm.default)
def grouped_mm(op: Translator, a: Value, b: Value, offsets: Value, *_: Any) -> Value:
    """Results past the last offset are zero, whereas PyTorch leaves them uninitialised."""
    if rank(a) == rank(b) == 3:
        return op.MatMul(a, b)
    if rank(b) == 3:
        return _product(op, a, b, offsets)
    if rank(a) == 3:
        return transposed(op, _product(op, transposed(op, b), transposed(op, a), offsets))
    return grouped_outer(op, transposed(op, a), b, _ends(op, offsets, op.size(b, 0)))
