"""Loading the optimizer's part of a training state into a `torch.optim` optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType
from torch import Tensor, nn
from torch.optim import Optimizer

from ortgrad.errors import OrtgradError
from ortgrad.export.folder import layout
from ortgrad.export.folder.accumulation import is_accumulation
from ortgrad.export.folder.layout import LAG, OPTIMIZER, STEP, State, rate_name
from ortgrad.export.from_torch.traced_optimizer import FIRST, TracedStep
from ortgrad.export.from_torch.tracing import weights_of
from ortgrad.names import quoted
from ortgrad.ops.optimizer_update import Rule
from ortgrad.optim.torch_optimizers import has_rule, listed_optimizers
from ortgrad.optim.tracing import places
from ortgrad.optim.tracing.places import GRADIENT, GROUP, PARAMETER, STATE, Place

Writes = Iterator[tuple[Place, Any]]
_SCALING = (layout.LOSS_SCALE, layout.GOOD_BATCHES)


def as_tensor(data: np.ndarray) -> Tensor:
    """Copy an array to a tensor. bfloat16 becomes float32: PyTorch cannot take it from NumPy."""
    return torch.tensor(data.astype("f4") if data.dtype == DataType.BFLOAT16.numpy() else data)


def optimizer_writes(module: nn.Module, given: Any, state: State) -> list[Callable[[], None]]:
    """Return the assignments that restore the optimizers.

    None has run yet, so a state that does not fit raises before anything changes.
    """
    optimizers, names = listed_optimizers(given), {x: key for key, x in weights_of(module).items()}
    remaining = {name: data for name, data in state.items() if name.startswith(OPTIMIZER)}
    # In PyTorch, loss scaling and accumulation belong to the training loop.
    remaining = {
        n: data for n, data in remaining.items() if not (n in _SCALING or is_accumulation(n))
    }
    if STEP not in remaining:
        raise OrtgradError("The state has nothing of an optimizer's.")
    steps, count = int(remaining.pop(STEP)), sum(len(x.param_groups) for x in optimizers)
    rates = iter(rate_name(number, count) for number in range(count))
    writes: list[Callable[[], None]] = []
    for optimizer in optimizers:
        assignments = list(
            (_rule_writes if has_rule(optimizer) else _traced_writes)(
                optimizer, names, remaining, steps
            )
        )
        for number, (group, name) in enumerate(zip(optimizer.param_groups, rates, strict=False)):
            if name in remaining:
                assignments.append(((GROUP, number, "lr"), _take(remaining, name, group["lr"])))
        current = places.flatten(optimizer, {})
        writes += [
            functools.partial(places.write, optimizer, current, *write) for write in assignments
        ]
    if remaining:
        raise OrtgradError(
            f"The optimizer has no place for {quoted(remaining)} of the state. Give one with the "
            "class, the groups and the options that were exported."
        )
    return writes


def _rule_writes(
    optimizer: Optimizer, names: dict[Tensor, str], remaining: State, steps: int
) -> Writes:
    """The assignments for an optimizer with a built-in rule, taken out of `remaining`."""
    members = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    for i, (p, group) in enumerate(members):
        rule, prefix = Rule.of(group), f"{OPTIMIZER}{names.get(p)}."
        done = steps - int(remaining.pop(prefix + LAG, 0))
        if any(prefix + slot in remaining for slot in rule.slots):
            slots = {slot: _take(remaining, prefix + slot, p) for slot in rule.slots}
            if rule.adaptive:
                device = p.device if group["capturable"] or group["fused"] else "cpu"
                yield (STATE, i, "step"), torch.tensor(float(done), device=device)
            for slot, x in slots.items():  # SGD recognises its first step by a missing momentum.
                yield (STATE, i, slot), x if done or rule.adaptive else None


def _traced_writes(
    optimizer: Optimizer, names: dict[Tensor, str], remaining: State, steps: int
) -> Writes:
    """The assignments for an optimizer whose step is traced, taken out of `remaining`."""
    traced, parameters = TracedStep(optimizer, names), places.parameters_of(optimizer)
    if remaining.pop(traced.name(FIRST), False):
        raise OrtgradError("The optimizer's state is set up by the first step, and has had none.")
    trained = {p: p.detach() for p in parameters if p.requires_grad and p in names}
    current, settled = places.flatten(optimizer, trained), traced.settled(trained)
    persistent = [at for at in settled if at[0] not in (PARAMETER, GRADIENT)]
    persistent = [at for at in persistent if at[0] != STATE or parameters[at[1]] in trained]
    reached = {at[1] for at in persistent if at[0] == STATE and traced.name(at) in remaining}
    for place in (at for at in persistent if at[0] != STATE or at[1] in reached):
        name, like = traced.name(place), settled[place]
        if name in remaining or (place not in current and isinstance(like, Tensor)):
            yield place, _take(remaining, name, like)
        elif place not in current or (
            not isinstance(like, Tensor) and like != current[place] and not places.is_number(like)
        ):
            yield place, like


def _take(remaining: State, name: str, like: Any) -> Any:
    if name not in remaining:
        raise OrtgradError(f"The state has no {name!r}. Was it exported with this optimizer?")
    data = remaining.pop(name)
    if not isinstance(like, Tensor):
        return data.item()
    if data.shape != like.shape and (data.size, like.numel()) != (1, 1):
        raise OrtgradError(
            f"{name!r} has shape {list(data.shape)} in the state, but {list(like.shape)} in the "
            "optimizer."
        )
    return torch.empty_like(like).copy_(as_tensor(data))
