"""What Accelerate and DistributedDataParallel have wrapped around a `TrainStep`'s parts."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ortgrad.errors import OrtgradError, Source, UnsupportedError


def is_accelerated(optimizer: Any) -> bool:
    """Accelerate is not imported for this: whoever has such an optimizer has done so."""
    kind = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    return type(optimizer) is kind


def bare(optimizer: Any) -> Any:
    return bare(optimizer.optimizer) if is_accelerated(optimizer) else optimizer


def accelerated_plan(optimizer: Any, accumulate: int, last: bool) -> tuple[int, bool]:
    """What the loss is divided by, and whether this batch ends in an update.

    `last` is the step's own answer. As under `optimizer.step()`, Accelerate can put it off.
    """
    state = optimizer.gradient_state
    if state.num_steps == 1:
        return accumulate, last and state.sync_gradients
    if accumulate not in (1, state.num_steps):
        raise OrtgradError(
            f"`accumulate` is {accumulate}, but the Accelerator accumulates {state.num_steps} "
            "batches. Set only one of them."
        )
    ends = state.sync_with_dataloader and state.end_of_dataloader
    return state.num_steps, (last or ends) and state.sync_gradients


def tell_accelerate(optimizer: Any, *, skipped: bool) -> None:
    """Its scheduler stands still after a step that the scaler has skipped."""
    optimizer._is_overflow = skipped


def replica(module: nn.Module) -> nn.Module:
    """The module that this process runs."""
    inner = module.module if isinstance(module, DistributedDataParallel) else module
    for layer in inner.modules():
        where = Source(type(layer).__name__)
        if isinstance(layer, DistributedDataParallel):
            remedy = "Put it around the whole module, the loss included."
            raise UnsupportedError("it wraps only a part of the module", where, remedy)
        if type(layer).__module__.startswith("torch.distributed"):
            reason = "TrainStep shares gradients only through DistributedDataParallel"
            raise UnsupportedError(reason, where, "Use ORTModule.")
    return inner


@contextlib.contextmanager
def running(ddp: DistributedDataParallel, call: Callable[..., Any], sync: bool) -> Iterator[None]:
    """Have DDP call this in place of its module. Its buffers, buckets and hooks work as ever."""
    if type(ddp).forward is not DistributedDataParallel.forward or ddp._forward_hooks:
        reason = "it has a forward or a forward hook of its own"
        raise UnsupportedError(reason, Source(type(ddp).__name__), "Move that to its module.")
    vars(ddp)["module"] = _StandIn(ddp.module, call)
    try:
        with contextlib.nullcontext() if sync else ddp.no_sync():
            yield
    finally:
        del vars(ddp)["module"]


class _StandIn:
    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self._module, self.forward = module, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
