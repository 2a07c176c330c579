"""Gradients that can be differentiated again, for `create_graph=True`.

The backward pass runs as a program of its own, so autograd records it like any forward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from ortgrad.engine.call_state import CallState
from ortgrad.engine.derivation import Mask
from ortgrad.engine.gradient_groups import Gradients
from ortgrad.engine.program import Plan
from ortgrad.engine.replay import Replay, replayed_gradients

# The type of `function.run`. It is passed in because it and this module call each other.
Run = Callable[[Plan, Sequence[Tensor], Replay], Sequence[Tensor]]


def differentiable_gradients(
    run: Run,
    state: CallState,
    saved: Sequence[Tensor],
    used_outputs: Mask,
    cotangents: list[Tensor],
) -> Gradients:
    """Each input's gradient, with autograd history. Grad mode must be on."""
    plan, second = state.plan, state.plan.second_order[used_outputs]
    all_inputs = range(len(plan.program.input_devices))
    values = [*saved, *map(plan.as_tensor, state.intermediates)]
    reused = [values[i].detach() for i in second.reused]
    inputs = [*state.inputs(saved, all_inputs, checked=second.reads), *reused, *cotangents]
    results: Sequence[Tensor] = ()
    if second.positions:
        replay = _GradientReplay(state, used_outputs, second.positions)
        results = run(second.program.plans[tuple(x.requires_grad for x in inputs)], inputs, replay)
    return list(map(dict(zip(second.positions, results, strict=True)).get, all_inputs))


class _GradientReplay:
    """The `Replay` of a program that is itself a backward pass."""

    def __init__(self, state: CallState, used_outputs: Mask, positions: list[int]) -> None:
        self._forward, self._input_count = state.replay, len(state.plan.program.input_devices)
        self._used_outputs, self._positions = used_outputs, positions

    def fall_back(self, reason: str) -> None:
        self._forward.fall_back(reason)

    def outputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        primals, cotangents = inputs[: self._input_count], inputs[-sum(self._used_outputs) :]
        gradients = replayed_gradients(self._forward, primals, self._used_outputs, cotangents)
        return [gradients[position] for position in self._positions]
