"""The update of SGD, Adam or AdamW, which runs in place and in one pass over the state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.optim import Optimizer

from ortgrad import torch_internals as internals
from ortgrad.capture.complexes import as_pairs
from ortgrad.capture.symbolic import DTYPES, TORCH_DTYPES
from ortgrad.engine.compilation import Compilation
from ortgrad.engine.program import CPU, Program
from ortgrad.graph import walk
from ortgrad.graph.values import OPSET, tensor
from ortgrad.ops.optimizer_update import Rule
from ortgrad.optim.hyperparameters import coefficients
from ortgrad.optim.step_graph import UpdateSpec, add_update
from ortgrad.optim.step_state import StepState
from ortgrad.optim.torch_optimizers import check_optimizer
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Role


class FusedUpdate:
    """A `StepRunner` appends this update to its graph, or `apply` runs it as a separate graph."""

    def __init__(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        self.optimizer, self.max_grad_norm = optimizer, max_grad_norm
        self.state: StepState | None = None
        self._groups: list[tuple[Rule, list[int]]] = []
        self._sessions: dict[Any, Session] = {}
        self._bound: Binding | None = None

    def refresh(self) -> None:
        """Drop the state's layout if the user has changed anything that it depends on."""
        check_optimizer(self.optimizer)
        groups = [(Rule.of(g), list(map(id, g["params"]))) for g in self.optimizer.param_groups]
        if groups != self._groups or not (self.state and self.state.is_current()):
            self._groups, self.state = groups, None

    def state_for(self, parameters: list[Tensor], fused: bool) -> StepState:
        if self.state is None or not self.state.is_for(parameters):
            self.state = StepState(self.optimizer, parameters, fused)
        return self.state

    def coefficients(self, state: StepState) -> list[dict[str, float]]:
        groups = self.optimizer.param_groups
        return [
            coefficients(c.rule, groups[c.group], float(groups[c.group]["lr"]), c.done)
            for c in state.cohorts
        ]

    def spec(self, state: StepState) -> UpdateSpec:
        names = map(tuple, self.coefficients(state))
        cohorts = tuple(zip((cohort.rule for cohort in state.cohorts), names, strict=True))
        has_float64 = any(x.dtype == torch.float64 for x in state.vectors)
        precision = DTYPES[torch.float64 if has_float64 else torch.float32]
        return UpdateSpec(tuple(state.buckets), cohorts, self.max_grad_norm, precision)

    def apply(self, gradients: Mapping[Tensor, Tensor], compilation: Compilation) -> None:
        self.refresh()
        groups, bound = self.optimizer.param_groups, self._bound
        parameters = [p for group in groups for p in group["params"] if p in gradients]
        if not parameters:
            return
        if not (bound and bound.state is self.state and bound.state.is_for(parameters)):
            bound = self._bound = self._bind(parameters, compilation)
        counts = bound.before_step()
        inputs = [as_pairs(gradients[p]) for p in parameters]
        bound.session.run(bound.inputs + inputs, targets=bound.targets)
        bound.after_step(counts)

    def _bind(self, parameters: list[Tensor], compilation: Compilation) -> Binding:
        target = compilation.target(p.device for p in parameters)
        state = self.state_for(parameters, target.fuses_updates)
        spec = self.spec(state)
        key = spec, tuple((DTYPES[p.dtype], tuple(p.shape)) for p in state.dense)
        if key not in self._sessions:
            weights, gradients = (
                [tensor(walk.fresh_name(stem), dtype, shape) for dtype, shape in key[1]]
                for stem in ("parameter", "gradient")
            )
            graph = ir.Graph([*weights, *gradients], (), nodes=(), opset_imports={"": OPSET})
            state_inputs = add_update(graph, spec, gradients, weights, [])
            graph.inputs[:] = [*weights, *state_inputs, *gradients]
            devices = [x.device for x in state.vectors]
            program = Program(graph, (), devices, target, compilation, ())
            (lowered,), _ = program.compile(Role.STEP, (), tuple, lambda: (graph, ()))
            self._sessions[key] = program.open(Role.STEP, lowered, devices)
        return Binding(self, state, self._sessions[key])


class Binding:
    """A session that is bound to the memory of the parameters and of the optimizer's state."""

    def __init__(self, update: FusedUpdate, state: StepState, session: Session) -> None:
        self._update, self.state, self.session = update, state, session
        spec = update.spec(state)
        dtype = TORCH_DTYPES[spec.precision]
        count = sum(len(names) for _, names in spec.cohorts)
        numbers = torch.empty(count, dtype=dtype, device=CPU)
        self._numbers = numbers.numpy()
        self.targets = session.hold(state.vectors)
        self.inputs = session.hold([*state.dense, numbers, *state.inputs])

    def before_step(self) -> Any:
        """Write this step's coefficients. Returns the step counts for `after_step`."""
        cohorts = self._update.coefficients(self.state)
        self._numbers[:] = [x for cohort in cohorts for x in cohort.values()]
        self.state.before_step()
        return self.state.next_counts()

    def after_step(self, counts: Any) -> None:
        """The bookkeeping after the graph has run. Calling it twice is harmless."""
        self.state.after_step(counts)
        internals.tell_schedulers_of_step(self._update.optimizer)
