"""Bodies for normalisations that are fused with a sum, an embedding or a gate."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.gradients.contrib.bodies import fused, of_rank, refuse
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import dtype, rank
from ortgrad.ops.activations import silu
from ortgrad.ops.norms import group_norm, layer_norm, rms_norm, widen


def _sum(op: Builder, x: Value, *terms: Value | None) -> Value:
    """Add the terms that are present to `x`. They must broadcast to its shape."""
    for term in filter(None, terms):
        x = op.like(x + widen(op, term), x)
    return x


@fused("BiasAdd")
def bias_add(op: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return op.cast_like(_sum(op, widen(op, x), bias, skip), x)


@fused("SkipLayerNormalization")
def skip_layer_normalization(
    op: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _sum(op, widen(op, x), skip, bias)
    scale, shift = widen(op, gamma), beta and widen(op, beta)
    y, mean, inverse = layer_norm(op, total, scale, shift, axis=rank(x) - 1, epsilon=epsilon)
    return op.cast_like(y, x), *_statistics(op, mean, inverse), op.cast_like(total, x)


@fused("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    op: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _sum(op, widen(op, x), skip, bias)
    y, inverse = rms_norm(op, total, widen(op, gamma), axis=rank(x) - 1, epsilon=epsilon)
    statistics = _statistics(op, op.zeros_like(inverse), inverse)
    return op.cast_like(y, x), *statistics, op.cast_like(total, x)


def _statistics(op: Builder, *values: Value) -> list[Value]:
    return [op.cast(x, DataType.FLOAT) for x in values]


@fused("EmbedLayerNormalization")
def embed_layer_normalization(
    op: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    """Return the output, the number of tokens in each sequence, and the sum of the embeddings."""
    batch, length = op.sizes(of_rank(input_ids, 2))
    total = _sum(
        op,
        widen(op, op.Gather(words, input_ids)),
        op.Gather(positions, position_ids or op.arange(length)),
        segment_ids and segments and op.Gather(segments, op.reshape(segment_ids, [batch, length])),
    )
    y, _, _ = layer_norm(op, total, widen(op, gamma), widen(op, beta), axis=2, epsilon=epsilon)
    if mask is None:
        counts = op.full([batch], 0, DataType.INT32)
    else:
        counts = op.ReduceSum(op.cast(op.Equal(mask, 1), DataType.INT32), [1], keepdims=0)
    return op.cast_like(y, words), op.reshape(counts, [batch]), op.cast_like(total, words)


@fused("GatedRMSNorm", wide=True)
def gated_rms_norm(
    op: Builder,
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Value:
    refuse(**{f"activation {activation!r}": activation not in ("silu", "swish", "sigmoid")})
    *leading, hidden = op.sizes(x)
    width = op.size(of_rank(scale, 1), 0)
    heads = op.reshape(x, [*leading, hidden // width, width])
    y, _ = rms_norm(op, heads, scale, axis=rank(x), epsilon=epsilon)
    gate = op.Sigmoid(gate) if activation == "sigmoid" else silu(op, gate)
    return op.reshape_like(y, x) * op.reshape_like(gate, x)


@fused("GroupNorm", wide=True)
def group_normalization(
    op: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    x = op.Transpose(of_rank(x, 4), perm=[0, 3, 1, 2]) if channels_last else of_rank(x, 4)
    gamma, beta = op.cast(gamma, dtype(x)), op.cast(beta, dtype(x))
    y, _, _ = group_norm(op, x, gamma, beta, groups=groups, epsilon=epsilon)
    y = silu(op, y) if activation else y
    return op.Transpose(y, perm=[0, 2, 3, 1]) if channels_last else y


@fused("SkipGroupNorm", wide=True)
def skip_group_normalization(
    op: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    refuse(**{"channels_last=0": not channels_last})
    total = _sum(op, of_rank(x, 4), op.Unsqueeze(skip, [1, 2]) if rank(skip) == 2 else skip, bias)
    y = group_normalization(
        op, total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon
    )
    return y, total
