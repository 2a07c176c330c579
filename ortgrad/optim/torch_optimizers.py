"""Reading a `torch.optim` instance, and refusing what its graph would not do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer, SparseAdam

from ortgrad import torch_internals as internals
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.optim.rules import DEFAULTS

REMEDY = "Train with ORTModule, which takes any optimizer."
CHOOSE_KERNELS = ("foreach", "fused", "capturable")  # They leave the formula as it is.
_KINDS = {SGD: "sgd", Adam: "adam", AdamW: "adamw"}
_KNOWN = {kind: {*DEFAULTS[name], *CHOOSE_KERNELS} for kind, name in _KINDS.items()}


def has_rule(optimizer: Optimizer) -> bool:
    """Whether its update is written out as a `Rule`. Any other optimizer's is traced."""
    return type(optimizer) in _KINDS


def listed_optimizers(given: Any) -> list[Any]:
    """One optimizer or several, which must have no parameter in common."""
    optimizers = list(given) if isinstance(given, list | tuple) and given else [given]
    seen: set[int] = set()
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"Expected a torch.optim instance, not {type(optimizer).__name__}.")
        own = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if own & seen:
            raise OrtgradError("A parameter is in two of the optimizers. Give each to one.")
        seen |= own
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
        # A scheduler may add a key of its own, but to the groups only.
        for option in optimizer.defaults.keys() - known if known else ["differentiable"]:
            if any(group.get(option) for group in optimizer.param_groups):
                reason = f"its option `{option}` has no graph"
    if reason:
        raise UnsupportedError(reason, Source(type(optimizer).__name__), REMEDY)


def steps_done(state: Mapping[str, Any]) -> int:
    """SGD keeps no count. It only tells its first step from the others."""
    return int(state.get("step", state.get("momentum_buffer") is not None))
