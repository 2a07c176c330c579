"""Reading a `torch.optim` instance, and refusing what its graph would not do."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ortgrad import torch_internals as internals
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.export.optimizers import DEFAULTS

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


def overlapping(tensors: Mapping[str, Tensor]) -> tuple[str, str] | None:
    """Two that share memory, so that an update of one is an update of the other."""
    spans = sorted((str(t.device), *_span(t), name) for name, t in tensors.items() if t.numel())
    for first, second in itertools.pairwise(spans):
        if first[0] == second[0] and second[1] < first[2]:
            return first[3], second[3]
    return None


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def loss_of(result: Any) -> Tensor:
    """A module's loss: its result, the first of several, or the one named `loss`."""
    loss = result
    if isinstance(result, Mapping):
        loss = result.get("loss")
    elif hasattr(result, "loss"):
        loss = result.loss
    elif isinstance(result, tuple | list) and result:
        loss = result[0]
    if not isinstance(loss, Tensor):
        found = f"a {type(result).__name__} without one"
    elif not loss.is_floating_point() or any(size != 1 for size in loss.shape):
        found = f"{loss.dtype} of shape {list(loss.shape)}"
    else:
        return loss
    raise OrtgradError(
        "The module must return its loss, a float scalar: alone, first in a tuple, or under the "
        f"name 'loss'. It returns {found}."
    )
