"""Attention and its gradient, by the kernel that its plan names. See `capture.attention.Plan`.

Operands and results are [batch, length, heads, width]. PyTorch's operators swap the middle axes.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ortgrad.capture.attention import Kernel, Plan
from ortgrad.ops.attention import LSE_ALIGNMENT
from ortgrad.runtime.library.results import Tensors, by_autograd, copy_results
from ortgrad.runtime.session import RunError
from ortgrad.torch_internals import aten

_ALIGNMENT = 8  # In elements, of the rows that the kernels read.


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    out: list[Any],
    plan: int,
    dropout: float,
    causal: int,
    scale: float,
) -> None:
    """`out` has the result, a buffer for each row's log-sum-exp, and one for dropout's state."""
    (y, buffer, state), chosen = out, Plan.of(plan)
    q, k, v, mask = _prepared(chosen.kernel, query, key, value, mask)
    settings, saves, seeds = (dropout, bool(causal)), buffer is not None, list[Tensor]()
    with chosen.drawing(y.device, dropout):
        if chosen.kernel is Kernel.MATH:
            result, sums = _math_attention(q, k, v, mask, *settings, scale), None
        elif chosen.kernel is Kernel.FLASH:
            found = aten._scaled_dot_product_flash_attention.default(
                q, k, v, *settings, scale=scale
            )
            result, sums, seeds = (
                found[0][..., : y.shape[3]],
                found[1],
                [found[6].view(torch.int64)],
            )
        elif chosen.kernel is Kernel.CUDNN:
            attend = aten._scaled_dot_product_cudnn_attention.default
            found = attend(q, k, v, mask, saves, *settings, scale=scale)
            result, sums, seeds = found[0], found[1], found[6:8]
        else:
            attend = aten._scaled_dot_product_efficient_attention.default
            result, sums, seed, offset = attend(q, k, v, mask, saves, *settings, scale=scale)
            # These are on the host, so backward takes them from the plan.
            if dropout and (seed.item(), offset.item()) != (chosen.seed, 0):
                raise RunError("another thread drew random numbers on this device during attention")
    targets, results = [y], [result.transpose(1, 2)]
    if saves and sums is not None:
        targets.append(_log_sum_exp(chosen.kernel, buffer, q))
        results.append(sums)
    if dropout and state is not None and seeds:
        targets += _seeds(chosen.kernel, state)
        results += seeds
    copy_results(targets, results)


def backward(
    dy: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    y: Tensor,
    buffer: Tensor,
    state: Tensor | None,
    *,
    out: Tensors,
    plan: int,
    dropout: float,
    causal: int,
    scale: float,
) -> None:
    """The gradients of the query, the key, the value and the scores."""
    kernel, settings = (chosen := Plan.of(plan)).kernel, (dropout, bool(causal))
    q, k, v, mask = _prepared(kernel, query, key, value, mask)
    dy, y = (_padded(kernel, x).transpose(1, 2) for x in (dy, y))
    *wanted, d_scores = out
    targets = [*(d if d is None else d.transpose(1, 2) for d in wanted), d_scores]
    if kernel is Kernel.MATH:
        whole = mask if mask is None or d_scores is None else mask.expand(d_scores.shape)
        with chosen.drawing(y.device, dropout):
            by_autograd(
                lambda *x: [_math_attention(*x, *settings, scale)], [q, k, v, whole], [dy], targets
            )
        return
    assert d_scores is None or kernel is Kernel.EFFICIENT
    sums, lengths = _log_sum_exp(kernel, buffer, q), (None, None, q.shape[2], k.shape[2])
    seeds = _seeds(kernel, q.new_empty(4, dtype=torch.int64) if state is None else state)
    if kernel is Kernel.FLASH:
        seeds = [
            seeds[0].view(torch.uint64),
            seeds[0][0].view(torch.uint64),
        ]  # The second is unused.
        grad = aten._scaled_dot_product_flash_attention_backward.default
        found = grad(dy, q, k, v, y, sums, *lengths, *settings, *seeds, scale=scale)
        found = [*(d[..., : query.shape[3]] for d in found), None]
    elif kernel is Kernel.CUDNN:
        grad = aten._scaled_dot_product_cudnn_attention_backward.default
        found = [*grad(dy, q, k, v, y, sums, *seeds, mask, *lengths, *settings, scale=scale), None]
    else:
        seeds = [torch.tensor(n, device="cpu") for n in (chosen.seed, 0)]
        grad = aten._scaled_dot_product_efficient_attention_backward.default
        wants = [d is not None for d in out]
        found = grad(dy, q, k, v, mask, y, sums, *seeds, dropout, wants, bool(causal), scale=scale)
    copy_results(targets, found)


def _math_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """PyTorch's math backend, which materialises all the scores."""
    *rest, scale = rest  # type: ignore[assignment]
    attend = aten._scaled_dot_product_attention_math.default
    return attend(q, k, v, *rest, scale=scale, enable_gqa=q.shape[1] != k.shape[1])[0]


def _prepared(kernel: Kernel, *operands: Any) -> list[Any]:
    """The operands in the layout that `scaled_dot_product_attention` gives this kernel."""
    *given, mask = operands
    q, k, v = (_padded(kernel, x).transpose(1, 2) for x in given)
    if kernel is Kernel.EFFICIENT and mask is not None:
        if padding := -mask.shape[3] % _ALIGNMENT:
            mask = functional.pad(mask, [0, padding])[..., :-padding]
        mask = mask.expand(*q.shape[:3], k.shape[2])
    return [q, k, v, mask]


def _padded(kernel: Kernel, x: Tensor) -> Tensor:
    """Pad or copy `x` so that its rows have the alignment that the kernel needs."""
    if kernel is Kernel.FLASH and (padding := -x.shape[3] % _ALIGNMENT):
        return functional.pad(x, [0, padding])
    steps = x.storage_offset(), *x.stride()[:3]
    aligned = x.stride(3) == 1 and not any(n * x.itemsize % 16 for n in steps)
    return x if aligned or kernel is Kernel.MATH else x.clone(memory_format=torch.contiguous_format)


def _log_sum_exp(kernel: Kernel, buffer: Tensor, q: Tensor) -> Tensor:
    """The log-sum-exps, as this kernel lays them out."""
    batch, heads, rows, _ = q.shape
    rows += -rows % LSE_ALIGNMENT if kernel is Kernel.EFFICIENT else 0
    shape = [batch, heads, rows, *[1] * (kernel is Kernel.CUDNN)]
    return buffer[: math.prod(shape)].view(shape)


def _seeds(kernel: Kernel, state: Tensor) -> list[Tensor]:
    """The generator's seed and offset. cuDNN takes two tensors, each aligned to 16 bytes."""
    return [state[0], state[2]] if kernel is Kernel.CUDNN else [state[:2]]
