"""Inspecting a `torch.optim` instance, and refusing one that a graph cannot reproduce."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer, SparseAdam

from ortgrad import torch_internals as internals
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.optim.hyperparameters import DEFAULTS

REMEDY = "Train with ORTModule, which takes any optimizer."
KERNEL_OPTIONS = ("foreach", "fused", "capturable")  # They do not change the formula.
_KINDS = {SGD: "sgd", Adam: "adam", AdamW: "adamw"}
_KNOWN = {kind: {*DEFAULTS[name], *KERNEL_OPTIONS} for kind, name in _KINDS.items()}


def has_rule(optimizer: Optimizer) -> bool:
    """Whether its update is written out as a `Rule`. Any other optimizer's is traced."""
    return type(optimizer) in _KINDS


def listed_optimizers(given: Any) -> list[Any]:
    """One optimizer or several, as a list. They must have no parameter in common."""
    optimizers = list(given) if isinstance(given, list | tuple) and given else [given]
    seen: set[int] = set()
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"Expected a torch.optim instance, not {type(optimizer).__name__}.")
        ids = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if ids & seen:
            raise OrtgradError("A parameter is in two of the optimizers. Give each to one.")
        seen |= ids
    return optimizers


def check_optimizer(optimizer: Optimizer) -> None:
    reason, known = None, _KNOWN.get(type(optimizer))
    if known is None and isinstance(optimizer, LBFGS):
        reason = "it calls the model again and again, through a closure"
    elif known is None and isinstance(optimizer, SparseAdam):
        reason = "it takes only sparse gradients"
    elif known is None and not {"state", "param_groups"} <= vars(optimizer).keys():
        reason = "it keeps its state or its groups in another object"
    elif internals.has_step_hooks(optimizer):
        reason = "it has a step hook, which is Python code"
    elif internals.has_replaced_step(optimizer):
        reason = "its `step` has been replaced by Python code"
    else:
        # Only keys of `defaults` are options, since a scheduler may add its own to the groups.
        for option in optimizer.defaults.keys() - known if known else ["differentiable"]:
            if any(group.get(option) for group in optimizer.param_groups):
                reason = f"its option `{option}` has no graph"
    if reason:
        raise UnsupportedError(reason, Source(type(optimizer).__name__), REMEDY)


def steps_done(state: Mapping[str, Any]) -> int:
    """The number of steps taken. SGD keeps no count, so it gives 1 for any number above 0."""
    return int(state.get("step", state.get("momentum_buffer") is not None))
