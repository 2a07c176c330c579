"""Gradient accumulation, which is inserted between a training graph's gradients and its update."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx_ir import DataType, Graph, Value

from ortgrad.errors import OrtgradError
from ortgrad.export.folder.layout import (
    ACCUMULATE,
    ACCUMULATED,
    GRADIENT,
    GRADIENT_SUM,
    NEXT,
    OPTIMIZER,
    UPDATES,
    State,
)
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import dtype, tensor

_INPUT_SUFFIX = ".read"


def cut(op: Builder, name: str, value: Value, like: Value) -> Value:
    """Make `value` an output called `name`, and return a new input that stands for it.

    No rewrite can reach across this cut, so the value survives simplification.
    """
    op.graph.outputs.append(op.Identity(value))
    op.graph.outputs[-1].name = name
    op.graph.inputs.append(tensor(name + _INPUT_SUFFIX, like.dtype, like.shape))
    return op.graph.inputs[-1]


def join(graph: Graph) -> None:
    """Reconnect every `cut`. Each value keeps the name that it was given there."""
    graph_inputs = {x.name: x for x in graph.inputs}
    for y in list(graph.outputs):
        if placeholder := graph_inputs.get(f"{y.name}{_INPUT_SUFFIX}"):
            graph.inputs.remove(placeholder)
            graph.outputs.remove(y)
            y.type, y.shape = placeholder.type, placeholder.shape
            if y.uses():  # Only the update may read the named value.
                name, y.name = y.name, walk.fresh_name("uncut")
                y = Builder(graph).Identity(y)
                y.name = name
            placeholder.replace_all_uses_with(y)
    graph.sort()


def gradients_of(graph: Graph) -> dict[str, Value]:
    """The gradient of each weight that the graph trains, by the weight's name."""
    named = ((str(y.name), y) for node in graph for y in node.outputs)
    return {
        name.removeprefix(OPTIMIZER).removesuffix(GRADIENT): y
        for name, y in named
        if name.startswith(OPTIMIZER) and name.endswith(GRADIENT)
    }


def check_count(accumulate: object) -> None:
    if (
        not isinstance(accumulate, int | np.integer)
        or isinstance(accumulate, bool)
        or accumulate < 1
    ):
        raise OrtgradError(
            f"`accumulate` must be a positive number of batches, not {accumulate!r}."
        )


def accumulation_state(weights: Mapping[str, np.ndarray], batches: int) -> State:
    """The initial state for updating these weights once in every `batches` batches."""
    sums = {f"{OPTIMIZER}{name}{GRADIENT_SUM}": np.zeros_like(x) for name, x in weights.items()}
    return sums | {ACCUMULATE: np.array(batches, np.int64), ACCUMULATED: np.array(0, np.int64)}


def is_accumulation(name: str) -> bool:
    """Whether `name` is an entry of `accumulation_state`."""
    is_sum = name.startswith(OPTIMIZER) and name.endswith(GRADIENT_SUM)
    return is_sum or name in (ACCUMULATE, ACCUMULATED)


def add_accumulation(graph: Graph) -> None:
    """Add the inputs and outputs of `accumulation_state`, and update by the mean gradient."""
    op = Builder(graph)
    finite = next(y for node in graph for y in node.outputs if y.name == UPDATES)
    gradients = gradients_of(graph)
    uses = {value: list(value.uses()) for value in (finite, *gradients.values())}

    def declare(name: str, kind: DataType, shape: Any) -> Value:
        graph.inputs.append(tensor(name, kind, shape))
        return graph.inputs[-1]

    def advance(old: Value, new: Value) -> None:
        new.name, new.shape = f"{old.name}{NEXT}", old.shape
        graph.outputs.append(new)

    def redirect(old: Value, new: Value) -> None:
        for node, position in uses[old]:
            node.replace_input_with(position, new)

    batches_per_step, accumulated = (
        declare(name, DataType.INT64, []) for name in (ACCUMULATE, ACCUMULATED)
    )
    count = op.Add(accumulated, op.cast(finite, DataType.INT64))
    due = op.GreaterOrEqual(count, op.Max(batches_per_step, 1))
    redirect(finite, due)
    advance(accumulated, op.Where(due, 0, count))
    kinds = dict.fromkeys(map(dtype, gradients.values()))
    divisors = {kind: op.cast(op.Max(count, 1), kind) for kind in kinds}
    keep_sum = {kind: op.cast(op.Not(due), kind) for kind in kinds}
    for name, gradient in gradients.items():
        old = declare(f"{OPTIMIZER}{name}{GRADIENT_SUM}", dtype(gradient), gradient.shape)
        total = op.Add(old, gradient)
        redirect(gradient, op.Div(total, divisors[dtype(gradient)]))
        advance(old, op.Mul(total, keep_sum[dtype(gradient)]))
    graph.sort()
