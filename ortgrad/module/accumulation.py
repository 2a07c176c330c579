"""The gradients that a `TrainStep` accumulates between updates."""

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
        self.length = 1  # The number of batches in an update, by which each loss is divided.
        self.batches = 0
        self.sums: dict[Tensor, Tensor] = {}

    def cotangent(self, one: Tensor) -> Tensor:
        """The cotangent that `scaler.scale(loss / length).backward()` gives the loss."""
        scaled = self.scaler.scale(one).to(one.dtype) if self.scaler else one
        return scaled / self.length

    def add(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Add a batch's gradients. They may become the sums, so they must not share memory."""
        sums = map(self.sums.setdefault, parameters, gradients)
        if pairs := [
            (old, new) for old, new in zip(sums, gradients, strict=True) if old is not new
        ]:
            internals.add_all(*zip(*pairs, strict=True))
        self.batches += 1

    def backward(self, loss: Tensor, trained: Iterable[Tensor]) -> None:
        """Add a batch's gradients through autograd. Call this inside `as_grad`."""
        if not loss.requires_grad:
            raise OrtgradError(NO_PARAMETERS)
        try:
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward(self.cotangent(torch.ones_like(loss)))
        except BaseException:  # Some sums already include a part of this batch.
            self.clear()
            raise
        self.sums = {p: p.grad.to_dense() for p in trained if p.grad is not None}
        if not self.sums:
            raise OrtgradError(NO_PARAMETERS)
        self.batches += 1

    @contextlib.contextmanager
    def as_grad(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Put the sums in `.grad` for the block, where autograd, DDP and a scaler expect them."""
        previous = {p: p.grad for p in parameters}
        try:
            for p in previous:
                p.grad = self.sums.get(p)
            yield
        finally:
            for p, grad in previous.items():
                p.grad = grad

    def clear(self) -> None:
        self.sums, self.batches = {}, 0
