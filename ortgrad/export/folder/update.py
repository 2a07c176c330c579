"""Adding the backward pass and the optimizer's update to a graph that computes a loss."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType, Graph, Value

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff.sweep import backward, dependency_masks, dependents
from ortgrad.errors import OrtgradError
from ortgrad.export.folder import layout
from ortgrad.export.folder.accumulation import cut
from ortgrad.export.folder.layout import LAG, NEXT, OPTIMIZER, STEP, State, rate_name
from ortgrad.export.folder.precision import hold_in_float32, widened
from ortgrad.export.onnx_model.stored_tensors import defined_values
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import dtype, tensor
from ortgrad.ops.blocked_sums import mark_unblocked
from ortgrad.ops.norms import widen
from ortgrad.ops.optimizer_update import Rule, apply_update
from ortgrad.optim.hyperparameters import (
    Number,
    Settings,
    clipping_factor,
    coefficients,
    idle_coefficients,
)

# The loss scale starts low enough that the first steps seldom overflow, and doubles often.
_FIRST_SCALE, _SCALES, _BATCHES_TO_DOUBLE = 2.0**10, (2.0**-14, 2.0**24), 200


class TrainedWeight(NamedTuple):
    """A weight to train, with its optimizer's step count and state tensors so far."""

    name: str
    steps: int = 0
    slots: Mapping[str, np.ndarray] = {}


class Group(NamedTuple):
    """A parameter group of an optimizer.

    If `traced` is None, the settings select a built-in `Rule`. Otherwise `traced` adds the update.
    All groups of one optimizer share it, and it is called once with their learning rates.
    """

    settings: Settings
    weights: Sequence[TrainedWeight]
    traced: Callable[[StateWriter, list[Value | None]], None] | None = None


class StateWriter:
    """Adds the state's inputs and outputs to a graph whose first output is the loss."""

    def __init__(self, graph: Graph) -> None:
        self.op, self.state = Builder(graph), State()
        self.gradients: dict[str, Value] = {}  # By the weight's name.
        self.updates: Any = None  # Whether this run takes a step.
        self._inputs = {value.name: value for value in graph.inputs}
        self._taken = {value.name for value in defined_values(graph)}
        self._edited = {value.name: value for value in graph.outputs}

    def weight(self, name: str) -> tuple[Value, Value]:
        """The weight's input, and its value after the forward pass, which may have edited it."""
        return self._inputs[name], self._edited.get(name + NEXT, self._inputs[name])

    def declare(self, name: str, data: np.ndarray) -> Value:
        """Add an input to the state, with `data` as its initial value."""
        if name in self._taken or name in self.state:
            raise OrtgradError(f"The name {name!r} would stand for two values. Rename the model's.")
        self.state[name] = data
        self.op.graph.inputs.append(tensor(name, DataType.from_numpy(data.dtype), data.shape))
        return self.op.graph.inputs[-1]

    def advance(self, old: Value, new: Value) -> None:
        """Output `new` as the next value of the input `old`."""
        name, outputs = f"{old.name}{NEXT}", self.op.graph.outputs
        if name in self._edited:
            outputs.remove(self._edited[name])
            self._edited[name].name = f"{old.name}.edited"
        outputs.append(self.op.Identity(new))
        outputs[-1].name = name

    def undo_edits_unless(self, condition: Value) -> None:
        """Keep what forward wrote, such as batch statistics, only if the condition holds."""
        outputs = self.op.graph.outputs
        for name, old in self._inputs.items():
            if edited := self._edited.get(f"{name}{NEXT}"):
                new = self.op.Identity(select(self.op, condition, edited, old))
                new.name, edited.name = edited.name, walk.fresh_name("edited")
                self._edited[new.name] = outputs[outputs.index(edited)] = new


def select(op: Builder, condition: Value, new: Value, old: Value) -> Value:
    """Where for any type. ONNX Runtime 1.32 has no Where kernel for bool values."""
    if new.dtype != DataType.BOOL:
        return op.Where(condition, new, old)
    return op.Or(op.And(condition, new), op.And(op.Not(condition), old))


def add_update(graph: Graph, groups: Sequence[Group], max_grad_norm: float | None) -> State:
    """Add the backward pass and the update, and return the optimizer's state.

    The weights that it trains become float32 master weights, if they are half precision.
    """
    members = [weight for group in groups for weight in group.weights]
    hold_in_float32(graph, [weight.name for weight in members])
    writer = StateWriter(graph)
    op, weights = writer.op, [writer.weight(weight.name)[0] for weight in members]
    gradients = _finite_gradients(writer, weights)
    if clip := clipping_factor(op, [*gradients.values()], max_grad_norm):
        gradients = {x: op.Mul(g, op.cast_like(clip, g)) for x, g in gradients.items()}
    writer.gradients = {str(x.name): g for x, g in gradients.items()}
    max_steps = max(weight.steps for weight in members)
    step = writer.declare(STEP, np.array(max_steps, np.int64))
    precision = "f8" if any(x.dtype == DataType.DOUBLE for x in weights) else "f4"
    rates: dict[Any, list[Value | None]] = {}
    for number, group in enumerate(groups):
        lr = group.settings.get("lr")  # A traced optimizer may choose its own.
        name = rate_name(number, len(groups))
        rate = None if lr is None else writer.declare(name, np.array(float(lr), precision))
        if group.traced:
            rates.setdefault(group.traced, []).append(rate)
        elif rate:
            _add_rule(writer, group, Number(op, rate), step, max_steps)
    for traced, group_rates in rates.items():
        traced(writer, group_rates)
    writer.advance(step, op.Add(step, op.cast_like(writer.updates, step)))
    return writer.state


