"""Scaled dot-product attention and its gradient, each a single node so that no scores are saved.

The operators take queries, keys and values as [batch, length, heads, width], which is the layout
that the projections produce. Masks broadcast to [batch, heads, queries, keys].
"""

from __future__ import annotations

import math

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.values import dims
from ortgrad.graph.windows import with_shape
from ortgrad.ops.activations import softmax_grad
from ortgrad.ops.dropout import random_bits
from ortgrad.ops.linear_solves import transposed
from ortgrad.ops.norms import widen
from ortgrad.ops.routing import scale_where

# A score whose additive mask is this far below another's gets a weight of exactly zero.
MASKED_GAP = 1e8
LSE_ALIGNMENT = 32  # PyTorch's memory-efficient kernel pads its log-sum-exps to a multiple of this.


def swap_heads(op: Builder, x: Value) -> Value:
    """Convert [batch, length, heads, width] to [batch, heads, length, width], or back."""
    return op.Transpose(x, perm=[0, 2, 1, 3])


@operator
def attend(
    op: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    keep: Value | None = None,
    *,
    scale: float,
    causal: int,
    boost: float,
) -> Value:
    """Attention, in which several query heads may share one key head.

    `keep` is dropout's mask, and `boost` is dropout's scale, `1 / (1 - p)`.
    """
    query, key, value = (swap_heads(op, x) for x in (query, key, value))
    key, value = (repeat_heads(op, x, query) for x in (key, value))
    return swap_heads(
        op, unfused_attention(op, query, key, value, mask, keep, scale, causal, boost)
    )


@operator
def attend_grad(
    op: Builder,
    dy: Value,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    keep: Value | None = None,
    *,
    scale: float,
    causal: int,
    boost: float,
    of_scores: int,
) -> tuple[Value, ...]:
    """The gradients of the query, the key and the value, and with `of_scores` of the scores."""
    dy, q, *unrepeated = (swap_heads(op, x) for x in (dy, query, key, value))
    k, v = (repeat_heads(op, x, q) for x in unrepeated)
    q = q * scale
    weights, attends = _weights(op, q, k, mask, causal)
    dy = dy if attends is None else dy * op.cast_like(attends, dy)
    d_weights = _dropout(op, op.MatMul(dy, transposed(op, v)), keep, boost)
    d_scores = softmax_grad(op, d_weights, weights, axis=-1)
    dk = op.MatMul(transposed(op, d_scores), q)
    dv = op.MatMul(transposed(op, _dropout(op, weights, keep, boost)), dy)
    dk, dv = (_sum_heads(op, d, x) for d, x in zip((dk, dv), unrepeated, strict=True))
    results = (swap_heads(op, d) for d in (op.MatMul(d_scores, k) * scale, dk, dv))
    return *map(op.like, results, (query, key, value)), *[d_scores] * of_scores


@operator
def fused_attend(
    op: Builder,
    plan: Value,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    scale: float,
    causal: int,
    dropout: float,
) -> tuple[Value, ...]:
    """Attention by the fused PyTorch kernel that `plan` selects and seeds. The mask is additive.

    The node also returns that kernel's log-sum-exps and random state, which only the matching
    backward kernel can read. This body returns zeros for both, and its dropout masks differ from
    the kernel's.
    """
    batch, rows, heads, _ = op.sizes(query)
    keep = None
    if dropout:
        shape = op.value([batch, heads, rows, op.size(key, 1)], DataType.INT64)
        bits = random_bits(op, op.Concat(plan, plan, axis=0), shape, to=DataType.INT32)
        keep = op.Greater(bits, int((dropout - 0.5) * 2**32))
    wide = (x and widen(op, x) for x in (query, key, value, mask))
    y = attend(op, *wide, keep, scale=scale, causal=causal, boost=1 / (1 - dropout))
    sums = op.full([batch * heads * (rows + LSE_ALIGNMENT - 1)], 0, DataType.FLOAT)
    y = with_shape(op.cast_like(y, query), [batch, rows, heads, op.size(value, 3)])
    return y, sums, op.full([4], 0, DataType.INT64)


def unfused_attention(
    op: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    keep: Value | None,
    scale: float | Value,
    causal: int,
    boost: float,
) -> Value:
    """Attention in standard operators, on [..., length, width]. The leading axes may broadcast."""
    weights, attends = _weights(op, query * scale, key, mask, causal)
    y = op.MatMul(_dropout(op, weights, keep, boost), value)
    return y if attends is None else y * op.cast_like(attends, y)


def _weights(
    op: Builder, query: Value, key: Value, mask: Value | None, causal: int
) -> tuple[Value, Value | None]:
    """The attention weights, and with a mask, which queries attend to at least one key.

    PyTorch returns zeros for a fully masked row, where Softmax would return NaN.
    """
    scores, bias = op.MatMul(query, transposed(op, key)), None
    if causal:
        bias = op.Trilu(op.full([op.size(query, -2), op.size(key, -2)], -math.inf, scores.dtype), 1)
    if mask is None:
        return op.Softmax(scores if bias is None else scores + bias, axis=-1), None
    if mask.dtype == DataType.BOOL:
        mask = op.Where(mask, op.cast_like(0, scores), -math.inf)
    mask = op.cast_like(mask, scores)
    bias = mask if bias is None else bias + mask
    allowed = op.cast_like(op.Not(op.Equal(bias, -math.inf)), scores)
    attends = op.Greater(op.ReduceSum(allowed, [-1]), 0)
    return op.Softmax(scores + op.Where(attends, bias, 0), axis=-1), attends


def _dropout(op: Builder, x: Value, keep: Value | None, boost: float) -> Value:
    return x if keep is None else scale_where(op, x, keep, scale=boost)


def repeat_heads(op: Builder, x: Value, query: Value) -> Value:
    """Repeat the heads of a key or a value until there is one for each query head."""
    if dims(x)[-3] == dims(query)[-3]:
        return x
    *batch, heads, length, width = op.sizes(x)
    wanted = op.size(query, -3)
    grouped = op.Expand(op.Unsqueeze(x, [-3]), [*batch, heads, wanted // heads, length, width])
    return op.reshape(grouped, [*batch, wanted, length, width])


def _sum_heads(op: Builder, gradient: Value, x: Value) -> Value:
    """The transpose of `repeat_heads`."""
    if dims(x)[1] == dims(gradient)[1]:
        return gradient
    batch, heads, length, width = op.sizes(x)
    grouped = op.reshape(gradient, [batch, heads, op.size(gradient, 1) // heads, length, width])
    return op.ReduceSum(grouped, [2], keepdims=0)
