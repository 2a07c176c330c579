"""Attention as one operator, for a target that calls PyTorch's fused kernels."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value

from ortgrad.capture.attention import Plan, Signature, as_plan, draw_plan
from ortgrad.capture.libraries import Family, is_offered
from ortgrad.capture.modes import outside_capture
from ortgrad.capture.symbolic import Call, Layout
from ortgrad.capture.translations.random import draws_as_eager
from ortgrad.capture.translator import Translator
from ortgrad.graph.values import dims
from ortgrad.ops.attention import fused_attend, swap_heads
from ortgrad.torch_internals import size_hint


def fused(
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
