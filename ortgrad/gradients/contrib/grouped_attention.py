"""The body of GroupQueryAttention, with its cache of keys and values."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx_ir import DataType, Value

from ortgrad.autodiff.registry import register_tables
from ortgrad.errors import UnsupportedError
from ortgrad.gradients.attention import grouped_product, merge_heads, split_heads
from ortgrad.gradients.contrib.attention import scaled
from ortgrad.gradients.contrib.bodies import fused, of_rank, refuse
from ortgrad.gradients.contrib.rotary import rotated
from ortgrad.gradients.matmul import transposed
from ortgrad.graph.builder import Builder
from ortgrad.graph.checks import require
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.sizes import Size, Symbolic, maximum
from ortgrad.graph.values import dims, dtype
from ortgrad.ops.norms import rms_norm
from ortgrad.ops.routing import keep_where

register_tables("GroupQueryAttention", (7, 8), MICROSOFT)


class _Spans(NamedTuple):
    """The range of each sequence's keys, as token positions of shape [batch, 1]."""

    first: Value | int  # The first key that the past cache still holds.
    new: Value  # The first new key.
    end: Value  # One beyond the last key.


@fused("GroupQueryAttention", wide=True)
def group_query_attention(
    op: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Value, ...]:
    quantized = {k_quant_type.upper(), v_quant_type.upper()} != {"NONE"}
    refuse(**{"quantized cache (k_quant_type, v_quant_type)": quantized})
    refuse(**{"local_window_size=0": local_window_size == 0})
    if (q_norm_weight is None) != (k_norm_weight is None):
        raise UnsupportedError("q_norm_weight and k_norm_weight must be given together")
    q, k, v = _heads(op, query, key, value, num_heads, kv_num_heads)
    if q_norm_weight is not None and k_norm_weight is not None:
        q, _ = rms_norm(op, q, q_norm_weight, axis=3, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k, _ = rms_norm(op, k, k_norm_weight, axis=3, epsilon=k_norm_epsilon or qk_norm_epsilon)

    batch, _, rows, _ = op.sizes(q)
    total = Symbolic(op, op.reshape(op.cast(total_sequence_length, DataType.INT64), [1]))
    lengths = _per_sequence(op, seqlens_k, batch) + 1
    prompt = op.Equal(total.value, [rows])  # In a prompt, short sequences are padded on the right.
    if query_seqlens is not None:
        before = lengths - _per_sequence(op, query_seqlens, batch)
    else:
        before = op.like(op.Where(prompt, 0, lengths - rows), lengths)
    positions = before + op.arange(rows)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise UnsupportedError("do_rotary needs cos_cache and sin_cache")
        rotary_ids = positions
        if position_ids is not None:
            rotary_ids = op.reshape(position_ids, [batch, rows])
            if query_seqlens is None:  # For a prompt, the kernel reads only the first position id.
                counted = op.Slice(rotary_ids, [0, 0], [1, 1], [0, 1]) + op.arange(rows)
                rotary_ids = op.like(op.Where(prompt, counted, rotary_ids), rotary_ids)
        elif query_seqlens is not None:  # Padding must not run off the end of the tables.
            rotary_ids = op.Min(rotary_ids, lengths - 1)
        angles = [
            op.Unsqueeze(op.Gather(of_rank(t, 2), rotary_ids), [1]) for t in (cos_cache, sin_cache)
        ]
        q = rotated(op, q, angles[0], angles[1], rotary_interleaved)
        if dims(k)[2] != dims(q)[2]:
            angles = [op.Slice(table, [0], [op.size(k, 2)], [2]) for table in angles]
        k = rotated(op, k, angles[0], angles[1], rotary_interleaved)

    # A layer that shares another layer's cache has no new keys.
    new_count = op.size(k, 2)
    new = op.like(op.Where(op.Equal([new_count], op.const([0])), lengths, before), lengths)
    end = lengths if query_seqlens is not None else new + new_count
    capacity = 0 if past_key is None else op.size(of_rank(past_key, 4), 2)
    window = local_window_size if sliding_window_cache else 0
    first = _evicted(op, new, capacity, window) if window else 0
    fits = op.And(op.GreaterOrEqual(new, 0), op.LessOrEqual(new - first, capacity))
    fits = op.And(fits, op.And(op.Greater(lengths, 0), op.LessOrEqual(lengths, total)))
    spans = _Spans(first, require(op, new, fits, "lengths that fit the cache"), end)
    columns = op.arange(total)
    keys, values = _gather_cache(op, [(past_key, k), (past_value, v)], spans, columns)
    kept = op.arange(maximum(total, capacity))
    if window:
        kept = op.arange(capacity) + _evicted(op, lengths, capacity, window)
    presents = _gather_cache(op, [(past_key, k), (past_value, v)], spans, kept)

    scores = grouped_product(op, scaled(op, q, scale), transposed(op, keys))
    if softcap > 0:
        scores = op.Tanh(scores / softcap) * softcap
    if attention_bias is not None:
        bias = op.Slice(of_rank(attention_bias, 4), [0, 0], [rows, total], [2, 3])
        scores = op.like(scores + bias, scores)
    ends = op.Unsqueeze(op.Min(positions + 1, lengths) if causal else lengths, [1, 3])
    visible = op.Less(columns, ends)
    if local_window_size >= 0:
        visible = op.And(visible, op.GreaterOrEqual(columns, ends - local_window_size))
    if head_sink is None and smooth_softmax == 1:
        head_sink = op.full([num_heads], 0, dtype(q))
    mask = op.Where(visible, op.cast_like(0, q), -math.inf)
    weights = _softmax(op, op.like(scores + mask, scores), head_sink)
    y = merge_heads(op, grouped_product(op, weights, values))
    return y, *presents, weights if qk_output == 2 else keep_where(op, scores, visible)


def _heads(
    op: Builder, query: Value, key: Value | None, value: Value | None, heads: int, groups: int
) -> list[Value]:
    if key is None or value is None:
        together = split_heads(op, of_rank(query, 3), heads + 2 * groups)
        return list(op.Split(together, [heads, groups, groups], axis=1, _outputs=3))
    pairs = (query, heads), (key, groups), (value, groups)
    return [split_heads(op, of_rank(x, 3), count) for x, count in pairs]


def _per_sequence(op: Builder, x: Value, batch: Size) -> Value:
    return op.reshape(op.cast(x, DataType.INT64), [batch, 1])


def _evicted(op: Builder, lengths: Value, capacity: Size, window: int) -> Value:
    """The number of keys that a sliding cache has evicted. When full, it evicts all that it can."""
    step = capacity - window + 1
    return (op.Max(lengths - capacity, 0) + (step - 1)) / step * step


def _gather_cache(
    op: Builder, pairs: list[tuple[Value | None, Value]], spans: _Spans, positions: Value
) -> list[Value]:
    """Gather `positions` from each pair of a past cache and new rows, with zeros outside both."""
    past, x = pairs[0]
    batch, heads, _, width = op.sizes(x)
    capacity, count = 0 if past is None else op.size(past, 2), op.size(positions, -1)
    # The gather reads from a row of zeros, then the past rows, then the new rows.
    in_past = positions - spans.first + 1
    in_new = positions - spans.new + (capacity + 1)
    rows = op.Where(op.Less(positions, spans.new), op.Max(in_past, 0), in_new)
    rows = op.Where(op.Less(positions, spans.end), rows, 0)
    sizes = [batch, heads, count, width]
    rows = op.Expand(op.reshape(rows, [batch, 1, count, 1]), sizes)
    zeros = op.full([batch, heads, 1, width], 0, dtype(x))
    joined = (op.Concat(zeros, *filter(None, pair), axis=2) for pair in pairs)
    return [op.reshape(op.GatherElements(both, rows, axis=2), sizes) for both in joined]


def _softmax(op: Builder, scores: Value, sink: Value | None) -> Value:
    """Softmax over the keys. A head's sink is the score of an extra key that has no value."""
    if sink is None:
        return op.Softmax(scores, axis=-1)
    batch, heads, rows, columns = op.sizes(scores)
    column = op.Expand(op.reshape(sink, [heads, 1, 1]), [batch, heads, rows, 1])
    weights = op.Softmax(op.Concat(scores, column, axis=3), axis=-1)
    return op.like(op.Slice(weights, [0], [columns], [3]), scores)
