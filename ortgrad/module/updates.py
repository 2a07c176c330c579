"""From a `TrainStep`'s gradients to new weights: unscaling, clipping and each optimizer."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ortgrad.engine.compilation import Compilation
from ortgrad.module.accumulation import Accumulation
from ortgrad.module.fused_update import FusedUpdate
from ortgrad.module.traced_update import TracedUpdate
from ortgrad.optim.torch_optimizers import check_optimizer, has_rule


class Updates:
    def __init__(self, optimizers: Sequence[Optimizer], max_grad_norm: float | None) -> None:
        self.optimizers, self.max_grad_norm = optimizers, max_grad_norm
        self.check()
        # A single optimizer sees every gradient, so its graph can do the clipping.
        alone = len(optimizers) == 1 and has_rule(optimizers[0])
        self.fused = FusedUpdate(optimizers[0], max_grad_norm) if alone else None
        self._updates = [self.fused or _update_for(optimizer) for optimizer in optimizers]

    def check(self) -> None:
        for optimizer in self.optimizers:
            check_optimizer(optimizer)

    def parameters(self) -> list[Tensor]:
        return [p for x in self.optimizers for group in x.param_groups for p in group["params"]]

    def apply(self, accumulation: Accumulation, compilation: Compilation) -> list[bool]:
        """Consume the accumulated gradients. Returns whether each optimizer has taken its step."""
        sums, scaler = accumulation.sums, accumulation.scaler
        steps = [_OptimizerProxy(update, sums, compilation) for update in self._updates]
        clip = None if self.fused else self.max_grad_norm
        with _uninterrupted(), contextlib.ExitStack() as stack:
            stack.callback(accumulation.clear)
            active = [step for step in steps if step.has_gradients]
            with accumulation.as_grad(sums if scaler or clip else ()):
                if scaler and active:
                    for step in active:
                        scaler.unscale_(step)  # type: ignore[arg-type]
                    stack.callback(scaler.update)
                if clip:
                    torch.nn.utils.clip_grad_norm_(sums, clip)
            for step in active:
                scaler.step(step) if scaler else step.step()  # type: ignore[arg-type]
        return [step.taken for step in steps]


def _update_for(optimizer: Optimizer) -> FusedUpdate | TracedUpdate:
    return FusedUpdate(optimizer, None) if has_rule(optimizer) else TracedUpdate(optimizer)


class _OptimizerProxy:
    """One update, with as much of an optimizer's interface as a `GradScaler` needs."""

    def __init__(
        self,
        update: FusedUpdate | TracedUpdate,
        sums: Mapping[Tensor, Tensor],
        compilation: Compilation,
    ) -> None:
        self._update, self._sums, self._observer = update, sums, compilation
        self.param_groups, self.taken = update.optimizer.param_groups, False
        self.has_gradients = any(p in sums for group in self.param_groups for p in group["params"])

    def step(self) -> None:
        self._update.apply(self._sums, self._observer)
        self.taken = True


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C until the block ends, since an update of several calls cannot be undone."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
