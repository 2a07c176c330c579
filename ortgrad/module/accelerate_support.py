"""Support for a `TrainStep` whose optimizer Hugging Face Accelerate has prepared."""

from __future__ import annotations

import sys
from typing import Any

from ortgrad.errors import OrtgradError


def is_accelerated(optimizer: Any) -> bool:
    """This does not import Accelerate: if it has wrapped an optimizer, it is already loaded."""
    kind = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    return type(optimizer) is kind


def unwrap(optimizer: Any) -> Any:
    return unwrap(optimizer.optimizer) if is_accelerated(optimizer) else optimizer


def accumulation_plan(optimizer: Any, accumulate: int, last: bool) -> tuple[int, bool]:
    """What the loss is divided by, and whether this batch ends in an update.

    `last` says whether the `TrainStep` alone would update now. Accelerate can postpone the update,
    as it does for `optimizer.step()`.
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


def record_step(optimizer: Any, *, skipped: bool) -> None:
    """Accelerate's scheduler does not advance after a step that the scaler has skipped."""
    optimizer._is_overflow = skipped
