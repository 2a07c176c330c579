"""Building the training and evaluation graphs of an ONNX model."""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir import Node

from ortgrad.errors import OrtgradError, UnsupportedError
from ortgrad.export.folder.layout import TARGET, State
from ortgrad.export.folder.update import Group, TrainedWeight, add_update
from ortgrad.export.folder.writing import FolderContents
from ortgrad.export.from_onnx.language_models import note_head_sizes, supply_inputs
from ortgrad.export.from_onnx.loss_models import add_loss_model
from ortgrad.export.from_onnx.losses import CAUSAL, LOSSES, add_loss
from ortgrad.export.onnx_model import finishing, preparation
from ortgrad.export.onnx_model.gradients import choose_values
from ortgrad.export.onnx_model.stored_tensors import defined_values, fed_inputs, hoist
from ortgrad.export.onnx_model.validation import independent_copy
from ortgrad.export.onnx_model.weights import select_weights
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import optional_output, rewrite
from ortgrad.graph.values import attribute, describe, inputs, scalar, source
from ortgrad.names import Names, listed, nearest, quoted
from ortgrad.optim.hyperparameters import TRACED, checked_settings
from ortgrad.passes.simplify import simplify

# Builds the group of an optimizer that needs PyTorch, from its options and its weights.
Tracer = Callable[[Mapping[str, Any], Mapping[str, ir.Value]], Group]


class Objective(NamedTuple):
    """The arguments of `export_training` that define the loss."""

    loss: str | ir.Model | None
    of: str | None
    class_axis: int | None


def training_models(
    model: ir.Model,
    objective: Objective,
    wrt: Names,
    optimizer: Any,
    max_grad_norm: float | None,
    trace: Tracer,
) -> FolderContents:
    """Build the training and evaluation graphs. This changes `model` and a loss model in place."""
    train, declared = _with_loss(model, objective)
    graph, evaluation = train.graph, independent_copy(train)
    # In onnx-ir 1.2, `del graph.outputs[1:]` would leave those values marked as outputs.
    graph.outputs[1:] = []
    walk.prune(graph)
    weights = select_weights(graph, wrt)
    groups = _groups(optimizer, {name: graph.initializers[name] for name in weights}, trace)
    statistics = _training_mode(Builder(graph))
    state = _initializers_to_inputs(graph, [*weights, *statistics])
    forward_nodes = set(graph)
    optimizer_state = add_update(graph, groups, max_grad_norm)
    simplify(graph, frozen=forward_nodes)

    _evaluation_mode(Builder(evaluation.graph))
    hoist(evaluation.graph, weights)
    _initializers_to_inputs(evaluation.graph, list(state))
    for each in (train, evaluation):
        finishing.standardize(each)
        for name, value in list(each.graph.initializers.items()):
            if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
                del each.graph.initializers[name]
        finishing.finalize(each, declared)
        if objective.loss == CAUSAL:
            supply_inputs(each.graph, {*state, *optimizer_state})
    return FolderContents(train, evaluation, state | optimizer_state)


def _with_loss(model: ir.Model, objective: Objective) -> tuple[ir.Model, finishing.Shapes]:
    """Prepare the model, and add `loss` as its first output. Also returns the shapes to declare."""
    declared = finishing.interface_shapes(model.graph)
    model = preparation.prepare(model)
    graph, op = model.graph, Builder(model.graph)
    note_head_sizes(graph)
    values = {str(value.name): value for value in defined_values(graph)}
    spec, count = objective.loss, len(graph.inputs)
    if isinstance(spec, ir.Model):
        wired = _wiring(spec, objective, values, graph)
        consumed = list(wired.values())
        added = [x.name for x in fed_inputs(spec.graph) if x.name not in wired]
    else:
        consumed, added = [_prediction(objective, values, graph)], [TARGET] if spec else []
    for name in ("loss", *added):
        if (clashing := values.get(str(name))) is not None:
            if clashing.is_graph_input() or clashing.is_initializer():
                raise OrtgradError(f"The model has an input named {name!r}. Rename it.")
            clashing.name = f"model.{name}"
    y = consumed[0]
    if isinstance(spec, ir.Model):
        loss = add_loss_model(model, spec, wired)
    elif spec is not None:
        loss = add_loss(op, spec, y, objective.class_axis)
    elif y.shape is not None and all(size == 1 for size in y.shape):
        loss = op.reshape(y, [])
        if y.is_graph_output():
            graph.outputs.remove(y)
    else:
        raise OrtgradError(
            f"{y.name!r} is {describe(y)}, so it is no loss itself. "
            f"Name one with `loss`: {', '.join(LOSSES)}."
        )
    pairs = (zip(x.shape or (), declared.get(x.name) or (), strict=False) for x in consumed)
    labels = dict(itertools.chain(*pairs))
    for x in graph.inputs[count:]:
        named = (d if isinstance(d, int) else labels.get(d) for d in x.shape or ())
        declared[x.name] = None if x.shape is None else ir.Shape(named)
    graph.outputs.insert(0, op.Identity(loss))
    graph.outputs[0].name, declared["loss"] = "loss", ir.Shape([])
    return model, declared


def _prediction(objective: Objective, values: Mapping[str, ir.Value], graph: ir.Graph) -> ir.Value:
    """The value that the loss is computed from."""
    logits = [y for y in graph.outputs if y.name == "logits" and objective.loss == CAUSAL]
    y, *others = choose_values("of", objective.of, values, logits or list(graph.outputs))
    if others:
        names = quoted(value.name for value in (y, *others))
        raise OrtgradError(f"The loss takes one output: choose among {names} with `of`.")
    return y


