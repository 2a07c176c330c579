"""From a graph that computes a loss to the files that train it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import safetensors.numpy
from onnx_ir import DataType, Graph, Value

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff.sweep import backward, connections
from ortgrad.errors import OrtgradError
from ortgrad.export.models import own_values
from ortgrad.export.onnx_files import StrPath, save
from ortgrad.files import drafts
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import dtype, tensor
from ortgrad.ops.norms import widen
from ortgrad.ops.updates import Rule, updated
from ortgrad.optim.rules import Number, Settings, clipping_factor, coefficients

State = dict[str, np.ndarray]
FORMAT = "1"
OPTIMIZER = "optimizer."  # The start of every name in the state that is not the model's.
STEP = f"{OPTIMIZER}step"
LAG = "lag"  # For a weight that has had fewer steps than others, how many fewer.


class Trained(NamedTuple):
    """A weight, with what the optimizer already knows of it."""

    name: str
    done: int = 0
    slots: Mapping[str, np.ndarray] = {}


class Group(NamedTuple):
    """Without `traced`, its settings name a `Rule`. Groups of one optimizer share a `traced`."""

    settings: Settings
    weights: Sequence[Trained]
    traced: Callable[[Writer, list[Value | None]], None] | None = (
        None  # It takes the groups' rates.
    )


class Writer:
    """Adds the state's inputs and outputs to a graph whose first output is the loss."""

    def __init__(self, graph: Graph) -> None:
        self.op, self.state = Builder(graph), State()
        self.gradients: dict[str, Value] = {}  # By the weight's name.
        self._inputs = {value.name: value for value in graph.inputs}
        self._taken = {value.name for value in own_values(graph)}
        self._edited = {value.name: value for value in graph.outputs}

    def weight(self, name: str) -> tuple[Value, Value]:
        """Its input, and what the update starts from: its output `<name>.next`, if it has one."""
        return self._inputs[name], self._edited.get(f"{name}.next", self._inputs[name])

    def declare(self, name: str, data: np.ndarray) -> Value:
        if name in self._taken or name in self.state:
            raise OrtgradError(f"The name {name!r} would stand for two values. Rename the model's.")
        self.state[name] = data
        self.op.graph.inputs.append(tensor(name, DataType.from_numpy(data.dtype), data.shape))
        return self.op.graph.inputs[-1]

    def advance(self, old: Value, new: Value) -> None:
        name, outputs = f"{old.name}.next", self.op.graph.outputs
        if name in self._edited:
            outputs.remove(self._edited[name])
            self._edited[name].name = f"{old.name}.edited"
        outputs.append(self.op.Identity(new))
        outputs[-1].name = name


def rate_name(group: int, groups: int) -> str:
    return f"{OPTIMIZER}lr" + (f".{group}" if groups > 1 else "")


def add_update(graph: Graph, groups: Sequence[Group], max_grad_norm: float | None) -> State:
    """Add the backward pass and the update, and return the optimizer's state."""
    writer = Writer(graph)
    op, members = writer.op, [weight for group in groups for weight in group.weights]
    weights = [writer.weight(weight.name)[0] for weight in members]
    gradients = _gradients(op, weights)
    if clip := clipping_factor(op, [*gradients.values()], max_grad_norm):
        wide = {x: widen(op, g) for x, g in gradients.items()}
        gradients = {x: op.Mul(g, op.cast_like(clip, g)) for x, g in wide.items()}
    writer.gradients = {str(x.name): g for x, g in gradients.items()}
    most = max(weight.done for weight in members)
    step = writer.declare(STEP, np.array(most, np.int64))
    precision = "f8" if any(x.dtype == DataType.DOUBLE for x in weights) else "f4"
    rates: dict[Any, list[Value | None]] = {}
    for number, group in enumerate(groups):
        lr = group.settings.get("lr")  # A traced optimizer may choose its own.
        name = rate_name(number, len(groups))
        rate = None if lr is None else writer.declare(name, np.array(float(lr), precision))
        if group.traced:
            rates.setdefault(group.traced, []).append(rate)
        elif rate:
            _add_rule(writer, group, Number(op, rate), step, most)
    for traced, own in rates.items():
        traced(writer, own)
    writer.advance(step, op.Add(step, 1))
    return writer.state


def _add_rule(writer: Writer, group: Group, lr: Number, step: Value, most: int) -> None:
    op, rule = writer.op, Rule.of(group.settings)
    scalars = {
        done: coefficients(rule, group.settings, lr, Number(op, op.Sub(step, most - done)))
        for done in {weight.done for weight in group.weights}
    }
    for weight in (weight for weight in group.weights if weight.name in writer.gradients):
        (x, start), stem = writer.weight(weight.name), f"{OPTIMIZER}{weight.name}."
        blank = np.zeros(x.shape.numpy(), dtype(x).numpy())  # type: ignore[union-attr]
        slots = [writer.declare(stem + slot, weight.slots.get(slot, blank)) for slot in rule.slots]
        if slots and weight.done < most:
            writer.declare(stem + LAG, np.array(most - weight.done, np.int64))
        own = {name: getattr(c, "value", c) for name, c in scalars[weight.done].items()}
        results = updated(op, rule, own, writer.gradients[weight.name], [start, *slots])
        for old, new in zip([x, *slots], results, strict=True):
            writer.advance(old, new)


def _gradients(op: Builder, weights: list[Value]) -> dict[Value, Value]:
    """As in PyTorch, a weight that the loss does not reach has none, and so is not decayed."""
    loss = op.graph.outputs[0]
    (reach,) = connections(op.graph, [loss], weights)
    reached = [x for bit, x in enumerate(weights) if reach >> bit & 1]
    if not reached:
        raise OrtgradError("The loss depends on none of the weights to train.")
    found = backward(op, [(loss, op.cast_like(1, loss))], reached)
    return {x: dx or op.zeros_like(x) for x, dx in zip(reached, found, strict=True)}


def write_training(
    directory: StrPath,
    train: ir.Model,
    evaluation: ir.Model,
    state: State,
    sources: Sequence[Path] = (),
) -> None:
    """Both models take the whole state, so that a host can feed them alike."""
    known = {value.name for value in evaluation.graph.inputs}
    missing = (v for v in train.graph.inputs if v.name in state and v.name not in known)
    evaluation.graph.inputs.extend([tensor(str(v.name), v.dtype, v.shape) for v in missing])
    with drafts(Path(directory), sources) as scratch:
        for name, model in (("train.onnx", train), ("eval.onnx", evaluation)):
            model.metadata_props["ortgrad.format"] = FORMAT
            save(model, scratch / name)
        arrays = {name: np.require(data, requirements="C") for name, data in state.items()}
        try:
            safetensors.numpy.save_file(arrays, scratch / "state.safetensors")
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        # safetensors writes for the owner alone, whatever the umask.
        (scratch / "state.safetensors").chmod((scratch / "train.onnx").stat().st_mode)
