"""A backward graph as a series of sessions, each of which lets go of what it was last to read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortgrad.passes import stages
from ortgrad.passes.simplify import simplify
from ortgrad.runtime.session import Lowered, Session
from ortgrad.targets.cpu import rules as cpu


def staged(device: torch.device, graph: ir.Graph, wiring: dict[str, Any]) -> list[ir.Graph]:
    """Cut the graph, and add to its wiring what `Backward` must know of the parts."""
    count = len(wiring["inner"])
    simplify(graph)
    if device.type == "cpu":  # A cut would hide a sparse gradient from the layers before it.
        cpu.prepare(graph)
    stages.schedule(graph, graph.inputs[count + len(wiring["feeds"]) :])
    parts, wiring["results"] = stages.cut(graph, graph.inputs[:count])
    wiring["reads"] = [part.reads for part in parts]
    return [part.graph for part in parts]


class Backward:
    """`stages.Stage` explains how values are numbered."""

    def __init__(
        self,
        graphs: Sequence[Lowered],
        wiring: dict[str, Any],
        devices: Sequence[torch.device],
        device: torch.device,
        open_session: Callable[[Lowered, list[torch.device]], Session],
    ) -> None:
        """`devices` are those of the program's inputs, and `device` that of everything else."""
        self._inner: list[int] = wiring["inner"]
        self.feeds: list[int] = wiring["feeds"]
        # Each gradient is a cotangent, passed on, or else a result.
        count, reads = len(self._inner), wiring.get("reads", [])
        first = count + len(self.feeds)
        places = [*range(first, first + wiring["cotangents"]), *wiring.get("results", [])]
        self._gradients = [(position, places[i]) for position, i in wiring["gradients"]]
        where = {number: devices[position] for position, number in self._gradients}
        last = {number: stage for stage, numbers in enumerate(reads) for number in numbers}
        self._stages, start = [], first + wiring["cotangents"]
        for stage, (graph, numbers) in enumerate(zip(graphs, reads, strict=True)):
            made = range(start, start := start + len(graph.outputs))
            session = open_session(graph, [where.get(number, device) for number in made])
            spent = [n for n in numbers if last[n] == stage and n not in where]
            self._stages.append((session, numbers, sum(n < count for n in numbers), spent))

    def start(
        self, inner: Sequence[Any], feeds: Sequence[Tensor], seeds: list[Tensor]
    ) -> list[Any]:
        return [*map(inner.__getitem__, self._inner), *feeds, *seeds]

    def run(self, values: list[Any], *, held: bool) -> list[tuple[int, Tensor]]:
        """Each input's position and gradient. With `held`, inner values are ONNX Runtime's own."""
        for session, numbers, count, spent in self._stages:
            inner, tensors = (numbers[:count], numbers[count:]) if held else ((), numbers)
            values += session(map(values.__getitem__, tensors), map(values.__getitem__, inner))
            for number in spent:
                values[number] = None
        return [(position, values[number]) for position, number in self._gradients]
