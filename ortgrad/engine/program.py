"""An ONNX graph, compiled on demand into the sessions that a call needs."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import onnx_ir as ir
import torch

from ortgrad.engine import cache
from ortgrad.engine.backward import Backward, staged
from ortgrad.engine.derivation import Derivation, Mask, Wired
from ortgrad.engine.lookahead import Lookahead
from ortgrad.engine.observer import Observer
from ortgrad.engine.options import LogLevel
from ortgrad.runtime.session import Lowered, Session
from ortgrad.targets.devices import lowered, readable

T = TypeVar("T")
CPU = torch.device("cpu")
_compiling = threading.RLock()


class Lazy(dict[Mask, T], Generic[T]):
    """Builds each entry when it is first asked for, on one thread at a time."""

    def __init__(self, build: Callable[[Mask], T]) -> None:
        self._build = build

    def __missing__(self, key: Mask) -> T:
        with _compiling:
            return self[key] if key in self else self.setdefault(key, self._build(key))


class Program:
    """A graph as a differentiable function. `plans` is keyed by which inputs require a gradient."""

    def __init__(
        self,
        graph: ir.Graph,
        inputs: Sequence[torch.device],
        outputs: Sequence[torch.device],
        observer: Observer,
        *,
        repeatable: bool = True,
    ) -> None:
        """`repeatable` says that the inputs outlive a call unchanged, so it can be run again."""
        self.graph, self.observer, self.repeatable = graph, observer, repeatable
        self.input_devices, self.output_devices = list(inputs), list(outputs)
        self.device = next((d for d in (*inputs, *outputs) if d.type != "cpu"), CPU)
        self.plans: Lazy[Plan] = Lazy(functools.partial(Plan, self))
        self._shelf = None
        if not observer.options.save_onnx:
            self._shelf = cache.shelf(graph, self.device, observer.recompute)

    def compile(self, key: Any, derive: Callable[[], Wired]) -> tuple[list[Lowered], Any]:
        """A derived graph's stages, lowered for the device, with its wiring."""
        if self._shelf and (found := self._shelf.load(key)):
            self.observer.log(LogLevel.DEVINFO, "took a graph from the cache")
            return found
        with self.observer.compiling("differentiating"):
            graph, wiring = derive()
        results = [] if graph is None else self._lower(graph, wiring)
        if self._shelf:
            self._shelf.store(key, results, wiring)
        return results, wiring

    def _lower(self, graph: ir.Graph, wiring: dict[str, Any]) -> list[Lowered]:
        name, saving = str(graph.name), self.observer.options.save_onnx
        if saving:
            self.observer.save(name, readable(graph))
        with self.observer.compiling(f"optimising the {name} graph"):
            parts = staged(self.device, graph, wiring) if name == "backward" else [graph]
            results = [lowered(part, self.device) for part in parts]
        for result in results if saving else ():
            self.observer.save(f"{name}_optimized", result.model)
        count = sum(map(len, parts))
        self.observer.log(LogLevel.DEVINFO, f"built a {name} graph of {count} nodes")
        return results

    def open(self, kind: str, graph: Lowered, outputs: Sequence[torch.device]) -> Session:
        """A session that the report knows of."""
        with self.observer.compiling(f"loading the {kind} graph"):
            session = Session(graph, self.device, outputs)
        self.observer.opened(kind, session)
        return session


class SecondOrder(NamedTuple):
    """A backward pass as a program of its own, from the inputs at `feeds` and the cotangents."""

    program: Program
    feeds: list[int]
    positions: list[int]


class Plan:
    """The sessions for one set of wanted gradients. `Derivation` explains the positions.

    `backwards` is keyed by which outputs have a cotangent: an unused output costs nothing, and a
    parameter that only it depends on keeps `grad is None`.
    """

    def __init__(self, program: Program, requires_grad: Mask) -> None:
        self.program, self._requires_grad = program, requires_grad
        (graph,), wiring = program.compile([requires_grad], lambda: self._derivation.forward())
        self.input_count = len(program.input_devices)
        self.differentiable: Mask = tuple(wiring["differentiable"])
        self.records, self.small = any(self.differentiable), graph.small
        self.constant_outputs = [i for i, moves in enumerate(self.differentiable) if not moves]
        self.feeds: list[int] = wiring["feeds"]
        self.saved: list[int] = wiring["saved"]
        self.unsaved = sorted(set(range(self.input_count)) - set(self.saved))
        inner = [CPU if is_size else program.device for is_size in wiring["sizes"]]
        self.forward = program.open("forward", graph, program.output_devices + inner)
        self.measured = False  # Whether the report knows how much a call saves.
        self.backwards: Lazy[Backward] = Lazy(self._backward)
        self.second_order: Lazy[SecondOrder] = Lazy(self._second_order)
        worthwhile = graph.small and program.device == CPU and program.repeatable
        self.lookahead = Lookahead(Lazy(self._fused).__getitem__) if worthwhile else None

    @functools.cached_property
    def _derivation(self) -> Derivation:
        recompute = self.program.observer.recompute
        return Derivation(self.program.graph, self._requires_grad, recompute=recompute)

    def _backward(self, present: Mask) -> Backward:
        program, key = self.program, [self._requires_grad, present]
        graphs, wiring = program.compile(key, lambda: self._derivation.backward(present))
        opener = functools.partial(program.open, "backward")
        return Backward(graphs, wiring, program.input_devices, program.device, opener)

    def _fused(self, present: Mask) -> tuple[Session, list[int]]:
        program, key = self.program, [self._requires_grad, present, "fused"]
        (graph,), wiring = program.compile(key, lambda: self._derivation.fused(present))
        return program.open("fused", graph, [CPU] * len(graph.outputs)), wiring["positions"]

    def _second_order(self, present: Mask) -> SecondOrder:
        graph, feeds, positions = self._derivation.whole_backward(present)
        outer = self.program
        seeds = [d for d, given in zip(outer.output_devices, present, strict=True) if given]
        inputs, outputs = ([outer.input_devices[i] for i in part] for part in (feeds, positions))
        return SecondOrder(
            Program(graph, inputs + seeds, outputs, outer.observer), feeds, positions
        )
