"""Bodies for Attention and MultiHeadAttention, which the transformer optimizer writes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType, Value

from ortgrad.gradients.attention import merge_heads, split_heads
from ortgrad.gradients.contrib.bodies import fused, of_rank, refuse
from ortgrad.gradients.matmul import transposed
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import dims, dtype, rank


@fused("Attention", wide=True)
def attention(
    op: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,  # Only past_present_share_buffer reads it.
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> tuple[Value, ...]:
    refuse(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    projected = op.MatMul(of_rank(x, 3), of_rank(weights, 2))
    projected = projected if bias is None else op.like(projected + bias, projected)
    widths: Sequence[Size] = [op.size(weights, 1) // 3] * 3
    widths = qkv_hidden_sizes or widths
    q, k, v = op.Split(projected, widths, axis=2, _outputs=3)
    if mask_index is not None and dims(mask_index)[1:] == (1,):
        mask_index = None  # The kernel ignores a mask of one column.
    pasts = [past and op.Gather(of_rank(past, 5), i) for i in range(2)]
    settings = num_heads, scale, unidirectional, mask_filter_value
    y, k, v, _ = _attend(op, q, k, v, mask_index, attention_bias, pasts, *settings)
    if widths[1] != widths[2]:  # Keys and values of different widths cannot form one `present`.
        return (y,)
    return y, op.Concat(op.Unsqueeze(k, [0]), op.Unsqueeze(v, [0]), axis=0)


@fused("MultiHeadAttention", wide=True)
def multi_head_attention(
    op: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Value, ...]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None:
        q, k, v = _unpacked(op, query, 3)
    elif value is None:
        q, k, v = of_rank(query, 3), *_unpacked(op, key, 2)
    else:
        q, k, v = of_rank(query, 3), key, value
    if bias is not None:
        width = op.size(q, 2)
        parts = op.Split(bias, [width, width, op.numel(bias) - 2 * width], _outputs=3)
        # Keys and values that are already split into heads come from a cache, and include the bias.
        q, k, v = (
            x if rank(x) == 4 else op.like(x + part, x)
            for x, part in zip((q, k, v), parts, strict=True)
        )
    settings = num_heads, scale, unidirectional, mask_filter_value
    return _attend(op, q, k, v, key_padding_mask, attention_bias, [past_key, past_value], *settings)


def _unpacked(op: Builder, x: Value, count: int) -> list[Value]:
    """Split [batch, length, heads, count, width] into `count` of [batch, length, hidden]."""
    batch, length, heads, _, width = op.sizes(of_rank(x, 5))
    parts = op.Split(x, [1] * count, axis=3, _outputs=count)
    return [op.reshape(part, [batch, length, heads * width]) for part in parts]


def scaled(op: Builder, q: Value, scale: float) -> Value:
    """Scale the queries. A scale of 0 means the default, `1 / sqrt(head size)`."""
    return q * scale if scale else q / op.Sqrt(op.cast_like(op.size(q, -1), q))


def _attend(
    op: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    pasts: list[Value | None],
    heads: int,
    scale: float,
    causal: int,
    mask_filter_value: float,
) -> tuple[Value, ...]:
    """Return the output, the keys and values including the past, and the scores."""
    q, k, v = (split_heads(op, x, heads) for x in (q, k, v))
    before = 0 if pasts[0] is None else op.size(of_rank(pasts[0], 4), 2)
    k, v = (
        x if past is None else op.Concat(past, x, axis=2)
        for past, x in zip(pasts, (k, v), strict=True)
    )
    batch, _, rows, _ = op.sizes(q)
    columns = op.size(k, 2)
    keys, values = (op.reshape(x, [batch, heads, columns, op.size(x, 3)]) for x in (k, v))
    scores = op.MatMul(scaled(op, q, scale), transposed(op, keys))
    if bias is not None:
        scores = op.like(scores + bias, scores)
    if mask is not None:
        visible = _visible_keys(op, mask, batch, columns)
        scores = op.like(scores + op.Where(visible, op.cast_like(0, q), mask_filter_value), scores)
    if causal:  # The last query sees every key, even where there are more keys than queries.
        queries = op.Unsqueeze(op.arange(rows), [1])
        earlier = op.LessOrEqual(op.arange(columns), queries + before)
        visible = op.Or(earlier, op.Equal(queries, rows - 1))
        scores = op.like(op.Where(visible, scores, np.finfo(dtype(q).numpy()).min), scores)
    return merge_heads(op, op.MatMul(op.Softmax(scores, axis=-1), values)), k, v, scores


def _visible_keys(op: Builder, mask: Value, batch: Size, columns: Size) -> Value:
    """Convert a padding mask to booleans that broadcast to [batch, heads, queries, keys]."""
    refuse(**{"mask of four axes": rank(mask) > 3})
    if rank(mask) > 1:
        return op.Unsqueeze(op.Greater(mask, 0), [1, 2] if rank(mask) == 2 else [1])
    # A vector holds each sequence's end. If its length is twice the batch size, the starts follow.
    mask, keys = op.cast(mask, DataType.INT64), op.arange(columns)
    ends = op.Slice(mask, [0], [batch], [0])
    has_starts = op.Equal(op.Shape(mask), [2 * batch])
    starts = op.Where(has_starts, op.Slice(mask, [-batch], [2**63 - 1], [0]), 0)
    starts, ends = (op.reshape(x, [batch, 1, 1, 1]) for x in (starts, ends))
    return op.And(op.GreaterOrEqual(keys, starts), op.Less(keys, ends))
