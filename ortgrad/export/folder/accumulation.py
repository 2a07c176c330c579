"""The seam between a training graph's gradients and its update, where batches can be added up."""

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

_FAR_SIDE = ".read"


def cut(op: Builder, name: str, value: Value, like: Value) -> Value:
    """Give the value out as `name`, and take it in again. No rewrite can then reach across."""
    op.graph.outputs.append(op.Identity(value))
    op.graph.outputs[-1].name = name
    op.graph.inputs.append(tensor(name + _FAR_SIDE, like.dtype, like.shape))
    return op.graph.inputs[-1]


def join(graph: Graph) -> None:
    """Close every cut. Each value keeps its name."""
    given = {x.name: x for x in graph.inputs}
    for y in list(graph.outputs):
        if far := given.get(f"{y.name}{_FAR_SIDE}"):
            graph.inputs.remove(far)
            graph.outputs.remove(y)
            y.type, y.shape = far.type, far.shape
            if y.uses():  # Only the update may read the named value.
                name, y.name = y.name, walk.fresh_name("uncut")
                y = Builder(graph).Identity(y)
                y.name = name
            far.replace_all_uses_with(y)
    graph.sort()


def gradients_of(graph: Graph) -> dict[str, Value]:
    """By the name of each weight that the graph trains."""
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
    """What a graph that trains these weights needs, to update once in so many batches."""
    sums = {f"{OPTIMIZER}{name}{GRADIENT_SUM}": np.zeros_like(x) for name, x in weights.items()}
    return sums | {ACCUMULATE: np.array(batches, np.int64), ACCUMULATED: np.array(0, np.int64)}


def is_accumulation(name: str) -> bool:
    """Whether `accumulation_state` has it."""
    is_sum = name.startswith(OPTIMIZER) and name.endswith(GRADIENT_SUM)
    return is_sum or name in (ACCUMULATE, ACCUMULATED)


def add_accumulation(graph: Graph) -> None:
    """Have the graph take and give that state, and update by the mean of the gradients."""
    op = Builder(graph)
    finite = next(y for node in graph for y in node.outputs if y.name == UPDATES)
    gradients = gradients_of(graph)
    readers = {value: list(value.uses()) for value in (finite, *gradients.values())}

    def declare(name: str, kind: DataType, shape: Any) -> Value:
        graph.inputs.append(tensor(name, kind, shape))
        return graph.inputs[-1]

    def advance(old: Value, new: Value) -> None:
        new.name, new.shape = f"{old.name}{NEXT}", old.shape
        graph.outputs.append(new)

    def redirect(old: Value, new: Value) -> None:
        for node, position in readers[old]:
            node.replace_input_with(position, new)

    wanted, held = (declare(name, DataType.INT64, []) for name in (ACCUMULATE, ACCUMULATED))
    count = op.Add(held, op.cast(finite, DataType.INT64))
    due = op.GreaterOrEqual(count, op.Max(wanted, 1))
    redirect(finite, due)
    advance(held, op.Where(due, 0, count))
    kinds = dict.fromkeys(map(dtype, gradients.values()))
    divisors = {kind: op.cast(op.Max(count, 1), kind) for kind in kinds}
    kept = {kind: op.cast(op.Not(due), kind) for kind in kinds}
    for name, gradient in gradients.items():
        old = declare(f"{OPTIMIZER}{name}{GRADIENT_SUM}", dtype(gradient), gradient.shape)
        total = op.Add(old, gradient)
        redirect(gradient, op.Div(total, divisors[dtype(gradient)]))
        advance(old, op.Mul(total, kept[dtype(gradient)]))
    graph.sort()
