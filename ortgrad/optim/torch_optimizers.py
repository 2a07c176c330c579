"""Reading a `torch.optim` instance, and refusing what its graph would not do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import SGD, Adam, AdamW, Optimizer

from ortgrad import torch_internals as internals
from ortgrad.errors import Source, UnsupportedError
from ortgrad.optim.rules import DEFAULTS

REMEDY = "Train with ORTModule, which takes any optimizer."
_KINDS = {SGD: "sgd", Adam: "adam", AdamW: "adamw"}
_CHOOSE_KERNELS = {"foreach", "fused", "capturable"}  # They leave the formula as it is.


def check_optimizer(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim instance, not {type(optimizer).__name__}.")
    reason = None
    if type(optimizer) not in _KINDS:
        reason = "only torch.optim's own SGD, Adam and AdamW have a graph"
    elif internals.has_step_hooks(optimizer):
        reason = "it has a step hook, which is Python code"
    elif internals.has_replaced_step(optimizer):
        reason = "its `step` has been replaced by Python code"
    else:
        for option in optimizer.defaults.keys() - _KNOWN[type(optimizer)]:
            # A scheduler may add a key of its own, but to the groups only.
            if any(group.get(option) for group in optimizer.param_groups):
                reason = f"its option `{option}` has no graph"
    if reason:
        raise UnsupportedError(reason, Source(type(optimizer).__name__), REMEDY)


_KNOWN = {kind: DEFAULTS[name].keys() | _CHOOSE_KERNELS for kind, name in _KINDS.items()}


def steps_done(state: Mapping[str, Any]) -> int:
    """SGD keeps no count. It only tells its first step from the others."""
    return int(state.get("step", state.get("momentum_buffer") is not None))
