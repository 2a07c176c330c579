"""From a graph that computes a loss to the files that train it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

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


class Trained(NamedTuple):
    """A weight, with what the optimizer already knows of it."""

    name: str
    done: int = 0
    slots: Mapping[str, np.ndarray] = {}


class Group(NamedTuple):
    settings: Settings
    weights: Sequence[Trained]


def add_update(graph: Graph, groups: Sequence[Group], max_grad_norm: float | None) -> State:
    """Add the backward pass and the update, and return the optimizer's state.

    The graph's first output is the loss. If it has an output `<name>.next` for a trained weight,
    the update starts from that.
    """
    op, state = Builder(graph), State()
    inputs = {value.name: value for value in graph.inputs}
    taken = {value.name for value in own_values(graph)}
    edited = {value.name: value for value in graph.outputs}

    def declare(name: str, data: np.ndarray) -> Value:
        if name in taken:
            raise OrtgradError(f"The name {name!r} would stand for two values. Rename the model's.")
        state[name] = data
        graph.inputs.append(tensor(name, DataType.from_numpy(data.dtype), data.shape))
        return graph.inputs[-1]

    def advance(old: Value, new: Value) -> None:
        name = f"{old.name}.next"
        if name in edited:
            graph.outputs.remove(edited[name])
            edited[name].name = f"{old.name}.edited"
        graph.outputs.append(op.Identity(new))
        graph.outputs[-1].name = name

    weights = [inputs[weight.name] for group in groups for weight in group.weights]
    gradients = _gradients(op, weights)
    if clip := clipping_factor(op, [*gradients.values()], max_grad_norm):
        wide = {x: widen(op, g) for x, g in gradients.items()}
        gradients = {x: op.Mul(g, op.cast_like(clip, g)) for x, g in wide.items()}
    most = max(weight.done for group in groups for weight in group.weights)
    step = declare(f"{OPTIMIZER}step", np.array(most, np.int64))
    precise = any(x.dtype == DataType.DOUBLE for x in weights)
    for number, (settings, members) in enumerate(groups):
        name = f"{OPTIMIZER}lr" + (f".{number}" if len(groups) > 1 else "")
        lr = Number(op, declare(name, np.array(float(settings["lr"]), "f8" if precise else "f4")))
        rule = Rule.of(settings)
        scalars = {
            done: coefficients(rule, settings, lr, Number(op, op.Sub(step, most - done)))
            for done in {weight.done for weight in members}
        }
        for weight in (weight for weight in members if inputs[weight.name] in gradients):
            x = inputs[weight.name]
            blank = np.zeros(x.shape.numpy(), dtype(x).numpy())  # type: ignore[union-attr]
            slots = [
                declare(f"{OPTIMIZER}{x.name}.{slot}", weight.slots.get(slot, blank))
                for slot in rule.slots
            ]
            start = edited.get(f"{x.name}.next", x)
            own = {name: getattr(c, "value", c) for name, c in scalars[weight.done].items()}
            results = updated(op, rule, own, gradients[x], [start, *slots])
            for old, new in zip([x, *slots], results, strict=True):
                advance(old, new)
    advance(step, op.Add(step, 1))
    return state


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