def _add_rule(writer: StateWriter, group: Group, lr: Number, step: Value, max_steps: int) -> None:
    op, rule = writer.op, Rule.of(group.settings)

    @functools.cache
    def scalars(steps: int, kind: DataType) -> dict[str, Value]:
        """The rule's coefficients. In a skipped step, they leave the state unchanged.

        Selecting scalars saves the extra pass over each weight that a Where on the result would
        take.
        """
        formulas = coefficients(
            rule, group.settings, lr, Number(op, op.Sub(step, max_steps - steps))
        )
        values = {name: op.value(getattr(c, "value", c), kind) for name, c in formulas.items()}
        idle = idle_coefficients(rule)
        return {n: op.Where(writer.updates, op.cast(c, kind), idle[n]) for n, c in values.items()}

    for weight in (weight for weight in group.weights if weight.name in writer.gradients):
        (x, start), prefix = writer.weight(weight.name), f"{OPTIMIZER}{weight.name}."
        zeros = np.zeros(x.shape.numpy(), dtype(x).numpy())  # type: ignore[union-attr]
        initial = {slot: widened(weight.slots.get(slot, zeros)) for slot in rule.slots}
        slots = [writer.declare(prefix + slot, data) for slot, data in initial.items()]
        if slots and weight.steps < max_steps:
            writer.declare(prefix + LAG, np.array(max_steps - weight.steps, np.int64))
        factors = scalars(weight.steps, dtype(x))
        results = apply_update(op, rule, factors, writer.gradients[weight.name], [start, *slots])
        for old, new in zip([x, *slots], results, strict=True):
            writer.advance(old, new)


def _finite_gradients(writer: StateWriter, weights: list[Value]) -> dict[Value, Value]:
    """Add the backward pass and return the gradients.

    If one of them or the loss is not finite, all are zero and the step is skipped.
    """
    op, loss, scale = writer.op, writer.op.graph.outputs[0], None
    if any(x.dtype == DataType.FLOAT16 for x in dependents(op.graph.all_nodes(), weights)):
        scale = writer.declare(layout.LOSS_SCALE, np.array(_FIRST_SCALE, np.float32))
    gradients = _gradients(op, weights, scale or 1)
    if scale:
        inverse = op.Reciprocal(scale)
        gradients = {x: op.Mul(g, op.cast_like(inverse, g)) for x, g in gradients.items()}
    # A gradient whose square overflows would leave infinity in Adam's second moment.
    squares = [mark_unblocked(op.ReduceSumSquare(g, keepdims=0)) for g in gradients.values()]
    widest = max(squares, key=lambda x: dtype(x).bitwidth)
    total = op.Sum(*(op.cast_like(x, widest) for x in squares))
    loss_is_finite = op.Less(op.Abs(widen(op, loss)), math.inf)
    finite = op.And(loss_is_finite, op.Less(total, math.inf))
    writer.undo_edits_unless(finite)
    if scale:
        _adapt_scale(writer, scale, finite, op.And(loss_is_finite, op.Not(finite)))
    writer.updates = cut(op, layout.UPDATES, finite, tensor("", DataType.BOOL, []))
    return {
        x: cut(op, f"{OPTIMIZER}{x.name}{layout.GRADIENT}", op.Where(finite, g, 0), x)
        for x, g in gradients.items()
    }


def _adapt_scale(writer: StateWriter, scale: Value, finite: Value, overflowed: Value) -> None:
    """Update the loss scale as `torch.amp.GradScaler` does, but ignore a non-finite loss."""
    op, good = writer.op, writer.declare(layout.GOOD_BATCHES, np.array(0, np.int64))
    count = op.Where(overflowed, 0, op.Add(good, op.cast_like(finite, good)))
    grows = op.GreaterOrEqual(count, _BATCHES_TO_DOUBLE)
    new = op.Where(overflowed, op.Mul(scale, 0.5), op.Where(grows, op.Mul(scale, 2), scale))
    writer.advance(scale, op.Clip(new, *_SCALES))
    writer.advance(good, op.Where(grows, 0, count))


def _gradients(op: Builder, weights: list[Value], scale: Value | int) -> dict[Value, Value]:
    """As in PyTorch, a weight that the loss ignores gets no gradient, and so no weight decay."""
    loss = op.graph.outputs[0]
    (reach,) = dependency_masks(op.graph, [loss], weights)
    reached = [x for bit, x in enumerate(weights) if reach >> bit & 1]
    if not reached:
        raise OrtgradError("The loss depends on none of the weights to train.")
    gradients = backward(op, [(loss, op.cast_like(scale, loss))], reached)
    return {x: dx or op.zeros_like(x) for x, dx in zip(reached, gradients, strict=True)}
