"""An ONNX graph, compiled on demand into the sessions that a call needs."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import onnx_ir as ir
import torch

from ortgrad.engine.backward import Backward, split_into_stages
from ortgrad.engine.cache import open_cache
from ortgrad.engine.compilation import Compilation
from ortgrad.engine.derivation import BackwardSignature, Derivation, ForwardSignature, Mask
from ortgrad.engine.gradient_groups import group_inputs
from ortgrad.engine.options import LogLevel
from ortgrad.passes.split import estimated_bytes
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Role
from ortgrad.targets.devices import DeviceTarget, readable, serialized

S = TypeVar("S", bound=tuple[Any, ...])
T = TypeVar("T")
CPU = torch.device("cpu")
_compile_lock = threading.RLock()


class LazyDict(dict[Mask, T], Generic[T]):
    """A dict that builds each entry on first use, on one thread at a time."""

    def __init__(self, build: Callable[[Mask], T]) -> None:
        self._build = build

    def __missing__(self, key: Mask) -> T:
        with _compile_lock:
            return self[key] if key in self else self.setdefault(key, self._build(key))


class Program:
    """A graph as a differentiable function. `plans` is keyed by which inputs require a gradient."""

    def __init__(
        self,
        graph: ir.Graph,
        inputs: Sequence[torch.device],
        outputs: Sequence[torch.device],
        target: DeviceTarget,
        compilation: Compilation,
        editable: Collection[int],
    ) -> None:
        """`editable` are the inputs and outputs that the user may edit before backward runs."""
        self.editable = sorted(editable)
        self.graph, self.target, self.compilation = graph, target, compilation
        self.input_devices, self.output_devices = list(inputs), list(outputs)
        self.plans: LazyDict[Plan] = LazyDict(functools.partial(Plan, self))
        self._cache = None
        if not compilation.options.save_onnx:
            self._cache = open_cache(graph, target.key(), compilation.recompute, self.editable)

    def derivation(self, requires_grad: Mask) -> Derivation:
        recompute = self.compilation.recompute
        return Derivation(
            self.graph, requires_grad, self.target, self.editable, recompute=recompute
        )

    def compile(
        self,
        role: Role,
        key: Any,
        signature_type: Callable[..., S],
        derive: Callable[[], tuple[ir.Graph | None, S]],
    ) -> tuple[list[Lowered], S]:
        """The lowered stages of the graph from `derive`, and its signature. Both are cached."""
        if self._cache and (cached := self._cache.load([role, key])):
            self.compilation.log(LogLevel.DEVINFO, "took a graph from the cache")
            return cached[0], signature_type(*cached[1])
        with self.compilation.phase("differentiating"):
            graph, signature = derive()
        results, signature = (
            ([], signature) if graph is None else self._lower(role, graph, signature)
        )
        if self._cache:
            self._cache.store([role, key], results, signature)
        return results, signature

    def _lower(self, role: Role, graph: ir.Graph, signature: Any) -> tuple[list[Lowered], Any]:
        compilation, parts = self.compilation, [graph]
        saving, graph.name = compilation.options.save_onnx, str(role)

        def dump(name: str, graph: ir.Graph) -> None:
            if saving and compilation.options.log_level == LogLevel.VERBOSE:
                compilation.save(f"{role}_after_{name.replace(' ', '_')}", serialized(graph))

        if saving:
            compilation.save(role, readable(graph))
        with compilation.phase(f"optimising the {role} graph"):
            if role is Role.BACKWARD:
                parts, signature = split_into_stages(self.target, graph, signature)
            results = [self.target.compile(part, role, dump) for part in parts]
        for result in results if saving else ():
            compilation.save(f"{role}_optimized", result.model)
        compilation.log(LogLevel.DEVINFO, f"built a {role} graph of {sum(map(len, parts))} nodes")
        return results, signature

    def open(self, role: Role, graph: Lowered, outputs: Sequence[torch.device]) -> Session:
        """Open a session, and register it for the report."""
        with self.compilation.phase(f"loading the {role} graph"):
            session = self.target.open(graph, outputs)
        self.compilation.sessions[session] = role
        return session


def _is_static(x: ir.Value) -> bool:
    return x.shape is not None and x.shape.is_static()


class SecondOrder(NamedTuple):
    """A backward pass as a program, which takes the inputs, saved values and cotangents."""

    program: Program
    # The saved values that it takes. Indices count `Plan.saved`, then the intermediates.
    reused: list[int]
    reads: list[int]  # The inputs whose data it reads.
    positions: list[int]  # The inputs whose gradients it returns.


class Plan:
    """The sessions for one set of inputs that require a gradient. See `Derivation` for positions.

    `backwards` is keyed by which outputs have a cotangent: an unused output costs nothing, and a
    parameter that only it depends on keeps `grad is None`.
    """

    def __init__(self, program: Program, requires_grad: Mask) -> None:
        self.program, self._requires_grad = program, requires_grad
        (graph,), signature = program.compile(
            Role.FORWARD, requires_grad, ForwardSignature, lambda: self._derivation.forward()
        )
        self.differentiable: Mask = tuple(signature.differentiable)
        self.has_backward = any(self.differentiable)
        self.feeds, self.saved = signature.feeds, signature.saved
        # How many of forward's results become tensors. A small graph's intermediates stay in ONNX
        # Runtime. A large graph's become tensors, which can be freed stage by stage.
        self.tensor_count = len(self.differentiable) if graph.small else len(graph.outputs)
        self.constant_outputs = [
            i for i, differentiable in enumerate(self.differentiable) if not differentiable
        ]
        # The user may edit a tensor that eager would not have saved, so backward gets a copy. These
        # are indices into `saved`.
        self.copied = [i for i, position in enumerate(self.saved) if position in program.editable]
        saved_directly = set(self.saved) - set(program.editable)
        self.unsaved = sorted(set(range(len(program.input_devices))) - saved_directly)
        self.intermediate_devices = [
            CPU if is_size else program.target.device for is_size in signature.is_size
        ]
        devices = program.output_devices + self.intermediate_devices
        self.forward = program.open(Role.FORWARD, graph, devices)
        differentiated = itertools.compress(enumerate(program.graph.inputs), requires_grad)
        self.groups = group_inputs(
            {i: estimated_bytes(x) if _is_static(x) else 0 for i, x in differentiated}
        )
        self.measured = False  # Whether the report knows how much a call saves.
        self.backwards: LazyDict[Backward] = LazyDict(self._backward)
        self.second_order: LazyDict[SecondOrder] = LazyDict(self._second_order)

    def measure(self, saved: Sequence[torch.Tensor], intermediates: Sequence[Any]) -> None:
        """Record for the report how much one call saves."""
        self.measured = True
        self.program.compilation.count_saved([*saved, *map(self.as_tensor, intermediates)])

    def as_tensor(self, intermediate: Any) -> torch.Tensor:
        return (
            intermediate
            if isinstance(intermediate, torch.Tensor)
            else self.forward.as_tensor(intermediate)
        )

    @functools.cached_property
    def _derivation(self) -> Derivation:
        return self.program.derivation(self._requires_grad)

    def _backward(self, used_outputs: Mask) -> Backward:
        program, key = self.program, [self._requires_grad, used_outputs]
        graphs, signature = program.compile(
            Role.BACKWARD, key, BackwardSignature, lambda: self._derivation.backward(used_outputs)
        )
        opener = functools.partial(program.open, Role.BACKWARD)
        return Backward(graphs, signature, program.input_devices, program.target.device, opener)

    def _second_order(self, used_outputs: Mask) -> SecondOrder:
        first, count = self.program, len(self.program.input_devices)
        devices = [*first.input_devices, *first.output_devices, *self.intermediate_devices]
        saved = [*self.saved, *range(len(devices) - len(self.intermediate_devices), len(devices))]
        reused = [
            i for i, position in enumerate(saved) if position >= count or position in first.editable
        ]
        graph, reads, positions = self._derivation.differentiable_backward(
            used_outputs, [saved[i] for i in reused]
        )
        cotangents = [
            d for d, is_used in zip(first.output_devices, used_outputs, strict=True) if is_used
        ]
        inputs = [*first.input_devices, *(devices[saved[i]] for i in reused), *cotangents]
        outputs = [first.input_devices[i] for i in positions]
        editable = [*self.unsaved, *range(len(inputs), len(inputs) + len(outputs))]
        program = Program(graph, inputs, outputs, first.target, first.compilation, editable)
        return SecondOrder(program, reused, reads, positions)
