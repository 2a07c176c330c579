"""Passing a large backward pass's gradients to autograd one group at a time.

An autograd node returns all its gradients at once. So a program with many weights becomes a chain
of nodes, joined by empty tensors, and each runs only the stages that its own inputs need. Autograd
accumulates one group, and DDP reduces it, before the next is computed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.passes.stages import MAX_STAGES, MIN_GRADIENT_BYTES

Gradients = Sequence[Tensor | None]


def group_inputs(sizes: dict[int, int]) -> list[list[int]]:
    """Groups of input positions, in the order of the backward pass. Small gradients get no groups.

    `sizes` has the bytes of each input's gradient, in the order of the inputs' first use.
    """
    total, before, groups = sum(sizes.values()), 0, dict[int, list[int]]()
    if total < MIN_GRADIENT_BYTES:
        return []
    for position, size in reversed(sizes.items()):
        groups.setdefault(min(before * MAX_STAGES // total, MAX_STAGES - 1), []).append(position)
        before += size
    return list(groups.values()) if len(groups) > 1 else []


def chain_inputs(groups: list[list[int]], inputs: Sequence[Tensor], device: torch.device) -> Tensor:
    """Make a node for each group. Returns the empty tensor at the end of their chain."""
    token: Any = None
    for group in reversed(groups):
        token = _apply(device, token, *map(inputs.__getitem__, group))
    return token


def cotangent_token(groups: Iterator[Gradients], device: torch.device) -> Tensor:
    """The cotangent for the end of a chain.

    It owns the rest of the backward pass, which is therefore freed when autograd drops it.
    """
    token = _empty(device)
    token.groups = groups  # type: ignore[attr-defined]
    return token


def _empty(device: torch.device) -> Tensor:
    """An empty tensor. Its device tells autograd which thread and stream run the next node."""
    return torch.empty(0, dtype=torch.float32, device=device)


class ORTGradients(torch.autograd.Function):
    """One node of the chain. It takes the previous node's token, and one group of inputs."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, *inputs: Tensor | None) -> Tensor:
        ctx.is_last = inputs[0] is None
        return _empty(device)

    @staticmethod
    def backward(ctx: Any, token: Any) -> Any:
        return None, None if ctx.is_last else token, *next(token.groups)


_apply = internals.direct_apply(ORTGradients)
internals.never_capture(ORTGradients.backward)
