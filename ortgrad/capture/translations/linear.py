"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor
from torch.nn import functional

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translations.fused_attention import fused
from ortgrad.capture.translations.random import kept
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.sizes import product
from ortgrad.graph.values import HALF, dims, rank
from ortgrad.ops.attention import attend, composed, repeat_heads, swap_heads
from ortgrad.ops.norms import widen
from ortgrad.ops.routing import keep_where

adopt(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.matmul)

_KEY_PADDING = 1


@translation(aten.linear.default)
def linear(op: Translator, x: Value, weight: Value, bias: Value | None) -> Value:
    if rank(weight) != 2 or (bias is not None and rank(bias) > 1):
        y = op.MatMul(x, op.Transpose(weight))
        return y if bias is None else y + bias
    *batch, width = op.sizes(x)
    y = op.Gemm(op.reshape(x, [product(batch), width]), weight, bias, transB=1)
    return op.reshape(y, op.result_sizes)


@translation(aten.addmm.default)
def addmm(op: Translator, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    if a.dtype in HALF and alpha != 0 != beta:  # A single Gemm rounds to half precision only once.
        factors = {name: x for name, x in (("alpha", alpha), ("beta", beta)) if x != 1}
        return op.Gemm(a, b, bias, **factors)
    return op.Gemm(a, b, bias) if alpha == beta == 1 else baddbmm(op, bias, a, b, beta, alpha)


@translation(aten.baddbmm.default, aten.addmv.default)
def baddbmm(op: Translator, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    # With beta 0, PyTorch ignores even a NaN in the bias, which is often uninitialised.
    offset = keep_where(op, bias, op.const(False)) if beta == 0 else bias * beta
    return op.MatMul(a, b) * alpha + offset


@decomposition(aten.bilinear.default)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, left, right = weight.shape
    partial = functional.linear(b, weight.reshape(outputs * left, right))
    y = (partial.reshape(*b.shape[:-1], outputs, left) * a.unsqueeze(-2)).sum(-1)
    return y if bias is None else y + bias


@translation(aten.scaled_dot_product_attention.default)
def attention(
    op: Translator,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    if y := fused(op, [query, key, value, mask], dropout, causal, scale):
        return y
    query, key, value = (widen(op, x) for x in (query, key, value))
    width = op.size(query, -1)
    if scale is None and isinstance(width, int):
        scale = 1 / math.sqrt(max(width, 1))
    elif scale is None:
        query, scale = query / op.Sqrt(op.cast_like(width, query)), 1
    keep, boost = None, 0.0 if dropout == 1 else 1 / (1 - dropout)
    if dropout:
        keep = kept(op, dropout, (*op.result.shape[:-1], op.arguments[1].shape[-2]))
    settings: dict[str, Any] = {"scale": float(scale), "causal": causal, "boost": boost}
    leading = [dims(x)[: -3 if enable_gqa else -2] for x in (query, key, value)]
    if len(set(leading)) > 1 or dims(key)[:-1] != dims(value)[:-1] or rank(query) not in (3, 4):
        if enable_gqa:
            key, value = (repeat_heads(op, x, query) for x in (key, value))
        return composed(op, query, key, value, mask, keep, **settings)
    with_heads = (x if rank(x) == 4 else op.Unsqueeze(x, [0]) for x in (query, key, value))
    y = attend(op, *(swap_heads(op, x) for x in with_heads), mask, keep, **settings)
    return op.reshape(swap_heads(op, y), op.result_sizes)


@decomposition(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The inference fast path of `nn.MultiheadAttention`. Nonzero mask entries are masked out."""
    q, k, v = (
        functional.linear(*operands).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = (q / math.sqrt(width // heads)) @ k.transpose(2, 3)
    if mask is not None:
        by_key = mask_type == _KEY_PADDING and mask.dim() == 2
        scores = scores.masked_fill((mask[:, None, None] if by_key else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    y = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (weights.mean(1) if average else weights) if need_weights else None


@decomposition(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any, **settings: Any) -> Tensor:
    """The inference fast path of `nn.TransformerEncoderLayer`."""
    projections, (gelu, norm_first, eps), weights = rest[:4], rest[4:7], rest[7:15]
    settings.update(zip(("mask", "mask_type"), rest[15:], strict=False), need_weights=False)

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *projections, **settings)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *weights[4:6])
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *weights[6:])

    for block, (scale, shift) in ((attend, weights[:2]), (feed_forward, weights[2:4])):
        if norm_first:
            x = x + block(torch.layer_norm(x, [width], scale, shift, eps))
        else:
            x = torch.layer_norm(x + block(x), [width], scale, shift, eps)
    return x
