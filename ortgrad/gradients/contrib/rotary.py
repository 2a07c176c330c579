"""Bodies for rotary position embeddings."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType, Value

from ortgrad.autodiff.registry import register_tables
from ortgrad.errors import UnsupportedError
from ortgrad.gradients.contrib.bodies import fused, of_rank, refuse
from ortgrad.graph.builder import Builder
from ortgrad.graph.checks import require
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import dims, rank

register_tables("RotaryEmbedding", (2, 3), MICROSOFT)
register_tables("MRotaryEmbedding", (2, 3), MICROSOFT)
register_tables("RotaryEmbedding", (1, 2))


def rotated(op: Builder, x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotate the leading features of the last axis in pairs, one pair for each angle."""
    *leading, width = op.sizes(x)
    half = op.size(cos, -1)
    if width != 2 * half:
        rotary_part, rest = op.Split(x, [2 * half, width - 2 * half], axis=-1, _outputs=2)
    else:
        rotary_part, rest = x, None
    axis = -1 if interleaved else -2
    pairs = op.reshape(rotary_part, [*leading, half, 2] if interleaved else [*leading, 2, half])
    a, b = op.Split(pairs, [1, 1], axis=axis, _outputs=2)
    cos, sin = op.Unsqueeze(cos, [axis]), op.Unsqueeze(sin, [axis])
    a_cos, a_sin, b_cos, b_sin = (op.like(p * t, p) for p in (a, b) for t in (cos, sin))
    result = op.Concat(a_cos - b_sin, a_sin + b_cos, axis=axis)
    result = op.reshape(result, [*leading, 2 * half])
    return result if rest is None else op.like(op.Concat(result, rest, axis=-1), x)


@fused("RotaryEmbedding", wide=True)
def rotary_embedding(
    op: Builder,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,  # No kernel reads it.
) -> Value:
    refuse(is_packed_batching=is_packed_batching)
    positions = op.cast(position_ids, DataType.INT64)
    if rank(positions) < 2:  # A single id is the position of the first token.
        positions = op.reshape(positions, [1, 1]) + op.arange(op.size(x, -2))
    cos, sin = (op.Gather(of_rank(table, 2), positions) for table in (cos_cache, sin_cache))
    return _rotate_heads(op, x, cos, sin, interleaved, num_heads, rotary_embedding_dim)


@fused("MRotaryEmbedding", wide=True)
def multimodal_rotary_embedding(
    op: Builder,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: list[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """Each angle is read at one of a token's three positions: in time, height or width."""
    refuse(is_packed_batching=is_packed_batching)
    streams = np.repeat([0, 1, 2], mrope_section)
    if mrope_layout:
        streams[:] = 0
        for stream in (1, 2):
            streams[stream : 3 * mrope_section[stream] : 3] = stream
    positions = op.Transpose(of_rank(position_ids, 3), perm=[1, 2, 0])
    rows = op.Gather(op.cast(positions, DataType.INT64), streams.tolist(), axis=2)
    places = rows * len(streams) + list(range(len(streams)))
    flat = (op.reshape(t, [op.size(t, 0) * len(streams)]) for t in (cos_cache, sin_cache))
    cos, sin = (op.Gather(table, places) * scale for table in flat)
    return _rotate_heads(op, x, cos, sin, interleaved, num_heads, rotary_embedding_dim)


def _rotate_heads(
    op: Builder, x: Value, cos: Value, sin: Value, interleaved: int, heads: Size, rotary_dim: int
) -> Value:
    """Rotate each head of `x`. `cos` and `sin` are [batch, length, pairs]."""
    pairs = dims(cos)[-1]
    if rotary_dim and isinstance(pairs, int) and 2 * pairs != rotary_dim:
        raise UnsupportedError("its caches must have half as many columns as rotary_embedding_dim")
    if rotary_dim and not isinstance(pairs, int):
        fits = op.Equal([2 * op.size(cos, -1)], op.const([rotary_dim]))
        cos = require(op, cos, fits, "caches with half as many columns as rotary_embedding_dim")
    cos, sin = (op.Unsqueeze(table, [1 if rank(x) == 4 else 2]) for table in (cos, sin))
    if rank(x) == 4:
        return rotated(op, x, cos, sin, interleaved)
    batch, length, hidden = op.sizes(x)
    width = hidden // heads if rotary_dim else 2 * op.size(cos, -1)
    split = op.reshape(x, [batch, length, hidden // width, width])
    return op.reshape_like(rotated(op, split, cos, sin, interleaved), x)
