"""Putting the optimizer's part of a training file's state back into `torch.optim`."""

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
from ortgrad.ops.updates import Rule
from ortgrad.optim.torch_optimizers import has_rule, listed_optimizers
from ortgrad.optim.tracing import places
from ortgrad.optim.tracing.places import GRADIENT, GROUP, PARAMETER, STATE, Place

Writes = Iterator[tuple[Place, Any]]
_SCALING = (layout.LOSS_SCALE, layout.GOOD_BATCHES)


def as_tensor(data: np.ndarray) -> Tensor:
    """PyTorch takes no bfloat16 from NumPy."""
    return torch.tensor(data.astype("f4") if data.dtype == DataType.BFLOAT16.numpy() else data)


def optimizer_writes(module: nn.Module, given: Any, state: State) -> list[Callable[[], None]]:
    """What would restore the optimizers. If any part does not fit, it raises before all of it."""
    optimizers, names = listed_optimizers(given), {x: key for key, x in weights_of(module).items()}
    left = {name: data for name, data in state.items() if name.startswith(OPTIMIZER)}
    # In PyTorch, scaling and accumulation are the loop's business, and not the optimizer's.
    left = {n: data for n, data in left.items() if not (n in _SCALING or is_accumulation(n))}
    if STEP not in left:
        raise OrtgradError("The state has nothing of an optimizer's.")
    steps, count = int(left.pop(STEP)), sum(len(x.param_groups) for x in optimizers)
    rates = iter(rate_name(number, count) for number in range(count))
    writes: list[Callable[[], None]] = []
    for optimizer in optimizers:
        own = list((_ruled if has_rule(optimizer) else _traced)(optimizer, names, left, steps))
        for number, (group, name) in enumerate(zip(optimizer.param_groups, rates, strict=False)):
            if name in left:
                own.append(((GROUP, number, "lr"), _take(left, name, group["lr"])))
        found = places.contents(optimizer, {})
        writes += [functools.partial(places.write, optimizer, found, *write) for write in own]
    if left:
        raise OrtgradError(
            f"The optimizer has no place for {quoted(left)} of the state. Give one with the class, "
            "the groups and the options that were exported."
        )
    return writes


def _ruled(optimizer: Optimizer, names: dict[Tensor, str], left: State, steps: int) -> Writes:
    members = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    for i, (p, group) in enumerate(members):
        rule, stem = Rule.of(group), f"{OPTIMIZER}{names.get(p)}."
        done = steps - int(left.pop(stem + LAG, 0))
        if any(stem + slot in left for slot in rule.slots):
            slots = {slot: _take(left, stem + slot, p) for slot in rule.slots}
            if rule.adaptive:
                device = p.device if group["capturable"] or group["fused"] else "cpu"
                yield (STATE, i, "step"), torch.tensor(float(done), device=device)
            for slot, x in slots.items():  # SGD tells its first step by having no momentum.
                yield (STATE, i, slot), x if done or rule.adaptive else None


def _traced(optimizer: Optimizer, names: dict[Tensor, str], left: State, steps: int) -> Writes:
    traced, parameters = TracedStep(optimizer, names), places.parameters_of(optimizer)
    if left.pop(traced.name(FIRST), False):
        raise OrtgradError("The optimizer's state is set up by the first step, and has had none.")
    trained = {p: p.detach() for p in parameters if p.requires_grad and p in names}
    now, settled = places.contents(optimizer, trained), traced.settled(trained)
    held = [at for at in settled if at[0] not in (PARAMETER, GRADIENT)]
    held = [at for at in held if at[0] != STATE or parameters[at[1]] in trained]
    reached = {at[1] for at in held if at[0] == STATE and traced.name(at) in left}
    for place in (at for at in held if at[0] != STATE or at[1] in reached):
        name, like = traced.name(place), settled[place]
        if name in left or (place not in now and isinstance(like, Tensor)):
            yield place, _take(left, name, like)
        elif place not in now or (
            not isinstance(like, Tensor) and like != now[place] and not places.is_number(like)
        ):
            yield place, like


def _take(left: State, name: str, like: Any) -> Any:
    if name not in left:
        raise OrtgradError(f"The state has no {name!r}. Was it exported with this optimizer?")
    data = left.pop(name)
    if not isinstance(like, Tensor):
        return data.item()
    if data.shape != like.shape and (data.size, like.numel()) != (1, 1):
        raise OrtgradError(
            f"{name!r} has shape {list(data.shape)} in the state, but {list(like.shape)} in the "
            "optimizer."
        )
    return torch.empty_like(like).copy_(as_tensor(data))
