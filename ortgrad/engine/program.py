"""An ONNX graph, compiled on demand into the sessions that a call needs."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import onnx_ir as ir
import torch

from ortgrad.engine.backward import Backward, staged
from ortgrad.engine.cache import open_cache
from ortgrad.engine.derivation import BackwardSignature, Derivation, ForwardSignature, Mask
from ortgrad.engine.handover import groups_of
from ortgrad.engine.observer import Observer
from ortgrad.engine.options import LogLevel
from ortgrad.passes.split import estimated_bytes
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Role
from ortgrad.targets.devices import DeviceTarget, readable, serialized

S = TypeVar("S", bound=tuple[Any, ...])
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
        target: DeviceTarget,
        observer: Observer,
        editable: Collection[int],
    ) -> None:
        """`editable` are the inputs and outputs that the user may edit before backward runs."""
        self.editable = sorted(editable)
        self.graph, self.target, self.observer = graph, target, observer
        self.input_devices, self.output_devices = list(inputs), list(outputs)
        self.plans: Lazy[Plan] = Lazy(functools.partial(Plan, self))
        self._cache = None
        if not observer.options.save_onnx:
            self._cache = open_cache(graph, target.key(), observer.recompute, self.editable)

    def derivation(self, requires_grad: Mask) -> Derivation:
        recompute = self.observer.recompute
        return Derivation(
            self.graph, requires_grad, self.target, self.editable, recompute=recompute
        )

    def compile(
        self,
        role: Role,
        key: Any,
        kind: Callable[..., S],
        derive: Callable[[], tuple[ir.Graph | None, S]],
    ) -> tuple[list[Lowered], S]:
        """A derived graph's stages, lowered for the target, and its signature of type `kind`."""
        if self._cache and (found := self._cache.load([role, key])):
            self.observer.log(LogLevel.DEVINFO, "took a graph from the cache")
            return found[0], kind(*found[1])
        with self.observer.compiling("differentiating"):
            graph, signature = derive()
        results, signature = (
            ([], signature) if graph is None else self._lower(role, graph, signature)
        )
        if self._cache:
            self._cache.store([role, key], results, signature)
        return results, signature

    def _lower(self, role: Role, graph: ir.Graph, signature: Any) -> tuple[list[Lowered], Any]:
        observer, parts = self.observer, [graph]
        saving, graph.name = observer.options.save_onnx, str(role)

        def dump(name: str, graph: ir.Graph) -> None:
            if saving and observer.options.log_level == LogLevel.VERBOSE:
                observer.save(f"{role}_after_{name.replace(' ', '_')}", serialized(graph))

        if saving:
            observer.save(role, readable(graph))
        with observer.compiling(f"optimising the {role} graph"):
            if role is Role.BACKWARD:
                parts, signature = staged(self.target, graph, signature)
            results = [self.target.compile(part, role, dump) for part in parts]
        for result in results if saving else ():
            observer.save(f"{role}_optimized", result.model)
        observer.log(LogLevel.DEVINFO, f"built a {role} graph of {sum(map(len, parts))} nodes")
        return results, signature

    def open(self, role: Role, graph: Lowered, outputs: Sequence[torch.device]) -> Session:
        """A session that the report knows of."""
        with self.observer.compiling(f"loading the {role} graph"):
            session = self.target.open(graph, outputs)
        self.observer.sessions[session] = role
        return session


def _is_static(x: ir.Value) -> bool:
    return x.shape is not None and x.shape.is_static()


class SecondOrder(NamedTuple):
    """A backward pass as a program of its own, from the inputs, saved values and cotangents."""

    program: Program
    known: list[int]  # The saved values that it takes, counted through `saved` and the inner ones.
    reads: list[int]  # The inputs whose data it reads.
    positions: list[int]  # The inputs that it gives gradients for.


class Plan:
    """The sessions for one set of wanted gradients. `Derivation` explains the positions.

    `backwards` is keyed by which outputs have a cotangent: an unused output costs nothing, and a
    parameter that only it depends on keeps `grad is None`.
    """

    def __init__(self, program: Program, requires_grad: Mask) -> None:
        self.program, self._requires_grad = program, requires_grad
        (graph,), signature = program.compile(
            Role.FORWARD, requires_grad, ForwardSignature, lambda: self._derivation.forward()
        )
        self.differentiable: Mask = tuple(signature.differentiable)
        self.records, self.feeds, self.saved = (
            any(self.differentiable),
            signature.feeds,
            signature.saved,
        )
        # A small graph's inner values stay in ONNX Runtime. Others can be freed stage by stage.
        self.returned = len(self.differentiable) if graph.small else len(graph.outputs)
        self.constant_outputs = [i for i, moves in enumerate(self.differentiable) if not moves]
        # Backward gets copies of what eager would not have saved, by their places in `saved`.
        self.copied = [i for i, position in enumerate(self.saved) if position in program.editable]
        shared = set(self.saved) - set(program.editable)
        self.unsaved = sorted(set(range(len(program.input_devices))) - shared)
        self._inner = inner = [
            CPU if is_size else program.target.device for is_size in signature.sizes
        ]
        self.forward = program.open(Role.FORWARD, graph, program.output_devices + inner)
        wanted = itertools.compress(enumerate(program.graph.inputs), requires_grad)
        self.groups = groups_of({i: estimated_bytes(x) if _is_static(x) else 0 for i, x in wanted})
        self.measured = False  # Whether the report knows how much a call saves.
        self.backwards: Lazy[Backward] = Lazy(self._backward)
        self.second_order: Lazy[SecondOrder] = Lazy(self._second_order)

    def measure(self, saved: Sequence[torch.Tensor], inner: Sequence[Any]) -> None:
        """Tell the report how much a call keeps."""
        self.measured = True
        self.program.observer.kept([*saved, *map(self.as_tensor, inner)])

    def as_tensor(self, inner: Any) -> torch.Tensor:
        return inner if isinstance(inner, torch.Tensor) else self.forward.as_tensor(inner)

    @functools.cached_property
    def _derivation(self) -> Derivation:
        return self.program.derivation(self._requires_grad)

    def _backward(self, present: Mask) -> Backward:
        program, key = self.program, [self._requires_grad, present]
        graphs, signature = program.compile(
            Role.BACKWARD, key, BackwardSignature, lambda: self._derivation.backward(present)
        )
        opener = functools.partial(program.open, Role.BACKWARD)
        return Backward(graphs, signature, program.input_devices, program.target.device, opener)

    def _second_order(self, present: Mask) -> SecondOrder:
        outer, count = self.program, len(self.program.input_devices)
        devices = [*outer.input_devices, *outer.output_devices, *self._inner]
        saved = [*self.saved, *range(len(devices) - len(self._inner), len(devices))]
        known = [i for i, at in enumerate(saved) if at >= count or at in outer.editable]
        graph, reads, positions = self._derivation.whole_backward(
            present, [saved[i] for i in known]
        )
        seeds = [d for d, given in zip(outer.output_devices, present, strict=True) if given]
        inputs = [*outer.input_devices, *(devices[saved[i]] for i in known), *seeds]
        outputs = [outer.input_devices[i] for i in positions]
        editable = [*self.unsaved, *range(len(inputs), len(inputs) + len(outputs))]
        program = Program(graph, inputs, outputs, outer.target, outer.observer, editable)
        return SecondOrder(program, known, reads, positions)
