"""A backward graph as a series of sessions, each of which lets go of what it was last to read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ortgrad.engine.derivation import BackwardSignature
from ortgrad.passes import stages
from ortgrad.passes.simplify import simplify
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.session import Session
from ortgrad.targets.devices import DeviceTarget


def staged(
    target: DeviceTarget, graph: ir.Graph, signature: BackwardSignature
) -> tuple[list[ir.Graph], BackwardSignature]:
    count = len(signature.inner)
    simplify(graph)
    target.prepare(graph)
    stages.schedule(graph, graph.inputs[count + len(signature.feeds) :])
    parts, results = stages.cut(graph, graph.inputs[:count], target.costs.stage_payoff)
    reads = [part.reads for part in parts]
    return [part.graph for part in parts], signature._replace(reads=reads, results=results)


class Backward:
    """`stages.Stage` explains how values are numbered."""

    def __init__(
        self,
        graphs: Sequence[Lowered],
        signature: BackwardSignature,
        devices: Sequence[torch.device],
        device: torch.device,
        open_session: Callable[[Lowered, list[torch.device]], Session],
    ) -> None:
        """`devices` are those of the program's inputs, and `device` that of everything else."""
        self.inner, self.feeds, reads = signature.inner, signature.feeds, signature.reads
        # Each gradient is a cotangent, passed on, or else a result.
        first = len(self.inner) + len(self.feeds)
        places = [*range(first, first + signature.cotangents), *signature.results]
        numbers = {position: places[i] for position, i in signature.gradients}
        self._gradients = [numbers.get(position, -1) for position in range(len(devices))]
        where = {number: devices[position] for position, number in numbers.items()}
        last = {number: stage for stage, read in enumerate(reads) for number in read}
        self._stages, start = [], first + signature.cotangents
        ready = {number: stage + 1 for number, stage in last.items()}
        for stage, (graph, read) in enumerate(zip(graphs, reads, strict=True)):
            made = range(start, start := start + len(graph.outputs))
            session = open_session(graph, [where.get(number, device) for number in made])
            ready = dict.fromkeys(made, stage + 1) | ready
            spent = [n for n in read if last[n] == stage and n not in where]
            self._stages.append((session, read, spent if stage + 1 < len(graphs) else []))
        # A hook may edit a weight or its gradient once it has that, so no later stage reads them.
        fed = {position: len(self.inner) + i for i, position in enumerate(self.feeds)}
        self._stages_before = [
            max(ready.get(number, 0), ready.get(fed.get(position, -1), 0))
            for position, number in enumerate(self._gradients)
        ]

    def run(self, values: list[Any]) -> list[torch.Tensor | None]:
        """Each input's gradient, from the inner values, the feeds and the cotangents."""
        _advance(self._stages, values)
        values.append(None)  # For the inputs that have no gradient.
        return list(map(values.__getitem__, self._gradients))

    def in_groups(
        self, values: list[Any], groups: Sequence[list[int]]
    ) -> Iterator[list[torch.Tensor | None]]:
        """As `run`, but each group of inputs gets its gradients as soon as they are final."""
        done, numbers = 0, [[self._gradients[i] for i in group] for group in groups]
        for i, group in enumerate(groups):
            due = max(done, *map(self._stages_before.__getitem__, group))
            _advance(self._stages[done : (done := due)], values)
            yield _taken(values, numbers[i], set().union(*numbers[i + 1 :]))


def _advance(stages: Sequence[tuple[Session, list[int], list[int]]], values: list[Any]) -> None:
    for session, read, spent in stages:
        values += session.run(list(map(values.__getitem__, read)))
        for number in spent:
            values[number] = None


def _taken(values: list[Any], numbers: list[int], later: set[int]) -> list[torch.Tensor | None]:
    """Autograd copies a gradient that anything else still holds."""
    found = [values[number] if number >= 0 else None for number in numbers]
    for number in set(numbers) - later - {-1}:
        values[number] = None
    return found
