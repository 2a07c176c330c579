"""Scaled dot-product attention, and the inference fast paths of the Transformer layers."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor
from torch.nn import functional

from ortgrad.capture.attention import Plan, Signature, as_plan, draw_plan
from ortgrad.capture.library_calls import Family, is_offered
from ortgrad.capture.modes import outside_capture
from ortgrad.capture.symbolic import Call, Layout
from ortgrad.capture.translations.random import draws_as_eager, keep_mask
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.values import dims, rank
from ortgrad.ops.attention import attend, fused_attend, repeat_heads, swap_heads, unfused_attention
from ortgrad.ops.norms import widen
from ortgrad.torch_internals import size_hint

_KEY_PADDING = 1  # The `mask_type` of a key padding mask.


def _fused(
    op: Translator, operands: list[Any], dropout: float, causal: bool, scale: float | None
) -> Value | None:
    """Attention by one of PyTorch's fused kernels, or None if none accepts these operands.

    `operands` holds the query, the key, the value, and the mask or None.
    """
    (query, *_, mask), result = operands, op.result
    shapes = [tuple(x.shape) for x in op.arguments[:3]]
    if dropout == 1 or result.dtype == torch.float64 or any(len(shape) != 4 for shape in shapes):
        return None
    if not is_offered(Family.ATTENTION, result.dtype, result.device):
        return None
    # Comparing symbolic sizes adds guards, so these conditions hold for every call of the graph.
    q, k, v = shapes
    if q[0] != k[0] or k[:3] != v[:3] or q[1] < k[1] or any(0 in dims(x) for x in operands[:3]):
        return None
    if mask is not None:
        shapes.append((*[1] * 3, *op.arguments[3].shape[:-1], k[2])[-4:])
    requires_grad = tuple(op.needs_grad and x in op.tracked for x in operands[: len(shapes)])
    signature = Signature(
        tuple(shapes), requires_grad, result.dtype, result.device, dropout, causal
    )
    example = signature._replace(shapes=tuple(tuple(map(size_hint, s)) for s in shapes))
    if not outside_capture(example.fused_kernels):
        return None
    if mask is not None:
        if mask.dtype == DataType.BOOL:
            mask = op.Where(mask, op.const(0, DataType.FLOAT), -math.inf)
        sizes = [op.size_of(size) for size in shapes[3]]
        mask = op.reshape(op.Expand(op.cast_like(mask, query), sizes), sizes)
    layout = Layout((1,), (1,), torch.int64, torch.device("cpu"))
    plan = as_plan(op.draw(Call.of(attention_plan, *signature), layout))
    # `int` adds a guard on the width, so a different width recompiles.
    scale = 1 / math.sqrt(int(q[3])) if scale is None else float(scale)
    inputs = plan, *(swap_heads(op, x) for x in operands[:3]), mask
    y, *_ = fused_attend(op, *inputs, scale=scale, causal=causal, dropout=float(dropout))
    return swap_heads(op, y)


def attention_plan(*fields: Any) -> torch.Tensor:
    """Make the `plan` input of a FusedAttend node. This is called before each run."""
    signature = Signature(*fields)
    if not (signature.dropout and draws_as_eager()):
        return draw_plan(signature)
    plan, (query, key, *_) = Plan.as_eager(signature.device), signature.shapes
    # Advance the generator as eager does. Its unfused attention drops out float32 weights.
    weights = torch.ones(*query[:3], key[2], dtype=torch.float32, device=signature.device)
    torch.dropout(weights, signature.dropout, True)
    return torch.tensor([plan.number], device="cpu")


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
    if y := _fused(op, [query, key, value, mask], dropout, causal, scale):
        return y
    query, key, value = (widen(op, x) for x in (query, key, value))
    width = op.size(query, -1)
    if scale is None and isinstance(width, int):
        scale = 1 / math.sqrt(max(width, 1))
    elif scale is None:
        query, scale = query / op.Sqrt(op.cast_like(width, query)), 1
    keep, boost = None, 0.0 if dropout == 1 else 1 / (1 - dropout)
    if dropout:
        keep = keep_mask(op, dropout, (*op.result.shape[:-1], op.arguments[1].shape[-2]))
    settings: dict[str, Any] = {"scale": float(scale), "causal": causal, "boost": boost}
    leading = [dims(x)[: -3 if enable_gqa else -2] for x in (query, key, value)]
    if len(set(leading)) > 1 or dims(key)[:-1] != dims(value)[:-1] or rank(query) not in (3, 4):
        if enable_gqa:
            key, value = (repeat_heads(op, x, query) for x in (key, value))
        return unfused_attention(op, query, key, value, mask, keep, **settings)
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
