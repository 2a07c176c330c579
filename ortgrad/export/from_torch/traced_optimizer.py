"""The update of a training graph, for an optimizer whose `step` is traced."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType, Graph, Value
from torch import Tensor
from torch.optim import Optimizer

from ortgrad import private_names
from ortgrad.capture.symbolic import TORCH_DTYPES
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.export.folder.layout import OPTIMIZER
from ortgrad.export.folder.update import Group, StateWriter, TrainedWeight, select
from ortgrad.export.from_torch.tracing import as_onnx
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import (
    attribute,
    constant,
    dtype,
    look_through,
    produced_by,
    same_shape,
    tensor,
)
from ortgrad.names import nearest
from ortgrad.optim.torch_optimizers import REMEDY, check_optimizer
from ortgrad.optim.tracing import places
from ortgrad.optim.tracing.branches import inline, new_graph
from ortgrad.optim.tracing.places import GRADIENT, GROUP, PARAMETER, STATE, Place
from ortgrad.optim.tracing.planner import Part, Planner
from ortgrad.optim.tracing.single_run import EDIT, is_int
from ortgrad.optim.tracing.value_numbering import ValueNumbering
from ortgrad.passes.split import remove_markers
from ortgrad.targets import portable

FIRST: Place = ("first", 0)  # The place of a flag that is true until the first step.
Values = dict[Place, Value]


class TracedStep:
    """Adds an optimizer's step to a graph. One graph runs the first step and all later ones."""

    def __init__(self, optimizer: Optimizer, names: Mapping[Tensor, str]) -> None:
        self._names, self._where = names, Source(type(optimizer).__name__)
        self._now = places.copy_optimizer(
            optimizer, lambda at, x: float(x) if _is_rate(at, x) else x
        )
        self._parameters, self._planner = places.parameters_of(optimizer), Planner(optimizer)

    def name(self, place: Place) -> str:
        """The name of this place in the exported state."""
        kind, number, *keys = place
        if kind in (PARAMETER, GRADIENT, STATE) and self._parameters[number] not in self._names:
            raise self._refusal("its step uses a tensor that is not the module's")
        if kind in (PARAMETER, GRADIENT):
            return self._names[self._parameters[number]]
        path = [self._names.get(x, "") if isinstance(x, Tensor) else str(x) for x in keys]
        if kind == STATE:
            return OPTIMIZER + ".".join([self._names[self._parameters[number]], *path])
        return OPTIMIZER + ".".join([kind, *[str(number)] * (kind == GROUP), *path])

    def settled(self, gradients: Mapping[Tensor, Tensor]) -> dict[Place, Any]:
        """The optimizer's contents after one step, with zeros for every computed value."""
        after = _after_step(self._now, gradients, self._planner.plan(self._now, gradients))
        return places.flatten(after, gradients)

    def __call__(self, writer: StateWriter, rates: list[Value | None]) -> None:
        reached = (p for p in self._parameters if self._names.get(p) in writer.gradients)
        gradients = {p: p.detach() for p in reached}
        graph, inputs, changed, data = self._graph(gradients)
        op, sources, copies = writer.op, Values(), dict[Value, Value]()
        for place, x in inputs.items():
            if not (x.uses() or place in changed):
                continue
            if place[0] == GRADIENT:
                copies[x] = op.cast_like(writer.gradients[self.name(place)], x)
            elif place[0] == PARAMETER:
                sources[place], copies[x] = writer.weight(self.name(place))
            else:
                rate = rates[place[1]] if _is_rate(place, data[place]) else None
                sources[place] = rate or writer.declare(self.name(place), _array(data[place]))
                copies[x] = op.cast_like(sources[place], x)
        op.copy(graph, copies)
        for place, y in zip(changed, graph.outputs, strict=True):
            old = sources[place]
            start = writer.weight(self.name(place))[1] if place[0] == PARAMETER else old
            writer.advance(old, select(op, writer.updates, op.cast_like(copies[y], old), start))

    def _graph(
        self, gradients: Mapping[Tensor, Tensor]
    ) -> tuple[Graph, Values, list[Place], dict[Place, Any]]:
        """Build the step in standard operators.

        Returns the graph, its inputs by place, the places of its outputs, and each input's initial
        data.
        """
        states, plans = [self._now], []
        for _ in range(2):
            plans.append(self._planner.plan(states[-1], gradients))
            states.append(_after_step(states[-1], gradients, plans[-1]))
        contents = [places.flatten(state, gradients) for state in states]
        now, second, third = map(self._planner.signature, contents)
        if second != third:
            raise self._refusal("its state still changes its form after the first step")
        op, inputs = Builder(new_graph()), {FIRST: tensor("first", DataType.BOOL, [])}
        for part in (part for plan in plans for part in plan):
            for local, x in part.step.inputs.items():
                known = inputs.setdefault(part.place(local), walk.copy_value(x))
                if known.dtype != x.dtype or not same_shape(known, x):
                    raise self._refusal(
                        f"its first step changes the form of {places.describe_place(local)}"
                    )
        op.graph.inputs.extend(inputs.values())
        results = (
            _apply(op, plans[1], inputs)[0]
            if now == second
            else _first_or_later_step(op, plans, inputs)
        )
        op.graph.outputs[:] = map(op.Identity, results.values())
        remove_markers(op.graph)
        portable.FromModule(lambda _: None).lower(op.graph)
        data = (
            contents[1] | {at: x for at, x in contents[0].items() if at in inputs} | {FIRST: True}
        )
        for place in (at for at in inputs if places.is_number(data[at])):
            data[place] = type(contents[1][place])(data[place])
        return op.graph, inputs, list(results), data

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(reason, self._where, REMEDY)


