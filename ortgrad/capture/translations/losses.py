"""Losses. PyTorch decomposes `cross_entropy`, with its label smoothing, into other operators."""

from __future__ import annotations

from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.translations.indexing import nonnegative
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.values import rank
from ortgrad.ops.losses import binary_cross_entropies
from ortgrad.ops.routing import keep_where, stop_gradient

NONE, MEAN, SUM = range(3)


def reduced(loss: Tensor, reduction: int) -> Tensor:
    return loss if reduction == NONE else loss.mean() if reduction == MEAN else loss.sum()


@translation(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    op: Translator, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value]:
    x, weight = op.promote(x, weight)
    axis = min(1, rank(x) - 1)
    target = op.cast(target, DataType.INT64)
    target = op.Unsqueeze(target, [axis]) if rank(target) < rank(x) else target
    counted = op.Not(op.Equal(target, ignored))
    classes = nonnegative(op, op.Where(counted, target, 0))
    losses, weights = -op.GatherElements(x, classes, axis=axis), op.cast_like(counted, x)
    if weight is not None:
        weights = weights * op.Gather(stop_gradient(op, weight), classes)
        losses = losses * weights
    losses, total = keep_where(op, losses, counted), op.ReduceSum(weights, keepdims=0)
    if reduction == NONE:
        return [op.reshape(losses, op.result_sizes), total]
    loss = op.ReduceSum(losses, keepdims=0)
    return [loss / total if reduction == MEAN else loss, total]


@decomposition(aten.mse_loss.default)
def mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced((x - target) ** 2, reduction)


@decomposition(aten.huber_loss.default)
def huber_loss(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    distance = (x - target).abs()
    near = torch.where(distance < delta, x - target, 0)
    loss = torch.where(distance < delta, 0.5 * near**2, delta * (distance - delta / 2))
    return reduced(loss, reduction)


@decomposition(aten.smooth_l1_loss.default)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    if beta == 0:
        return reduced((x - target).abs(), reduction)
    return huber_loss(x, target, reduction, beta) / beta


@decomposition(aten.binary_cross_entropy_with_logits.default)
def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Any = None, positive: Any = None, reduction: int = MEAN
) -> Tensor:
    log_sigmoid = aten.log_sigmoid(x)
    if positive is not None:
        log_sigmoid = log_sigmoid * ((positive - 1) * target + 1)
    loss = (1 - target) * x - log_sigmoid
    return reduced(loss if weight is None else loss * weight, reduction).to(target.dtype)


@translation(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    op: Translator, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    x, target, weight = op.promote(x, target, weight)
    loss = binary_cross_entropies(op, x, op.reshape_like(target, x))
    loss = loss if weight is None else loss * weight
    if reduction == NONE:
        return loss
    total = op.ReduceSum(loss, keepdims=0)
    return total / op.numel(loss) if reduction == MEAN else total


@decomposition(aten.soft_margin_loss.default)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced(-aten.log_sigmoid(x * target), reduction).to(x.dtype)


def _hinge(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 0)


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(1, -1)


@decomposition(aten.multi_margin_loss.default)
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    scores, classes = _rows(x), target.reshape(-1, 1)
    others = torch.arange(scores.shape[1], device=x.device) != classes
    terms = _hinge(torch.where(others, margin - scores.gather(1, classes) + scores, 0))
    loss = (terms if p == 1 else terms * terms).mean(1)
    loss = loss if weight is None else loss * weight.detach()[classes[:, 0]]
    return reduced(loss if target.dim() else loss[0], reduction)


@decomposition(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """Each row of `target` lists classes, and ends at its first -1."""
    scores, classes = _rows(x), _rows(target)
    listed = (classes == -1).cumsum(1) == 0
    classes = classes.masked_fill(~listed, 0)
    is_target = torch.zeros_like(classes).scatter_add(1, classes, listed.long()) > 0
    margins = 1 - scores.gather(1, classes)[:, :, None] + scores[:, None]
    terms = _hinge(torch.where(listed[:, :, None] & ~is_target[:, None], margins, 0))
    loss = terms.sum((1, 2)) / scores.shape[1]
    flags = is_target.reshape(target.shape).to(x.dtype)
    return reduced(loss if x.dim() == 2 else loss[0], reduction), flags
