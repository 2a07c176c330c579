"""Running a program under PyTorch's autograd."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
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
        return plan.forward([inputs[i] for i in plan.feeds])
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
        feeds, count = map(inputs.__getitem__, plan.feeds), len(plan.differentiable)
        held: Any = None
        lookahead, inner, ready = plan.lookahead, [], None
        # Only hooks, such as a checkpoint's, can tell whether inner values were saved as tensors.
        if internals.saved_tensor_hooks():
            results = plan.forward(feeds)
            outputs, inner, held = results[:count], results[count:], []
        elif lookahead and (guess := lookahead.guess):
            lookahead.guess = None
            results = guess.session((*inputs, guess.cotangent))
            outputs, ready = results[:count], (guess, results[count:])
        else:
            outputs, held = _run_and_hold(plan, feeds)
            if not plan.measured:
                plan.measured = True
                kept = [(*inputs, *outputs)[i] for i in plan.saved]
                plan.program.observer.kept(*((kept, held) if plan.small else (kept + held, ())))
        pool = (*inputs, *outputs)
        ctx.save_for_backward(*map(pool.__getitem__, plan.saved), *inner)
        ctx.state, ctx.ready = (plan, held, spares), ready
        ctx.set_materialize_grads(False)
        if plan.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[i] for i in plan.constant_outputs])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        saved, state, ready = ctx.saved_tensors, ctx.state, ctx.ready
        if state is None:
            raise OrtgradError(
                "Trying to backward through the graph a second time. Specify retain_graph=True "
                "in the earlier backward pass."
            )
        plan, _, spares = state
        present = tuple(map(operator.is_not, cotangents, _NONES))
        seeds: list[Any] = list(itertools.compress(cotangents, present))
        found: Iterable[tuple[int, Tensor]]
        if not seeds:
            found = ()
        elif internals.is_batched(seeds[0]):
            raise UnsupportedError(
                "ONNX Runtime cannot take a batch of cotangents",
                remedy="Pass vectorize=False or is_grads_batched=False, and use no vmap.",
            )
        elif torch.is_grad_enabled():  # create_graph=True
            found = _differentiable_gradients(plan, saved, spares, present, seeds)
        elif ready and present == ready[0].key[0] and seeds[0].item() == ready[0].key[1]:
            plan.lookahead.guess, ctx.ready = ready[0], None
            found = zip(ready[0].positions, ready[1], strict=True)
        else:
            found = _gradients(ctx, saved, present, seeds)
        gradients: list[Tensor | None] = [None] * (2 + plan.input_count)
        for position, gradient in found:
            gradients[2 + position] = gradient
        if not internals.keeps_graph():
            ctx.state = ctx.ready = None
        return tuple(gradients)


_apply = internals.direct_apply(ORTFunction)
internals.never_capture(ORTFunction.backward)  # `forward` may run autograd at a graph break.


def _run_and_hold(plan: Plan, feeds: Iterable[Tensor]) -> tuple[list[Tensor], list[Any]]:
    """The outputs and the inner values. Left in ONNX Runtime, those are only freed together."""
    count = len(plan.differentiable)
    if plan.small:
        return plan.forward.run_and_hold(feeds, count)
    results = plan.forward(feeds)
    return results[:count], results[count:]


def _gradients(
    ctx: Any, saved: Sequence[Tensor], present: Mask, seeds: list[Tensor]
) -> list[tuple[int, Tensor]]:
    plan, held, spares = ctx.state
    if held is None:  # The forward pass looked ahead, and guessed wrong.
        _, held = _run_and_hold(plan, _fetch(plan, saved, spares, plan.feeds))
    if plan.lookahead and len(seeds) == 1 and seeds[0].dim() == 0:
        plan.lookahead.observe(present, seeds[0])
    backward = plan.backwards[present]
    feeds, in_runtime = saved[: len(plan.saved)], bool(held) and plan.small
    if backward.feeds != plan.saved:
        feeds = _fetch(plan, saved, spares, backward.feeds)
    values = backward.start(held or saved[len(plan.saved) :], feeds, seeds)
    if not internals.keeps_graph():  # Now each stage can free what it has read.
        ctx.state = None
        held.clear()
    return backward.run(values, held=in_runtime)


def _differentiable_gradients(
    plan: Plan, saved: Sequence[Tensor], spares: Any, present: Mask, seeds: list[Tensor]
) -> Iterable[tuple[int, Tensor]]:
    second = plan.second_order[present]
    inputs = _fetch(plan, saved, spares, second.feeds) + seeds
    results = run(plan_for(second.program, inputs), inputs) if second.positions else ()
    return zip(second.positions, results, strict=True)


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
