"""Merging every path through a step into one graph, in which Where selects the results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir import Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import OPSET, same_shape
from ortgrad.optim.tracing.places import Place, describe_place
from ortgrad.optim.tracing.single_run import EDIT, Result, Run
from ortgrad.optim.tracing.value_numbering import ValueNumbering

_MAX_PATHS = 16


class Step(NamedTuple):
    """The merged graph of all runs, which has no outputs yet. `Run` explains the fields."""

    graph: ir.Graph
    inputs: dict[Place, Value]
    results: dict[Place, Result]
    initial: dict[Place, Value]
    runs: list[Run]


def explore(run: Callable[[Callable[[int], bool]], Run]) -> Step:
    """Trace every path and merge them. `run` takes a function that decides each condition."""
    runs: list[Run] = []
    pending: list[list[bool]] = [[]]
    while pending:
        prefix = pending.pop()
        runs.append(run(functools.partial(_following, prefix)))
        taken = [outcome for _, outcome in runs[-1].decisions]
        pending += [[*taken[:i], False] for i in range(len(prefix), len(taken))]
        if len(runs) + len(pending) > _MAX_PATHS:
            raise UnsupportedError(f"its step branches on its numbers in over {_MAX_PATHS} ways")
    return _merged(runs)


def _following(prefix: list[bool], number: int) -> bool:
    return prefix[number] if number < len(prefix) else True


def new_graph() -> ir.Graph:
    return ir.Graph((), (), nodes=(), opset_imports={"": OPSET}, name="update")


def inline(op: Builder, step: Step | Run, inputs: Mapping[Place, Value]) -> dict[Any, Any]:
    """Copy a step's nodes onto other inputs. Returns the copy of each value."""
    mapping: dict[Any, Any] = {x: inputs[place] for place, x in step.inputs.items()}
    op.copy(step.graph, mapping)
    return mapping


def _merged(runs: list[Run]) -> Step:
    op = Builder(new_graph())
    inputs = {place: walk.copy_value(x) for place, x in runs[0].inputs.items()}
    op.graph.inputs.extend(inputs.values())
    copies, numbering = [inline(op, run, inputs) for run in runs], ValueNumbering({})
    conditions = [
        [copy[x] if outcome else op.Not(copy[x]) for x, outcome in run.decisions]
        for run, copy in zip(runs, copies, strict=True)
    ]
    taken = [functools.reduce(op.And, each) for each in conditions[:-1]]
    results = {}
    for place in dict.fromkeys(place for run in runs for place in run.results):
        written = [run.results.get(place) for run in runs]
        values = [
            copy.get(result.value) if result else inputs.get(place)
            for result, copy in zip(written, copies, strict=True)
        ]
        forms = list(dict.fromkeys(result.form for result in written if result))
        if all(result and result.value is None for result in written) and len(forms) == 1:
            results[place] = Result(None, forms[0])
            continue
        *others, value = values
        if not all(x and value and x.dtype == value.dtype and same_shape(x, value) for x in values):
            raise UnsupportedError(
                f"what its step keeps in {describe_place(place)} depends on a branch"
            )
        for condition, other in zip(taken, others, strict=True):
            if numbering.of(other) != numbering.of(value):  # type: ignore[arg-type]
                value = op.Where(condition, other, value)
        form = float if float in forms else next((x for x in forms if x != EDIT), EDIT)
        results[place] = Result(value, form)
    initial = {place: copies[0][x] for place, x in runs[0].initial.items()}
    return Step(op.graph, inputs, results, initial, runs)
