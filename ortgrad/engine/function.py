"""Running a program under PyTorch's autograd."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ortgrad import torch_internals as internals
from ortgrad.engine.derivation import Mask
from ortgrad.engine.program import Plan, Program
from ortgrad.errors import OrtgradError, UnsupportedError

# A small model spends a third of its step in this file, hence `map` in place of comprehensions.
_NONES = itertools.repeat(None)
_requires_grad = operator.attrgetter("requires_grad")


def plan_for(program: Program, inputs: Sequence[Tensor]) -> Plan:
    if not torch.is_grad_enabled():
        return program.plans[()]
    return program.plans[tuple(map(_requires_grad, inputs))]


def run(plan: Plan, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not plan.records:
        return plan.forward.run([inputs[i] for i in plan.feeds])
    spares = [
        x if type(x) is Parameter else _spare(x) for x in map(inputs.__getitem__, plan.unsaved)
    ]
    return _apply(plan, (spares, internals.versions(spares)), *inputs)


def _spare(x: Tensor) -> Tensor:
    """Hold an input that the usual backward pass does not read, but a second derivative may.

    Saving it would make an edit in place an error, where eager allows one. Holding the tensor
    itself would make a cycle of references out of `x += module(x)`.
    """
    if not x.is_floating_point():
        return x
    spare = x.detach()  # It counts edits to `x`, but has no history.
    if x.requires_grad:
        spare.connected = internals.untracked_view(x, x.shape)  # type: ignore[attr-defined]
    return spare


class ORTFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, spares: Any, *inputs: Tensor) -> Any:
        feeds, count = list(map(inputs.__getitem__, plan.feeds)), len(plan.differentiable)
        # Only hooks, such as a checkpoint's, can tell whether inner values were saved as tensors.
        if internals.saved_tensor_hooks():
            results = plan.forward.run(feeds)
            inner, held = results[count:], list[Any]()
        else:
            results = plan.forward.run(feeds, plan.returned)
            inner, held = [], results[count:]
            if not plan.measured:
                _measure(plan, inputs, results)
        outputs = results[:count]
        pool = (*inputs, *outputs)
        ctx.save_for_backward(*map(pool.__getitem__, plan.saved), *inner)
        ctx.state = plan, held, spares
        ctx.set_materialize_grads(False)
        if plan.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[i] for i in plan.constant_outputs])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        saved, state = ctx.saved_tensors, ctx.state
        if state is None:
            raise OrtgradError(
                "Trying to backward through the graph a second time. Specify retain_graph=True "
                "in the earlier backward pass."
            )
        plan, _, spares = state
        present = tuple(map(operator.is_not, cotangents, _NONES))
        seeds: list[Any] = list(itertools.compress(cotangents, present))
        found: list[Tensor | None]
        if not seeds:
            found = [None] * len(plan.program.input_devices)
        elif internals.is_batched(seeds[0]):
            raise UnsupportedError(
                "ONNX Runtime cannot take a batch of cotangents",
                remedy="Pass vectorize=False or is_grads_batched=False, and use no vmap.",
            )
        elif torch.is_grad_enabled():  # create_graph=True
            found = _differentiable_gradients(plan, saved, spares, present, seeds)
        else:
            found = _gradients(ctx, saved, present, seeds)
        if not internals.keeps_graph():
            ctx.state = None
        return None, None, *found


_apply = internals.direct_apply(ORTFunction)
internals.never_capture(ORTFunction.backward)  # `forward` may run autograd at a graph break.


def _measure(plan: Plan, inputs: Sequence[Tensor], results: list[Any]) -> None:
    plan.measured, pool = True, (*inputs, *results)
    kept = [*(pool[i] for i in plan.saved), *results[len(plan.differentiable) : plan.returned]]
    plan.program.observer.kept(kept, sum(map(plan.forward.held_bytes, results[plan.returned :])))


def _gradients(
    ctx: Any, saved: Sequence[Tensor], present: Mask, seeds: list[Tensor]
) -> list[Tensor | None]:
    plan, held, spares = ctx.state
    backward, feeds = plan.backwards[present], saved[: len(plan.saved)]
    if backward.feeds != plan.saved:
        feeds = _fetch(plan, saved, spares, backward.feeds)
    values = [*map((held or saved[len(plan.saved) :]).__getitem__, backward.inner), *feeds, *seeds]
    if not internals.keeps_graph():  # Now each stage can free what it has read.
        ctx.state = None
        held.clear()
    return backward.run(values)


def _differentiable_gradients(
    plan: Plan, saved: Sequence[Tensor], spares: Any, present: Mask, seeds: list[Tensor]
) -> list[Tensor | None]:
    second = plan.second_order[present]
    inputs = _fetch(plan, saved, spares, second.feeds) + seeds
    results = run(plan_for(second.program, inputs), inputs) if second.positions else ()
    found = dict(zip(second.positions, results, strict=True))
    return list(map(found.get, range(len(plan.program.input_devices))))


def _fetch(plan: Plan, saved: Sequence[Tensor], spares: Any, positions: list[int]) -> list[Tensor]:
    """The inputs and outputs at these positions, as they were in the forward pass."""
    found = dict(zip(plan.saved, saved, strict=False))
    for position, spare, version in zip(plan.unsaved, *spares, strict=True):
        if position in positions and internals.versions([spare]) != [version]:
            raise OrtgradError(
                "One of the variables needed for gradient computation has been modified by an "
                f"inplace operation: an input of shape {list(spare.shape)}. Edit a clone instead."
            )
        found[position] = getattr(spare, "connected", spare)
    return [found[position] for position in positions]
