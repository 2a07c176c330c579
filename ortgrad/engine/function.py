"""Running a program under PyTorch's autograd."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from ortgrad import torch_internals as internals
from ortgrad.engine.backward import Backward
from ortgrad.engine.derivation import Mask
from ortgrad.engine.handover import Gradients, carrying, link
from ortgrad.engine.program import Plan, Program
from ortgrad.errors import OrtgradError, UnsupportedError

# A small model spends a third of its step in this file, hence `map` in place of comprehensions.
_NONES = itertools.repeat(None)
_requires_grad = operator.attrgetter("requires_grad")


class Replay(Protocol):
    """The way out of a backward graph that fails."""

    def give_way(self, reason: str) -> None:
        """Warn, or raise if nothing may be left to PyTorch."""

    def outputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """The program's outputs, computed in PyTorch. Only their order of elements need agree."""


class Watcher(Protocol):
    """Follows a run that edits tensors under saved-tensor hooks: a checkpoint may repeat it."""

    reading: frozenset[int]  # The outputs from which eager's backward pass reads a saved tensor.

    def before_saving(self, outputs: Sequence[Tensor]) -> None:
        """It sees the outputs before the hooks see anything."""


def plan_for(program: Program, inputs: Sequence[Tensor]) -> Plan:
    if not torch.is_grad_enabled():
        return program.plans[()]
    return program.plans[tuple(map(_requires_grad, inputs))]


def run(
    plan: Plan, inputs: Sequence[Tensor], replay: Replay, watcher: Watcher | None = None
) -> Sequence[Tensor]:
    if not plan.records:
        outputs = plan.forward.run([inputs[i] for i in plan.feeds])
        if watcher:
            watcher.before_saving(outputs)
        return outputs
    unsaved = [
        x if type(x) is Parameter else _link(x) for x in map(inputs.__getitem__, plan.unsaved)
    ]
    state: Any = plan, [], unsaved, internals.versions(unsaved), replay
    if plan.groups and not watcher:
        return _apply_staged(state, inputs, link(plan.groups, inputs, plan.program.target.device))
    return (_apply_watched if watcher else _apply)(state, watcher, *inputs)


def _link(x: Tensor) -> Tensor:
    """Hold an input that is not saved, since a second derivative must reach its history.

    Saving it would make an edit in place an error, where eager allows one. Holding the tensor
    itself would make a cycle of references out of `x += module(x)`.
    """
    if not x.requires_grad:
        return x.detach() if x.is_floating_point() else x
    link = x.detach()  # It counts edits to `x`, but has no history.
    link.connected = internals.untracked_view(x, x.shape)  # type: ignore[attr-defined]
    return link


class _Record(NamedTuple):
    """What a forward pass leaves for the backward pass, besides its saved tensors."""

    plan: Plan
    held: list[Any]  # The inner values, unless hooks have them.
    unsaved: list[Tensor]
    versions: list[int]
    replay: Replay


class ORTFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Any, watcher: Any, *inputs: Tensor) -> Any:
        plan, held = state[:2]
        feeds, count = list(map(inputs.__getitem__, plan.feeds)), len(plan.differentiable)
        # Only hooks, such as a checkpoint's, can tell whether inner values were saved as tensors.
        hooked = internals.saved_tensor_hooks()
        results = plan.forward.run(feeds) if hooked else plan.forward.run(feeds, plan.returned)
        outputs, inner = results[:count], results[count:]
        saved = list(map((*inputs, *outputs).__getitem__, plan.saved))
        for i in plan.copied:
            saved[i] = saved[i].clone()
        if watcher:
            watcher.before_saving(outputs)
        if hooked:
            saved += inner
            internals.keep_cache_order()
            if watcher:
                ctx.reading = watcher.reading
                if watcher.reading and not saved:  # Or a checkpoint would not repeat the edits.
                    saved.append(torch.empty(0))
        else:
            held += inner
            if not plan.measured:
                plan.measure(saved, inner)
        ctx.save_for_backward(*saved)
        ctx.state = state
        ctx.set_materialize_grads(False)
        if plan.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[i] for i in plan.constant_outputs])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, None, *_gradients(*_begin(ctx, cotangents))