def master_step(optimizer: Optimizer, names: Mapping[Tensor, str]) -> TracedStep:
    """Trace the optimizer with float32 copies of its half-precision parameters and state."""
    parameters = places.parameters_of(optimizer)
    masters = {p: _widened(p) for p in parameters}
    if any(masters[p] is not p for p in parameters):
        optimizer = places.copy_optimizer(optimizer, lambda _, x: _widened(x))
        for group in optimizer.param_groups:
            group["params"] = [masters[p] for p in group["params"]]
        for p in (p for p in parameters if p in optimizer.state):
            optimizer.state[masters[p]] = optimizer.state.pop(p)
    return TracedStep(optimizer, {masters.get(p, p): name for p, name in names.items()})


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16):
        return x.detach().float().requires_grad_(x.requires_grad)
    return x


def _is_rate(place: Place, x: Any) -> bool:
    return place[0] == GROUP and place[2:] == ("lr",) and x is not None


def _array(x: Any) -> np.ndarray:
    if isinstance(x, Tensor):
        return as_onnx(x).numpy()
    return np.array(x, bool if x is True else np.int64 if is_int(x) else np.float64)


def _after_step(
    optimizer: Optimizer, gradients: Mapping[Tensor, Tensor], plan: list[Part]
) -> Optimizer:
    """A copy of the optimizer whose state has the form that it would have after `plan`."""
    copy, contents = places.copy_optimizer(optimizer), places.flatten(optimizer, gradients)
    for part in plan:
        for local, (value, form) in part.step.results.items():
            if value is None:
                places.write(copy, contents, part.place(local), form)
            elif form in (int, float):
                known = constant(value)
                places.write(copy, contents, part.place(local), form(0 if known is None else known))
            elif form is not EDIT:
                kind = TORCH_DTYPES[dtype(value)]
                zeros = torch.zeros(value.shape.numpy(), dtype=kind, device=form)  # type: ignore[union-attr]
                places.write(copy, contents, part.place(local), zeros)
    return copy


def _apply(op: Builder, plan: list[Part], inputs: Values) -> tuple[Values, Values]:
    """Inline a plan. Returns its results, and the initial values of the tensors that it creates."""
    results, initial = Values(), Values()
    for part in plan:
        step = part.step
        copies = inline(op, step, {local: inputs[part.place(local)] for local in step.inputs})
        results |= {part.place(local): copies[x] for local, (x, _) in step.results.items() if x}
        initial |= {part.place(local): copies[x] for local, x in step.initial.items()}
    return results, initial


def _first_or_later_step(op: Builder, plans: list[list[Part]], inputs: Values) -> Values:
    """Compute the first step or a later one, as the input `FIRST` says.

    Usually the first step equals a later step on an initialised state, so only that state needs a
    Where. Otherwise the graph computes both steps and selects one.
    """
    first, later = plans
    first_results, initial = _apply(op, first, inputs)
    first_results = {place: x for place, x in first_results.items() if place in inputs}
    initial = {at: x for at, x in initial.items() if at in inputs and same_shape(x, inputs[at])}
    formula, initialized = ValueNumbering({}).of, inputs | initial
    trial, _ = _apply(op, later, initialized)
    changing = list(first_results | trial)
    if all(
        formula(first_results.get(at, inputs[at])) == formula(trial.get(at, initialized[at]))
        for at in changing
    ):
        starts = {
            at: op.Where(inputs[FIRST], x, inputs[at])
            for at, x in initial.items()
            if not _is_zero(x)
        }
        results = starts | _apply(op, later, inputs | starts)[0]
    else:
        later_results, _ = _apply(op, later, inputs)
        starts = results = {
            at: op.Where(
                inputs[FIRST], first_results.get(at, inputs[at]), later_results.get(at, inputs[at])
            )
            for at in changing
        }
    return results | ({FIRST: op.const(False)} if starts else {})


def _is_zero(x: Value) -> bool:
    x = look_through(x, "Cast", "Expand", "Identity", "Reshape", "StopGradient")
    filling = produced_by(x, "ConstantOfShape")
    data = attribute(filling, "value").numpy() if filling else constant(x)
    return data is not None and not data.any()


def named_group(options: Mapping[str, Any], weights: Mapping[str, Value]) -> Group:
    """The group for an ONNX model's weights, with the `torch.optim` class that `options` names."""
    private_names.require(private_names.Feature.EXPORT, "the exporter")
    settings = dict(options)
    name = str(settings.pop("name")).lower()
    kind = next(
        x for key, x in vars(torch.optim).items() if key.lower() == name and isinstance(x, type)
    )
    names = {
        torch.empty(x.shape.numpy(), dtype=TORCH_DTYPES[dtype(x)], device="cpu"): key  # type: ignore[union-attr]
        for key, x in weights.items()
    }
    defaults = kind([torch.empty(0, 0, device="cpu")]).defaults
    for option in settings.keys() - defaults.keys():
        raise OrtgradError(f"{name} has no option {option!r}.{nearest(option, defaults)}")
    try:
        optimizer = kind([{"params": list(names)}], **settings)
    except (TypeError, ValueError) as error:
        raise OrtgradError(
            f"{name} cannot train these weights with these options: {error}"
        ) from None
    check_optimizer(optimizer)
    members = [TrainedWeight(key) for key in weights]
    return Group(optimizer.param_groups[0], members, master_step(optimizer, names))
