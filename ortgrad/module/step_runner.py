"""Running a captured forward pass together with its backward pass and the optimizer's update."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.optim import Optimizer

from ortgrad import torch_internals as internals
from ortgrad.autodiff.sweep import connections
from ortgrad.capture.piece import Piece
from ortgrad.capture.symbolic import DTYPES
from ortgrad.engine.observer import Observer
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.module.runner import apply_edits, bind_sizes, compile_piece, edits_overlap, rebuild
from ortgrad.ops.updates import Rule
from ortgrad.optim.rules import coefficients
from ortgrad.optim.step_graph import Outline, add_update
from ortgrad.optim.step_state import StepState
from ortgrad.optim.torch_optimizers import REMEDY, check_optimizer
from ortgrad.runtime.session import Receipt, RunError, Session
from ortgrad.targets.base import Role

CPU = torch.device("cpu")
WHERE = Source("TrainStep")


class Updater:
    """What the graphs of one TrainStep share."""

    def __init__(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        self.optimizer, self.max_grad_norm = optimizer, max_grad_norm
        self.state: StepState | None = None
        self.steps = 0
        self._groups: list[tuple[Rule, list[int]]] = []

    def refresh(self) -> None:
        """Drop the layout if the user has changed anything that it rests on."""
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


class StepRunner:
    __name__ = "step_in_onnx_runtime"  # FX names the call after it.

    def __init__(self, piece: Piece, updater: Updater, observer: Observer) -> None:
        self.piece, self.program = piece, _ = compile_piece(piece, observer)
        self.updater = updater
        self.loss = 0  # Which of the graph's outputs it is.
        self._bind = functools.lru_cache(256)(functools.partial(bind_sizes, piece))
        self._sessions: dict[tuple[tuple[int, ...], Outline], Session] = {}
        self._state: StepState | None = None
        self._live: list[Tensor] = []
        if piece.paired:
            raise UnsupportedError("it takes a complex tensor")

    def __call__(self, sizes: tuple[Any, ...], *operands: Any) -> Sequence[Any]:
        piece, updater = self.piece, self.updater
        tensors = list(map(operands.__getitem__, piece.tensors))
        live = list(itertools.compress(tensors, piece.requires_grad))
        if any(map(internals.has_gradient_hooks, live)):
            raise UnsupportedError("a parameter has a hook, which is Python code", WHERE, REMEDY)
        if piece.edits and edits_overlap(tensors, piece):
            raise UnsupportedError("forward edits a tensor that shares memory", WHERE, REMEDY)
        updater.refresh()
        state = updater.state
        if (
            state is None
            or state is not self._state
            or not all(map(operator.is_, live, self._live))
        ):
            state = self._prepare(tensors)
            self._state, self._live = state, live
        draws, scalars, returns = self._bind(sizes)
        self._numbers[:] = [x for found in updater.coefficients(state) for x in found.values()]
        drawn = [call.draw(operands) for call in draws]
        fed = [*itertools.compress(tensors, self._fed), *drawn, *scalars]
        state.before_step()
        receipt, counts = Receipt(), state.next_counts()
        try:
            outputs = self._session.run(self._held + fed, targets=self._targets, receipt=receipt)
            self._conclude(state, counts, tensors, outputs)
        except RunError:
            self._explain(operands)
            raise
        except BaseException:  # An interrupt leaves the step whole, or else not taken at all.
            if receipt:
                self._conclude(state, counts, tensors, receipt.outputs())
            raise
        updater.steps += 1
        pool = (*tensors, *outputs)
        return [rebuild(entry, pool) for entry in returns]

    def _conclude(self, state: StepState, counts: Any, tensors: list[Tensor], outputs: Any) -> None:
        """All that follows the graph's own writes. To do it twice does no harm."""
        state.after_step(counts)
        internals.tell_schedulers_of_step(self.updater.optimizer)
        if self._edits:
            apply_edits(self._edits, tensors, outputs)

    def _prepare(self, tensors: list[Tensor]) -> StepState:
        piece, updater = self.piece, self.updater
        positions = self._trained(tensors)
        state = updater.state_for(
            [tensors[i] for i in positions], self.program.target.fuses_updates
        )
        names = [tuple(found) for found in updater.coefficients(state)]
        cohorts = tuple(zip((cohort.rule for cohort in state.cohorts), names, strict=True))
        precise = any(x.dtype == torch.float64 for x in state.vectors)
        kind = torch.float64 if precise else torch.float32
        key = positions, Outline(tuple(state.buckets), cohorts, updater.max_grad_norm, DTYPES[kind])
        if key not in self._sessions:
            self._sessions[key] = self._compile(*key, state)
        self._session = session = self._sessions[key]
        numbers = torch.empty(sum(map(len, names)), dtype=kind, device=CPU)
        self._numbers = numbers.numpy()
        self._targets = session.hold(state.vectors)
        self._held = session.hold([self._one, *state.dense, numbers, *state.inputs])
        self._fed = [i not in positions for i in range(len(tensors))]
        self._edits = [edit for edit in piece.edits if edit.input not in positions]
        return state

    def _trained(self, tensors: list[Tensor]) -> tuple[int, ...]:
        """As in PyTorch, a parameter that the loss does not reach is left alone."""
        graph, groups = self.piece.graph, self.updater.optimizer.param_groups
        own = {id(p) for group in groups for p in group["params"]}
        (reach,) = connections(graph, [graph.outputs[self.loss]], graph.inputs[: len(tensors)])
        reached = [i for i, x in enumerate(tensors) if x.requires_grad and reach >> i & 1]
        for x in (tensors[i] for i in reached):
            if id(x) not in own and not isinstance(x, torch.nn.Parameter):
                reason = (
                    f"an input of shape {list(x.shape)} requires a gradient, and would get none"
                )
                raise UnsupportedError(reason, WHERE, "Detach it, or train with ORTModule.")
        if positions := tuple(i for i in reached if id(tensors[i]) in own):
            return positions
        raise OrtgradError("The loss depends on none of the optimizer's parameters.")

    def _compile(self, positions: tuple[int, ...], outline: Outline, state: StepState) -> Session:
        piece, key = self.piece, [positions, outline, self.loss, self.piece.edits]
        (graph,), _ = self.program.compile(
            Role.STEP, key, tuple, lambda: (self._derive(positions, outline), ())
        )
        dtype = next(
            key for key, kind in DTYPES.items() if kind == piece.graph.outputs[self.loss].dtype
        )
        self._one = torch.ones((), dtype=dtype, device=piece.output_devices[self.loss])
        devices = [*(x.device for x in state.vectors), *piece.output_devices]
        return self.program.open(Role.STEP, graph, devices)

    def _derive(self, positions: tuple[int, ...], outline: Outline) -> ir.Graph:
        piece, count = self.piece, len(self.piece.graph.outputs)
        wanted = tuple(i in positions for i in range(len(piece.graph.inputs)))
        graph = self.program.derivation(wanted).joint(tuple(i == self.loss for i in range(count)))
        # The cotangent stays an input: folded, it could leave one weight as another's gradient.
        *inputs, cotangent = graph.inputs
        outputs, gradients = graph.outputs[:count], graph.outputs[count:]
        edits = {edit.input: outputs[edit.output] for edit in piece.edits}
        given = add_update(
            graph, outline, gradients, [edits.get(i, inputs[i]) for i in positions], outputs
        )
        others = [x for i, x in enumerate(inputs) if i not in positions]
        graph.inputs[:] = [cotangent, *(inputs[i] for i in positions), *given, *others]
        return graph

    def _explain(self, operands: Sequence[Any]) -> None:
        """If the batch is at fault, PyTorch raises its own, clearer error."""
        edited = {self.piece.tensors[edit.input] for edit in self.piece.edits}
        copies = [x.detach().clone() if i in edited else x for i, x in enumerate(operands)]
        try:
            self.piece.run_in_pytorch(copies)
        except Exception as error:
            raise error from None
