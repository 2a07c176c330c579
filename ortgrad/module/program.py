"""An ONNX graph, compiled on demand into the forward and backward graphs that a call needs."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import onnx_ir as ir
import torch
from onnx_ir import Value

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff.sweep import backward, connections
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import content, made_by, tensor
from ortgrad.module.targets import open_session
from ortgrad.passes.simplify import simplify
from ortgrad.passes.split import choose_saved, remove_markers

Mask = tuple[bool, ...]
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
        self, graph: ir.Graph, inputs: Sequence[torch.device], outputs: Sequence[torch.device]
    ) -> None:
        simplify(graph)
        self.graph, self.input_devices, self.output_devices = graph, list(inputs), list(outputs)
        self.device = next((d for d in (*inputs, *outputs) if d.type != "cpu"), CPU)
        self.plans: Lazy[Plan] = Lazy(functools.partial(Plan, self))


class Plan:
    """The forward graph for one set of wanted gradients, and the backward graphs that go with it.

    Positions count along the pool: the program's inputs, then its outputs. The forward graph also
    returns the inner values that backward reads.
    `backwards` is keyed by which outputs have a cotangent: an unused output costs nothing, and a
    parameter that only it depends on keeps `grad is None`.
    """

    def __init__(self, program: Program, requires_grad: Mask) -> None:
        self.program = program
        self._joint = joint = _copy(program.graph)
        self._inputs, self._outputs = list(joint.inputs), list(joint.outputs)
        self._wrt = [i for i, wanted in enumerate(requires_grad) if wanted]
        self._reach = connections(joint, self._outputs, [self._inputs[i] for i in self._wrt])
        self.differentiable: Mask = tuple(map(bool, self._reach))
        self.records = any(self.differentiable)
        self.constant_outputs = [i for i, bits in enumerate(self._reach) if not bits]
        self.backwards: Lazy[Backward] = Lazy(self._backward)
        self.second_order: Lazy[SecondOrder] = Lazy(self._second_order)

        graph, _, gradients = self._sweep(self.differentiable)
        inputs, outputs = graph.inputs[: len(self._inputs)], graph.outputs[: len(self._outputs)]
        saved = choose_saved(graph, outputs, list(gradients.values()))
        extra = [value for value in saved if value not in outputs]
        pool = [*inputs, *outputs]
        self.input_count = len(inputs)
        self._positions = {value.name: i for i, value in enumerate(pool)}
        self._inner = {value.name: i for i, value in enumerate(extra)}
        self._saved_names = {value.name for value in saved}
        self._full = graph, gradients
        needed = _reads(list(gradients.values()), set(saved))
        self.saved = [i for i, value in enumerate(pool) if value in needed]
        self.unsaved = [i for i in range(len(inputs)) if pool[i] not in needed]

        used = _reads([*outputs, *extra], set())
        self.feeds = [i for i, value in enumerate(inputs) if value in used]
        devices = program.output_devices + [CPU if _is_size(v) else program.device for v in extra]
        forward = walk.extract(graph, [inputs[i] for i in self.feeds], [*outputs, *extra])
        self.forward = open_session(forward, program.device, devices)

    def _sweep(self, present: Mask) -> tuple[ir.Graph, list[Value], dict[int, Value]]:
        """A copy of the graph with cotangents and gradients, in which forward names are stable."""
        graph, cotangents, positions = self._extend(present)
        forward = walk.ancestors(graph.outputs[: len(self._outputs)])
        remove_markers(graph)
        simplify(graph, frozen=forward)
        gradients = map(_behind_identity, graph.outputs[len(self._outputs) :])
        return graph, cotangents, dict(zip(positions, gradients, strict=True))

    def _extend(self, present: Mask) -> tuple[ir.Graph, list[Value], list[int]]:
        joint, op = self._joint, Builder(self._joint)
        outputs = [(y, bits) for y, bits in zip(joint.outputs, self._reach, strict=True)]
        chosen = [entry for entry, given in zip(outputs, present, strict=True) if given]
        seeds = [(y, tensor(walk.fresh_name("cotangent"), y.dtype, y.shape)) for y, _ in chosen]
        reach = functools.reduce(operator.or_, (bits for _, bits in chosen), 0)
        positions = [position for bit, position in enumerate(self._wrt) if reach >> bit & 1]
        wrt = [self._inputs[position] for position in positions]
        found = backward(op, seeds, wrt) if seeds else []
        results = [op.Identity(d or op.zeros_like(x)) for x, d in zip(wrt, found, strict=True)]
        given = [*self._inputs, *(cotangent for _, cotangent in seeds)]
        graph = walk.extract(joint, given, [*joint.outputs, *results])
        walk.prune(joint)
        return graph, graph.inputs[len(self._inputs) :], positions

    def _backward(self, present: Mask) -> Backward:
        if present == self.differentiable:
            graph, gradients = self._full
        else:
            graph, _, gradients = self._sweep(present)
        return Backward(self, graph, gradients, present)

    def _second_order(self, present: Mask) -> SecondOrder:
        graph, cotangents, positions = self._extend(present)
        gradients = graph.outputs[len(self._outputs) :]
        used = _reads(gradients, set())
        feeds = [i for i, x in enumerate(graph.inputs[: len(self._inputs)]) if x in used]
        graph = walk.extract(graph, [*(graph.inputs[i] for i in feeds), *cotangents], gradients)
        devices = self.program.input_devices
        seeds = [d for d, given in zip(self.program.output_devices, present, strict=True) if given]
        program = Program(
            graph, [devices[i] for i in feeds] + seeds, [devices[i] for i in positions]
        )
        return SecondOrder(program, feeds, positions)


class Backward:
    """One backward graph. It takes the inner values at `inner`, the pool at `feeds`, then cotangents."""

    def __init__(
        self, plan: Plan, graph: ir.Graph, gradients: dict[int, Value], present: Mask
    ) -> None:
        program, count = plan.program, len(plan._inputs)
        made = (value for node in graph for value in node.outputs)
        saved = {value for value in made if value.name in plan._saved_names}
        # A gradient that is a cotangent, or another gradient, is passed on without a copy.
        cotangents = graph.inputs[count:]
        computed = [d for d in dict.fromkeys(gradients.values()) if d not in cotangents]
        op = Builder(graph)
        outputs = [op.Identity(d) for d in computed]
        used = _reads(outputs, saved)
        inner = {plan._inner[value.name]: value for value in used if value.name in plan._inner}
        outer = {plan._positions[v.name]: v for v in used if v.name in plan._positions}
        self.inner, self.feeds = sorted(inner), sorted(outer)
        given = [*map(inner.get, self.inner), *map(outer.get, self.feeds)]
        where = {value: i for i, value in enumerate([*cotangents, *computed])}
        self.gradients = [(position, where[d]) for position, d in gradients.items()]
        devices = {d: program.input_devices[position] for position, d in gradients.items()}
        self.session: Callable[..., list[torch.Tensor]] = lambda *_: []
        if computed:
            backward_graph = walk.extract(graph, [*given, *cotangents], outputs)
            backward_graph.name = "backward"
            self.session = open_session(
                backward_graph, program.device, [devices[d] for d in computed]
            )


class SecondOrder:
    """A backward pass as a program of its own, from the inputs at `feeds` and the cotangents."""

    def __init__(self, program: Program, feeds: list[int], positions: list[int]) -> None:
        self.program, self.feeds, self.positions = program, feeds, positions


def _copy(graph: ir.Graph) -> ir.Graph:
    return walk.extract(graph, graph.inputs, graph.outputs)


def _behind_identity(value: Value) -> Value:
    while node := made_by(value, "Identity"):
        value = walk.operands(node)[0]
    return value


def _reads(values: Sequence[Value], stop: set[Value]) -> set[Value]:
    """The graph inputs, and those of `stop`, that computing `values` reads."""
    read = {*values, *(x for node in walk.ancestors(values, stop) for x in walk.operands(node))}
    return {value for value in read if value in stop or value.producer() is None}


def _is_size(value: Value) -> bool:
    return content(value) is not None or made_by(value, "Shape", "Size") is not None
