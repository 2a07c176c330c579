"""One backward call of `ORTFunction`: feeding the backward graph, and falling back if it fails."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from ortgrad import torch_internals as internals
from ortgrad.engine.backward import Backward
from ortgrad.engine.call_state import CallState
from ortgrad.engine.gradient_groups import Gradients
from ortgrad.engine.replay import replayed_gradients
from ortgrad.engine.second_order import Run, differentiable_gradients
from ortgrad.errors import OrtgradError, UnsupportedError

_NONES = itertools.repeat(None)


class BackwardPass:
    """Takes what it needs from `ctx` at once, so that the gradients can be computed later."""

    __slots__ = ("_cotangents", "_is_last", "_saved", "_used_outputs", "state")

    def __init__(self, ctx: Any, cotangents: Gradients) -> None:
        self._saved = ctx.saved_tensors
        self.state: CallState = ctx.state
        if self.state is None:
            raise OrtgradError(
                "Trying to backward through the graph a second time. Specify retain_graph=True "
                "in the earlier backward pass."
            )
        self._used_outputs = tuple(map(operator.is_not, cotangents, _NONES))
        self._cotangents: list[Any] = list(itertools.compress(cotangents, self._used_outputs))
        self._is_last = not internals.keeps_graph()
        if self._is_last:
            ctx.state = None
        if self._cotangents and internals.is_batched(self._cotangents[0]):
            raise UnsupportedError(
                "ONNX Runtime cannot take a batch of cotangents",
                remedy="Pass vectorize=False or is_grads_batched=False, and use no vmap.",
            )

    def gradients(self, run: Run) -> Gradients:
        """Each input's gradient. `run` is needed only with `create_graph=True`."""
        if not self._cotangents:
            return (None,) * len(self.state.plan.program.input_devices)
        try:
            if torch.is_grad_enabled():  # Autograd turns it on for `create_graph=True`.
                return differentiable_gradients(
                    run, self.state, self._saved, self._used_outputs, self._cotangents
                )
            backward, values = self._prepare()
            return backward.run(values)
        except OrtgradError as error:
            failure = error
        return self._fall_back(failure)

    def gradients_in_groups(self, run: Run) -> Iterator[Gradients]:
        """As `gradients`, but computed on demand for each of the plan's groups in turn."""
        groups, done, versions = self.state.plan.groups, 0, internals.versions([*self._saved])
        if not self._cotangents or torch.is_grad_enabled():
            gradients = self.gradients(run)
        else:
            try:
                backward, values = self._prepare()
                stream = backward.in_groups(values, groups)
                for done in range(len(groups)):  # noqa: B007
                    yield next(stream)
                return
            except OrtgradError as error:
                # A replay would be wrong once a gradient hook has updated a weight.
                if internals.versions([*self._saved]) != versions:
                    raise
                failure = error
            gradients = self._fall_back(failure)
        for group in groups[done:]:
            yield [gradients[position] for position in group]

    def _prepare(self) -> tuple[Backward, list[Any]]:
        """The backward graph for the used outputs, and its inputs."""
        state, saved = self.state, self._saved
        plan = state.plan
        backward, count = plan.backwards[self._used_outputs], len(plan.saved)
        feeds = saved[:count]
        if backward.feeds != plan.saved:
            tensors = dict(zip(plan.saved, saved, strict=False))
            unsaved = [position for position in backward.feeds if position not in tensors]
            tensors.update(zip(unsaved, state.inputs(saved, unsaved), strict=True))
            feeds = [tensors[position] for position in backward.feeds]
        intermediates = state.intermediates or saved[count:]
        values = [
            *map(intermediates.__getitem__, backward.intermediates),
            *feeds,
            *self._cotangents,
        ]
        if self._is_last:  # With no other reference left, each stage can free what it has read.
            state.intermediates.clear()
        return backward, values

    def _fall_back(self, error: Exception) -> Gradients:
        state = self.state
        inputs = state.inputs(self._saved, range(len(state.plan.program.input_devices)), error)
        state.replay.fall_back(str(error))
        return replayed_gradients(state.replay, inputs, self._used_outputs, self._cotangents)
