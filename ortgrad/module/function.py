"""Running a program under PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.errors import OrtgradError
from ortgrad.module.program import Plan, Program


def plan_for(program: Program, inputs: Sequence[Tensor]) -> Plan:
    if not torch.is_grad_enabled():
        return program.plans[()]
    return program.plans[tuple([x.requires_grad for x in inputs])]


def run(plan: Plan, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not plan.records:
        return plan.forward([inputs[i] for i in plan.feeds])
    spares = {i: _spare(inputs[i]) for i in plan.unsaved}
    return ORTFunction.apply(plan, spares, *inputs)


def _spare(x: Tensor) -> tuple[Tensor, Tensor, int]:
    """Hold an input that only a second derivative would need, and a witness of edits to it.

    Saving it would make an edit in place an error, where eager allows it. Holding the tensor itself
    would make a cycle of references out of `x += module(x)`.
    """
    if x.requires_grad and x.is_leaf:
        return x, x, internals.version(x)
    witness = x.detach()
    held = internals.untracked_view(x, x.shape) if x.requires_grad else witness
    return held, witness, internals.version(x)


class ORTFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, spares: dict[int, Any], *inputs: Tensor) -> Any:
        values = plan.forward([inputs[i] for i in plan.feeds])
        pool = (*inputs, *values)
        ctx.plan, ctx.spares = plan, spares
        ctx.save_for_backward(*[pool[i] for i in plan.saved])
        ctx.set_materialize_grads(False)
        if plan.constant_outputs:
            ctx.mark_non_differentiable(*[values[i] for i in plan.constant_outputs])
        return tuple(values[: len(plan.differentiable)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        plan: Plan = ctx.plan
        pool = _Pool(zip(plan.saved, ctx.saved_tensors, strict=True))
        pool.spares = ctx.spares
        present = tuple([dy is not None for dy in cotangents])
        seeds = [dy for dy in cotangents if dy is not None]
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if seeds and torch.is_grad_enabled():  # create_graph=True
            second = plan.second_order[present]
            inputs = [pool[i] for i in second.feeds] + seeds
            results = run(plan_for(second.program, inputs), inputs) if second.positions else ()
            for position, gradient in zip(second.positions, results, strict=True):
                gradients[2 + position] = gradient
        elif seeds:
            backward = plan.backwards[present]
            values = seeds + backward.session([pool[i] for i in backward.feeds] + seeds)
            for position, index in backward.gradients:
                gradients[2 + position] = values[index]
        if not internals.keeps_graph():
            ctx.spares = {}
        return tuple(gradients)


class _Pool(dict[int, Tensor]):
    spares: dict[int, tuple[Tensor, Tensor, int]]

    def __missing__(self, position: int) -> Tensor:
        if position not in self.spares:
            raise OrtgradError(
                "Trying to backward through the graph a second time. Specify retain_graph=True "
                "in the earlier backward pass."
            )
        held, witness, version = self.spares[position]
        if internals.version(witness) != version:
            raise OrtgradError(
                "One of the variables needed for gradient computation has been modified by an "
                f"inplace operation: an input of shape {list(held.shape)}. Edit a clone instead."
            )
        return held