def _wiring(
    loss: ir.Model, objective: Objective, values: Mapping[str, ir.Value], graph: ir.Graph
) -> dict[str, ir.Value]:
    """Map the inputs of a loss model to values of the model.

    Inputs, initializers and outputs are matched by name. The loss's first input takes the predicted
    value if `of` is given, or if no output matches.
    """
    if objective.class_axis is not None:
        raise OrtgradError("`class_axis` is for cross-entropy, not for a loss model.")
    names = [str(x.name) for x in fed_inputs(loss.graph)]
    if not names:
        raise OrtgradError("The loss model takes no input.")
    named = {x.name: x for x in (*graph.inputs, *graph.initializers.values(), *graph.outputs)}
    wired = {name: named[name] for name in names if name in named}
    if objective.of is not None or not any(y.is_graph_output() for y in wired.values()):
        wired[names[0]] = _prediction(objective, values, graph)
    return wired


def _matches(patterns: Any, names: Sequence[str], role: str) -> list[str]:
    matches: list[str] = []
    for pattern in listed(patterns):
        hits = [pattern] if pattern in names else fnmatch.filter(names, str(pattern))
        if not hits or not isinstance(pattern, str):
            hint = nearest(pattern, names)
            raise OrtgradError(f"`{role}` has {pattern!r}, which matches no weight.{hint}")
        matches += hits
    return list(dict.fromkeys(matches))


def _groups(optimizer: Any, weights: Mapping[str, ir.Value], trace: Tracer) -> list[Group]:
    """Build the optimizer's groups. Each weight joins the first group whose `params` match it."""
    several = isinstance(optimizer, list | tuple)
    groups, remaining = [], dict.fromkeys(weights)
    for entry in optimizer if several else [optimizer]:
        if not isinstance(entry, str | Mapping):
            raise TypeError(
                'For an ONNX model, `optimizer` is a name such as "adamw", a dict such as '
                f'{{"name": "adamw", "lr": 1e-4}}, or a list of dicts, not {type(entry).__name__}.'
            )
        options = {"name": entry} if isinstance(entry, str) else dict(entry)
        names = [
            n
            for n in _matches(options.pop("params", "*"), list(weights), "params")
            if n in remaining
        ]
        remaining = {name: None for name in remaining if name not in set(names)}
        if str(options.get("name")).lower() in TRACED:
            groups.append(trace(options, {name: weights[name] for name in names}))
        else:
            groups.append(Group(checked_settings(options), [TrainedWeight(name) for name in names]))
    if remaining:
        raise OrtgradError(
            f"No group of the optimizer has {quoted(remaining)}. Narrow `wrt`, or add one."
        )
    return groups


def _initializers_to_inputs(graph: ir.Graph, names: list[str]) -> State:
    """Turn initializers into inputs, and return their data."""
    state = State()
    for name in dict.fromkeys(names):
        value = graph.initializers.pop(name)
        assert value.const_value is not None
        try:
            state[name], value.const_value = value.const_value.numpy(), None
        except (OSError, ValueError) as error:
            raise OrtgradError(f"Cannot read the data of {name!r}: {error}") from error
        if not value.is_graph_input():
            graph.inputs.append(value)
    return state


def _is_in_training_mode(node: Node, op_type: str) -> bool:
    if (node.domain, node.op_type) != ("", op_type):
        return False
    return bool(attribute(node, "training_mode") or scalar(inputs(node, 3)[2]) is True)


def _training_mode(op: Builder) -> list[str]:
    """Rewrite Dropout, and output BatchNormalization's new statistics. Returns their names."""
    graph, statistics = op.graph, []
    for node in list(graph.all_nodes()):
        if _is_in_training_mode(node, "Dropout") and node.graph is graph:
            rewrite(op, node, _dropout)
        if not _is_in_training_mode(node, "BatchNormalization"):
            continue
        for position, old in enumerate(inputs(node)[3:], 1):
            if node.graph is not graph or not old.is_initializer() or len(old.uses()) > 1:
                raise UnsupportedError(
                    "its running statistics cannot be kept up to date",
                    source(node),
                    "Give it initializers of its own in the main graph, or leave training mode.",
                )
            graph.outputs.append(op.Identity(optional_output(node, position)))
            graph.outputs[-1].name = f"{old.name}.next"
            statistics.append(old.name)
    return statistics


def _dropout(op: Builder, node: Node) -> Any:
    """Dropout in plain operators. ONNX Runtime 1.32 may delete a Dropout, or give two one mask."""
    x, given = inputs(node, 2)
    ratio = op.cast(op.value(0.5 if given is None else given), ir.DataType.FLOAT)
    keep = op.GreaterOrEqual(op.like(op.RandomUniformLike(x, dtype=ir.DataType.FLOAT), x), ratio)
    return op.Mul(x, op.Div(op.cast_like(keep, x), op.cast_like(op.Sub(1, ratio), x))), keep


def _evaluation_mode(op: Builder) -> None:
    for node in list(op.graph):
        for body in walk.subgraphs(node):
            _evaluation_mode(Builder(body, op))
        if _is_in_training_mode(node, "Dropout"):
            node.resize_inputs(1)
        elif _is_in_training_mode(node, "BatchNormalization"):
            rewrite(op, node, _with_running_statistics)


def _with_running_statistics(op: Builder, node: Node) -> Any:
    y = op.BatchNormalization(*node.inputs, epsilon=attribute(node, "epsilon"))
    return y, *node.inputs[3:]
