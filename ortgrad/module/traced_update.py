"""The update of any optimizer without a `Rule`: compiling its traced step, and running it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ortgrad import torch_internals as internals
from ortgrad.engine.compilation import Compilation
from ortgrad.engine.program import CPU, Program
from ortgrad.errors import Source, UnsupportedError
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.optim.aliasing import overlapping
from ortgrad.optim.torch_optimizers import REMEDY
from ortgrad.optim.tracing import places
from ortgrad.optim.tracing.branches import Step
from ortgrad.optim.tracing.places import PARAMETER, STATE, Place
from ortgrad.optim.tracing.planner import Planner
from ortgrad.optim.tracing.single_run import EDIT
from ortgrad.optim.tracing.value_numbering import ValueNumbering
from ortgrad.passes.split import remove_markers
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Role

# New values are copied back in batches of about this many bytes.
_COPY_BYTES = 2**25
_MAX_PLANS = 64


class _Call(NamedTuple):
    session: Session | None
    inputs: list[Place]
    # Each result's place, whether it is an output of the session, and its `Result.form`.
    results: list[tuple[Place, bool, Any]]


class TracedUpdate:
    def __init__(self, optimizer: Optimizer) -> None:
        """Refuse an optimizer that cannot be traced now, before a forward pass has any effect."""
        self.optimizer, self._planner = optimizer, Planner(optimizer)
        self._plans: dict[Hashable, list[_Call]] = {}
        self._sessions = weakref.WeakValueDictionary[Hashable, Session]()
        self._numbering = ValueNumbering({})
        trained = [p for p in places.parameters_of(optimizer) if p.requires_grad]
        if not any(map(torch.nn.parameter.is_lazy, trained)):
            self._planner.plan(optimizer, {p: p.detach() for p in trained})

    def apply(self, gradients: Mapping[Tensor, Tensor], compilation: Compilation) -> None:
        entries = places.flatten(self.optimizer, gradients)
        identity = tuple(map(id, places.parameters_of(self.optimizer)))
        calls = self._plans.get((identity, self._planner.signature(entries)))
        if calls is None:
            calls = self._plan(entries, gradients, compilation)
            # A step that creates state runs only once, so its sessions are not kept.
            if all(place in entries for call in calls for place, *_ in call.results):
                self._plans[identity, self._planner.signature(entries)] = calls
            if len(self._plans) > _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        pending_bytes = 0
        for number, (session, inputs, results) in enumerate(calls, 1):
            fed = [x if isinstance(x, Tensor) else _tensor(x) for x in map(entries.get, inputs)]
            outputs = iter(session.run(fed) if session else ())
            for place, computed, form in results:
                new = next(outputs) if computed else form
                if computed and form is EDIT:
                    targets.append(entries[place].detach())
                    sources.append(new)
                    pending_bytes += new.nbytes
                else:
                    new = self._as_eager_stores(entries, place, new, form) if computed else new
                    places.write(self.optimizer, entries, place, new)
            if targets and (pending_bytes >= _COPY_BYTES or number == len(calls)):
                internals.copy_all(targets, sources)
                targets, sources, pending_bytes = [], [], 0
        internals.tell_schedulers_of_step(self.optimizer)

    def _as_eager_stores(
        self, entries: Mapping[Place, Any], place: Place, new: Tensor, form: Any
    ) -> Any:
        """A result with eager's type, strides and device, since eager may take the next step."""
        if form in (int, float):
            return form(new.item())
        p = entries[PARAMETER, place[1]] if place[0] == STATE else new
        if p.shape == new.shape and not p.is_contiguous():
            return torch.empty_like(p, dtype=new.dtype, device=new.device).copy_(new)
        groups = self.optimizer.param_groups
        on_device = any(group.get("capturable") or group.get("fused") for group in groups)
        return new.to(p.device) if on_device else new

    def _plan(
        self,
        entries: Mapping[Place, Any],
        gradients: Mapping[Tensor, Tensor],
        compilation: Compilation,
    ) -> list[_Call]:
        where = Source(type(self.optimizer).__name__)
        with compilation.phase("tracing the optimizer"):
            parts = self._planner.plan(self.optimizer, gradients)
        edits = (
            part.place(at)
            for part in parts
            for at, x in part.step.results.items()
            if x.form is EDIT
        )
        edited = {f"{places.describe_place(at)} ({i})": entries[at] for i, at in enumerate(edits)}
        if pair := overlapping(edited):
            raise UnsupportedError(f"{pair[0]} and {pair[1]} share memory", where, REMEDY)
        compiled: dict[int, _Call] = {}
        calls = []
        for part in parts:
            if id(part.step) not in compiled:
                devices = {
                    at: getattr(entries[part.place(at)], "device", CPU) for at in part.step.inputs
                }
                try:
                    compiled[id(part.step)] = self._compile(part.step, devices, compilation)
                except UnsupportedError as error:
                    raise UnsupportedError(
                        f"in its step, {str(error).rstrip('.')}", where, REMEDY
                    ) from None
            session, inputs, results = compiled[id(part.step)]
            placed = [(part.place(at), computed, form) for at, computed, form in results]
            calls.append(_Call(session, list(map(part.place, inputs)), placed))
        return calls

    def _compile(
        self, step: Step, devices: Mapping[Place, torch.device], compilation: Compilation
    ) -> _Call:
        results = [(at, x is not None, form) for at, (x, form) in step.results.items()]
        computed = {at: x for at, (x, _) in step.results.items() if x is not None}
        if not computed:
            return _Call(None, [], results)
        read = {x for node in walk.ancestors(computed.values()) for x in walk.operands(node)}
        read.update(computed.values())
        inputs = {at: x for at, x in step.inputs.items() if x in read}
        forms = ((at, step.results[at].form) for at in computed)
        output_devices = [
            devices[at] if x is EDIT else CPU if x in (int, float) else x for at, x in forms
        ]
        names = {x: (i, x.dtype, str(x.shape)) for i, x in enumerate(inputs.values())}
        number_of = ValueNumbering(names, self._numbering).of
        key = *map(number_of, computed.values()), *map(devices.get, inputs), *output_devices
        if (session := self._sessions.get(key)) is None:
            graph = walk.extract(step.graph, inputs.values(), ())
            op, copies = Builder(graph), dict(zip(inputs.values(), graph.inputs, strict=True))
            op.copy(filter(walk.ancestors(computed.values()).__contains__, step.graph), copies)
            graph.outputs[:] = [op.Identity(copies[x]) for x in computed.values()]
            remove_markers(graph)
            input_devices = [devices[at] for at in inputs]
            program = Program(
                graph,
                input_devices,
                output_devices,
                compilation.target([*input_devices, *output_devices]),
                compilation,
                (),
            )
            (lowered,), _ = program.compile(Role.STEP, (), tuple, lambda: (graph, ()))
            session = self._sessions[key] = program.open(Role.STEP, lowered, output_devices)
        return _Call(session, list(inputs), results)


@functools.lru_cache(64)
def _tensor(number: float) -> Tensor:
    return torch.tensor(float(number), dtype=torch.float64, device=CPU)
