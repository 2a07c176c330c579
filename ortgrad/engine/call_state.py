"""What a forward pass keeps for its backward pass, besides the tensors that autograd saves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.engine.program import Plan
from ortgrad.engine.replay import Replay
from ortgrad.errors import OrtgradError


class CallState(NamedTuple):
    """The state of one call of `ORTFunction`."""

    plan: Plan
    intermediates: list[Any]  # Empty under saved-tensor hooks, where autograd saves them.
    unsaved: list[Tensor]  # The inputs at `plan.unsaved`: parameters, and `unsaved_reference`s.
    versions: list[int]  # Their version counters at the time of the call.
    replay: Replay

    def inputs(
        self,
        saved: Sequence[Tensor],
        positions: Sequence[int],
        cause: Exception | None = None,
        checked: Sequence[int] | None = None,
    ) -> list[Tensor]:
        """The program's inputs at these positions, with their autograd history.

        It raises if an unsaved input among `checked`, or else among `positions`, has been edited.
        """
        inputs = dict(zip(self.plan.saved, saved, strict=False))
        for position, x, version in zip(
            self.plan.unsaved, self.unsaved, self.versions, strict=True
        ):
            is_checked = position in (positions if checked is None else checked)
            if is_checked and internals.versions([x]) != [version]:
                raise OrtgradError(
                    "One of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: an input of shape {list(x.shape)}. Edit a clone instead."
                ) from cause
            inputs[position] = getattr(x, "connected", x)
        return [inputs[position] for position in positions]


def unsaved_reference(x: Tensor) -> Tensor:
    """A reference to an input that is not saved, through which a second derivative can reach it.

    Saving the input would make an in-place edit an error, where eager allows one. Keeping the
    tensor itself would make `x += module(x)` a reference cycle.
    """
    if not x.requires_grad:
        return x.detach() if x.is_floating_point() else x
    reference = x.detach()  # This shares the version counter of `x`, and the view has its history.
    reference.connected = internals.untracked_view(x, x.shape)  # type: ignore[attr-defined]
    return reference
