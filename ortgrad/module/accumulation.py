"""The gradients that a `TrainStep` holds between updates."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.amp import GradScaler

from ortgrad import torch_internals as internals
from ortgrad.errors import OrtgradError

NO_PARAMETERS = "The loss depends on none of the optimizer's parameters."


class Accumulation:
    """Sums of gradients, kept apart from `.grad` so that no `zero_grad` can lose them."""

    def __init__(self, scaler: GradScaler | None) -> None:
        self.scaler = scaler
        self.length = 1  # What each loss is divided by.
        self.batches = 0
        self.sums: dict[Tensor, Tensor] = {}

    def cotangent(self, one: Tensor) -> Tensor:
        """What `scaler.scale(loss / length).backward()` hands to the loss."""
        scaled = self.scaler.scale(one).to(one.dtype) if self.scaler else one
        return scaled / self.length

    def add(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Count a batch. Its gradients must have memory of their own."""
        held = map(self.sums.setdefault, parameters, gradients)
        if pairs := [
            (old, new) for old, new in zip(held, gradients, strict=True) if old is not new
        ]:
            internals.add_all(*zip(*pairs, strict=True))
        self.batches += 1

    def backward(self, loss: Tensor, trained: Iterable[Tensor]) -> None:
        """Count a batch through autograd, inside `as_grad`."""
        if not loss.requires_grad:
            raise OrtgradError(NO_PARAMETERS)
        try:
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward(self.cotangent(torch.ones_like(loss)))
        except BaseException:  # Some sums have a part of this batch in them.
            self.clear()
            raise
        self.sums = {p: p.grad.to_dense() for p in trained if p.grad is not None}
        if not self.sums:
            raise OrtgradError(NO_PARAMETERS)
        self.batches += 1

    @contextlib.contextmanager
    def as_grad(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Show the sums as `.grad`, where autograd, DDP and a scaler look for them."""
        own = {p: p.grad for p in parameters}
        try:
            for p in own:
                p.grad = self.sums.get(p)
            yield
        finally:
            for p, grad in own.items():
                p.grad = grad

    def clear(self) -> None:
        self.sums, self.batches = {}, 0