class _StagedORTFunction(ORTFunction):
    """Its inputs reach it past autograd, and get their gradients through a chain of links."""

    @staticmethod
    def forward(ctx: Any, state: Any, inputs: Any, *_: Tensor) -> Any:
        return ORTFunction.forward(ctx, state, None, *inputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        call = _begin(ctx, cotangents)
        return None, None, carrying(_in_groups(*call), call[0][0].program.target.device)


class _WatchedORTFunction(ORTFunction):
    """Reading a saved tensor starts a checkpoint's second run, so it reads only if eager does."""

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        seeds = {i: dy for i, dy in enumerate(cotangents) if dy is not None}
        plain = (
            seeds and not torch.is_grad_enabled() and not internals.is_batched(seeds[min(seeds)])
        )
        if ctx.state and plain and ctx.reading.isdisjoint(seeds):
            with contextlib.suppress(OrtgradError):  # The usual way has a way out.
                backward = ctx.state[0].backwards[tuple(dy is not None for dy in cotangents)]
                if not backward.inner and not backward.feeds:
                    return None, None, *backward.run(list(seeds.values()))
        return ORTFunction.backward(ctx, *cotangents)


_apply, _apply_staged, _apply_watched = map(
    internals.direct_apply, (ORTFunction, _StagedORTFunction, _WatchedORTFunction)
)
internals.never_capture(_StagedORTFunction.backward)
internals.never_capture(_WatchedORTFunction.backward)
internals.never_capture(ORTFunction.backward)  # `forward` may run autograd at a graph break.


def _begin(
    ctx: Any, cotangents: Gradients
) -> tuple[Any, Sequence[Tensor], Mask, list[Tensor], bool]:
    saved, state = ctx.saved_tensors, ctx.state
    if state is None:
        raise OrtgradError(
            "Trying to backward through the graph a second time. Specify retain_graph=True "
            "in the earlier backward pass."
        )
    present = tuple(map(operator.is_not, cotangents, _NONES))
    seeds: list[Any] = list(itertools.compress(cotangents, present))
    is_last = not internals.keeps_graph()
    if is_last:
        ctx.state = None
    if seeds and internals.is_batched(seeds[0]):
        raise UnsupportedError(
            "ONNX Runtime cannot take a batch of cotangents",
            remedy="Pass vectorize=False or is_grads_batched=False, and use no vmap.",
        )
    return state, saved, present, seeds, is_last


def _gradients(
    state: Any, saved: Sequence[Tensor], present: Mask, seeds: list[Tensor], is_last: bool
) -> Gradients:
    if not seeds:
        return (None,) * len(state[0].program.input_devices)
    try:
        if torch.is_grad_enabled():  # create_graph=True
            return _differentiable(_Record(*state), saved, present, seeds)
        backward, values = _fed(state, saved, present, seeds, is_last)
        return backward.run(values)
    except OrtgradError as error:
        failure = error
    return _after_failure(_Record(*state), saved, present, seeds, failure)


def _in_groups(
    state: Any, saved: Sequence[Tensor], present: Mask, seeds: list[Tensor], is_last: bool
) -> Iterator[Gradients]:
    groups, done, versions = state[0].groups, 0, internals.versions([*saved])
    if not seeds or torch.is_grad_enabled():
        found = _gradients(state, saved, present, seeds, is_last)
    else:
        try:
            backward, values = _fed(state, saved, present, seeds, is_last)
            stream = backward.in_groups(values, groups)
            for done in range(len(groups)):  # noqa: B007
                yield next(stream)
            return
        except OrtgradError as error:
            if internals.versions([*saved]) != versions:  # A hook has already updated a weight.
                raise
            failure = error
        found = _after_failure(_Record(*state), saved, present, seeds, failure)
    for group in groups[done:]:
        yield [found[position] for position in group]


def _after_failure(
    record: _Record, saved: Sequence[Tensor], present: Mask, seeds: list[Tensor], error: Exception
) -> Gradients:
    inputs = _inputs(record, saved, range(len(record.plan.program.input_devices)), error)
    record.replay.give_way(str(error))
    return _in_pytorch(record.replay, inputs, present, seeds)


def _fed(
    state: Any, saved: Sequence[Tensor], present: Mask, seeds: list[Tensor], is_last: bool
) -> tuple[Backward, list[Any]]:
    plan, held = state[:2]
    backward, count = plan.backwards[present], len(plan.saved)
    feeds = saved[:count]
    if backward.feeds != plan.saved:
        found = dict(zip(plan.saved, saved, strict=False))
        others = [position for position in backward.feeds if position not in found]
        found.update(zip(others, _inputs(_Record(*state), saved, others), strict=True))
        feeds = [found[position] for position in backward.feeds]
    values = [*map((held or saved[count:]).__getitem__, backward.inner), *feeds, *seeds]
    if is_last:  # Now each stage can free what it has read.
        held.clear()
    return backward, values


def _differentiable(
    record: _Record, saved: Sequence[Tensor], present: Mask, seeds: list[Tensor]
) -> Gradients:
    plan, second = record.plan, record.plan.second_order[present]
    everything = range(len(plan.program.input_devices))
    values = [*saved, *map(plan.as_tensor, record.held)]
    known = [values[i].detach() for i in second.known]
    inputs = [*_inputs(record, saved, everything, checked=second.reads), *known, *seeds]
    results: Sequence[Tensor] = ()
    if second.positions:
        replay = _GradientReplay(record, present, second.positions, len(seeds))
        results = run(plan_for(second.program, inputs), inputs, replay)
    return list(map(dict(zip(second.positions, results, strict=True)).get, everything))


def _inputs(
    record: _Record,
    saved: Sequence[Tensor],
    positions: Sequence[int],
    cause: Exception | None = None,
    checked: Sequence[int] | None = None,
) -> list[Tensor]:
    """The inputs at these positions, with their history. Those `checked` must be unedited."""
    found = dict(zip(record.plan.saved, saved, strict=False))
    for position, x, version in zip(record.plan.unsaved, *record[2:4], strict=True):
        wanted = position in (positions if checked is None else checked)
        if wanted and internals.versions([x]) != [version]:
            raise OrtgradError(
                "One of the variables needed for gradient computation has been modified by an "
                f"inplace operation: an input of shape {list(x.shape)}. Edit a clone instead."
            ) from cause
        found[position] = getattr(x, "connected", x)
    return [found[position] for position in positions]


def _in_pytorch(
    replay: Replay, inputs: Sequence[Tensor], present: Mask, seeds: Sequence[Tensor]
) -> Gradients:
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets a node of its own, so that no gradient flows from one input on to another.
        own = [x.view_as(x) if x.requires_grad else x for x in inputs]
        outputs = itertools.compress(replay.outputs(own), present)
        pairs = [
            (y.reshape(dy.shape), dy)
            for y, dy in zip(outputs, seeds, strict=True)
            if y is not None and y.requires_grad
        ]
    wanted = [x for x in own if x.requires_grad]
    ys, dys = zip(*pairs, strict=True) if pairs else ((), ())
    found = iter(torch.autograd.grad(ys, wanted, dys, allow_unused=True, create_graph=nested))
    return [next(found) if x.requires_grad else None for x in own]


class _GradientReplay:
    """The way out for the backward pass of a backward pass."""

    def __init__(self, record: _Record, present: Mask, positions: list[int], seeds: int) -> None:
        self._outer, self._count = record.replay, len(record.plan.program.input_devices)
        self._present, self._positions, self._seeds = present, positions, seeds

    def give_way(self, reason: str) -> None:
        self._outer.give_way(reason)

    def outputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        found = _in_pytorch(
            self._outer, inputs[: self._count], self._present, inputs[-self._seeds :]
        )
        return [found[position] for position in self._positions]
