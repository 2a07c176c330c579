"""A backward graph as a series of sessions. Each value is freed after the last that reads it."""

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


def split_into_stages(
    target: DeviceTarget, graph: ir.Graph, signature: BackwardSignature
) -> tuple[list[ir.Graph], BackwardSignature]:
    """The graph's stages, and its signature with what each stage reads."""
    count = len(signature.intermediates)
    simplify(graph)
    target.prepare(graph)
    stages.schedule(graph, graph.inputs[count + len(signature.feeds) :])
    parts, results = stages.cut(graph, graph.inputs[:count], target.costs.stage_payoff)
    reads = [part.reads for part in parts]
    return [part.graph for part in parts], signature._replace(reads=reads, results=results)


class Backward:
    """The sessions of one backward graph. `stages.Stage` explains how values are numbered."""

    def __init__(
        self,
        graphs: Sequence[Lowered],
        signature: BackwardSignature,
        devices: Sequence[torch.device],
        device: torch.device,
        open_session: Callable[[Lowered, list[torch.device]], Session],
    ) -> None:
        """`devices` are those of the program's inputs. Every other value is on `device`."""
        self.intermediates, self.feeds, reads = (
            signature.intermediates,
            signature.feeds,
            signature.reads,
        )
        # Each gradient is either a cotangent that is passed through, or an output of a stage.
        first = len(self.intermediates) + len(self.feeds)
        candidates = [*range(first, first + signature.cotangents), *signature.results]
        gradient_numbers = {position: candidates[i] for position, i in signature.gradients}
        self._gradients = [gradient_numbers.get(position, -1) for position in range(len(devices))]
        gradient_devices = {
            number: devices[position] for position, number in gradient_numbers.items()
        }
        last_reader = {number: stage for stage, read in enumerate(reads) for number in read}
        self._stages, start = [], first + signature.cotangents
        ready = {number: stage + 1 for number, stage in last_reader.items()}
        for stage, (graph, read) in enumerate(zip(graphs, reads, strict=True)):
            produced = range(start, start := start + len(graph.outputs))
            session = open_session(
                graph, [gradient_devices.get(number, device) for number in produced]
            )
            ready = dict.fromkeys(produced, stage + 1) | ready
            to_free = [n for n in read if last_reader[n] == stage and n not in gradient_devices]
            self._stages.append((session, read, to_free if stage + 1 < len(graphs) else []))
        # A hook may edit a weight or its gradient as soon as autograd has the gradient. So it is
        # handed over only after the last stage that reads either of them.
        feed_numbers = {
            position: len(self.intermediates) + i for i, position in enumerate(self.feeds)
        }
        self._stages_before = [
            max(ready.get(number, 0), ready.get(feed_numbers.get(position, -1), 0))
            for position, number in enumerate(self._gradients)
        ]

    def run(self, values: list[Any]) -> list[torch.Tensor | None]:
        """Each input's gradient. `values` are the intermediates, the feeds and the cotangents."""
        _run_stages(self._stages, values)
        values.append(None)  # An input that has no gradient has the number -1.
        return list(map(values.__getitem__, self._gradients))

    def in_groups(
        self, values: list[Any], groups: Sequence[list[int]]
    ) -> Iterator[list[torch.Tensor | None]]:
        """As `run`, but each group of inputs gets its gradients as soon as they are final."""
        done, numbers = 0, [[self._gradients[i] for i in group] for group in groups]
        for i, group in enumerate(groups):
            end = max(done, *map(self._stages_before.__getitem__, group))
            _run_stages(self._stages[done : (done := end)], values)
            yield _take_gradients(values, numbers[i], set().union(*numbers[i + 1 :]))


def _run_stages(stages: Sequence[tuple[Session, list[int], list[int]]], values: list[Any]) -> None:
    for session, read, to_free in stages:
        values += session.run(list(map(values.__getitem__, read)))
        for number in to_free:
            values[number] = None


def _take_gradients(
    values: list[Any], numbers: list[int], needed_later: set[int]
) -> list[torch.Tensor | None]:
    """Remove these gradients from `values`, since autograd copies one that is still referenced."""
    gradients = [values[number] if number >= 0 else None for number in numbers]
    for number in set(numbers) - needed_later - {-1}:
        values[number] = None
    return gradients
