"""Running a program that edits its inputs in place, under saved-tensor hooks.

A checkpoint's hooks run the forward pass again when backward first reads a saved tensor, and stop
it when the last one is saved. That repeats the edits, so both must happen just when eager's would.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.engine.call_state import CallState
from ortgrad.engine.function import ORTFunction, run
from ortgrad.engine.gradient_groups import Gradients
from ortgrad.engine.program import Plan
from ortgrad.engine.replay import Replay
from ortgrad.errors import OrtgradError


class Edits(Protocol):
    """The in-place edits of one call."""

    # The outputs whose gradient makes eager's backward pass read a saved tensor.
    outputs_needing_saved: frozenset[int]

    def before_saving(self, outputs: Sequence[Tensor]) -> None:
        """Make the edits that eager makes before it saves its last tensor."""


def run_checkpointed(
    plan: Plan, inputs: Sequence[Tensor], replay: Replay, edits: Edits
) -> Sequence[Tensor]:
    """As `function.run`, but `edits` gets the outputs before the hooks see any tensor."""
    outputs = run(plan, inputs, replay, functools.partial(_apply, edits))
    if not plan.has_backward:
        edits.before_saving(outputs)
    return outputs


class _CheckpointedORTFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edits: Edits, state: CallState, *inputs: Tensor) -> Any:
        outputs = ORTFunction.forward(ctx, state, *inputs)
        edits.before_saving(outputs)  # Autograd calls the hooks only after `forward` returns.
        ctx.outputs_needing_saved = edits.outputs_needing_saved
        if edits.outputs_needing_saved and not (
            state.plan.saved or state.plan.intermediate_devices
        ):
            # With nothing saved, a checkpoint would not run again and repeat the edits.
            ctx.save_for_backward(torch.empty(0))
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        gradients = _without_saved_tensors(ctx.state, ctx.outputs_needing_saved, cotangents)
        if gradients is None:
            return None, *ORTFunction.backward(ctx, *cotangents)
        return None, None, *gradients


_apply = internals.direct_apply(_CheckpointedORTFunction)
internals.never_capture(_CheckpointedORTFunction.backward)


def _without_saved_tensors(
    state: CallState | None, outputs_needing_saved: frozenset[int], cotangents: Gradients
) -> Gradients | None:
    """The gradients, if neither eager nor the backward graph reads a saved tensor for them."""
    used = {i: dy for i, dy in enumerate(cotangents) if dy is not None}
    ordinary = used and not torch.is_grad_enabled() and not internals.is_batched(used[min(used)])
    if state and ordinary and outputs_needing_saved.isdisjoint(used):
        # After an error, `ORTFunction.backward` tries again, and can fall back to PyTorch.
        with contextlib.suppress(OrtgradError):
            backward = state.plan.backwards[tuple(dy is not None for dy in cotangents)]
            if not backward.intermediates and not backward.feeds:
                return backward.run(list(used.values()))
    return None
