"""The autograd Function that runs a program's forward and backward graphs.

Every step runs this file and `backward_pass.py`, and a small model spends a third of its time in
them. So they use `map` in place of comprehensions, and make few Python calls.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ortgrad import torch_internals as internals
from ortgrad.engine.backward_pass import BackwardPass
from ortgrad.engine.call_state import CallState, unsaved_reference
from ortgrad.engine.gradient_groups import chain_inputs, cotangent_token
from ortgrad.engine.program import Plan, Program
from ortgrad.engine.replay import Replay

_requires_grad = operator.attrgetter("requires_grad")


def plan_for(program: Program, inputs: Sequence[Tensor]) -> Plan:
    """The plan that differentiates the inputs that need a gradient in the current grad mode."""
    if not torch.is_grad_enabled():
        return program.plans[()]
    return program.plans[tuple(map(_requires_grad, inputs))]


def run(
    plan: Plan, inputs: Sequence[Tensor], replay: Replay, apply: Callable[..., Any] | None = None
) -> Sequence[Tensor]:
    """Run the forward graph under autograd. `apply` takes the place of `ORTFunction.apply`."""
    if not plan.has_backward:
        return plan.forward.run([inputs[i] for i in plan.feeds])
    unsaved = [
        x if type(x) is Parameter else unsaved_reference(x)
        for x in map(inputs.__getitem__, plan.unsaved)
    ]
    # A named tuple's own constructor would cost a Python call.
    state = tuple.__new__(CallState, (plan, [], unsaved, internals.versions(unsaved), replay))
    if plan.groups and not apply:
        token = chain_inputs(plan.groups, inputs, plan.program.target.device)
        return _apply_staged(state, inputs, token)
    return (apply or _apply)(state, *inputs)


class ORTFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: CallState, *inputs: Tensor) -> Any:
        plan = state.plan
        feeds, count = list(map(inputs.__getitem__, plan.feeds)), len(plan.differentiable)
        # Saved-tensor hooks, such as a checkpoint's, must get the intermediates as tensors too.
        hooked = internals.saved_tensor_hooks()
        results = plan.forward.run(feeds) if hooked else plan.forward.run(feeds, plan.tensor_count)
        outputs, intermediates = results[:count], results[count:]
        saved = list(map((*inputs, *outputs).__getitem__, plan.saved))
        for i in plan.copied:
            saved[i] = saved[i].clone()
        if hooked:
            saved += intermediates
            internals.keep_cache_order()  # A checkpoint's recomputation must find the same graph.
        else:
            state.intermediates[:] = intermediates
            if not plan.measured:
                plan.measure(saved, intermediates)
        ctx.save_for_backward(*saved)
        ctx.state = state
        ctx.set_materialize_grads(False)
        if plan.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[i] for i in plan.constant_outputs])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, *BackwardPass(ctx, cotangents).gradients(run)


class _StagedORTFunction(torch.autograd.Function):
    """The variant for large gradients, which `gradient_groups.py` explains.

    The inputs come in a list, where autograd does not see them. They get their gradients through
    the chain of nodes behind `token`.
    """

    @staticmethod
    def forward(ctx: Any, state: CallState, inputs: Any, token: Tensor) -> Any:
        return ORTFunction.forward(ctx, state, *inputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        backward = BackwardPass(ctx, cotangents)
        device = backward.state.plan.program.target.device
        return None, None, cotangent_token(backward.gradients_in_groups(run), device)


_apply = internals.direct_apply(ORTFunction)
_apply_staged = internals.direct_apply(_StagedORTFunction)
# A module's `forward` may run autograd at a graph break, while Dynamo is active.
internals.never_capture(ORTFunction.backward)
internals.never_capture(_StagedORTFunction.backward)
