"""Running a `TrainStep`'s forward pass, backward pass and, if possible, update as one graph."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.autodiff.sweep import dependency_masks
from ortgrad.capture.complexes import as_pairs, from_pairs
from ortgrad.capture.piece import Piece
from ortgrad.capture.symbolic import TORCH_DTYPES
from ortgrad.engine.compilation import Compilation
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.graph.values import dtype
from ortgrad.module.accumulation import NO_PARAMETERS, Accumulation
from ortgrad.module.fused_update import Binding, FusedUpdate
from ortgrad.module.runner import apply_edits, bind_sizes, compile_piece, edits_overlap, rebuild
from ortgrad.module.updates import Updates
from ortgrad.optim.step_graph import UpdateSpec, add_update
from ortgrad.optim.torch_optimizers import REMEDY
from ortgrad.runtime.session import RunError, RunRecord, Session
from ortgrad.targets.base import Role

WHERE = Source("TrainStep")


class Job:
    """What a `TrainStep` asks of the compiled graph in one call, and what the graph has done."""

    def __init__(self, updates: Updates, accumulation: Accumulation) -> None:
        self.updates, self.accumulation = updates, accumulation
        # The update that the graph should include, if it can.
        self.update: FusedUpdate | None = None
        self.compilation: Compilation | None = None  # The context of the graph that has run.
        self.differentiated = False  # If False, autograd must run the backward pass.


class StepRunner:
    """Runs the single piece of a `TrainStep`, and either updates or accumulates gradients."""

    __name__ = "step_in_onnx_runtime"  # FX's generated code calls it by this name.

    def __init__(self, piece: Piece, job: Job, compilation: Compilation) -> None:
        self.piece, self.program = piece, _ = compile_piece(piece, compilation)
        self.job = job
        self.loss = 0  # The loss's position among the graph's outputs.
        self._bind = functools.lru_cache(256)(functools.partial(bind_sizes, piece))
        self._sessions: dict[tuple[tuple[int, ...], UpdateSpec | None], Session] = {}
        self._bound: Binding | None = None
        self._differentiable: list[Tensor] = []

    def __call__(self, sizes: tuple[Any, ...], *operands: Any) -> Sequence[Any]:
        piece, job = self.piece, self.job
        tensors = list(map(operands.__getitem__, piece.tensors))
        differentiable = list(itertools.compress(tensors, piece.requires_grad))
        if any(map(internals.has_gradient_hooks, differentiable)):
            raise UnsupportedError("a parameter has a hook, which is Python code", WHERE, REMEDY)
        if piece.edits and edits_overlap(tensors, piece):
            raise UnsupportedError("forward edits a tensor that shares memory", WHERE, REMEDY)
        draws, scalars, returns = self._bind(sizes)

        def extra_inputs() -> list[Tensor]:
            return [*[call.draw(operands) for call in draws], *scalars]

        try:
            if job.update:
                outputs = self._update(job.update, tensors, differentiable, extra_inputs)
            else:
                outputs = self._accumulate(tensors, extra_inputs)
        except RunError:
            self._raise_eager_error(operands)
            raise
        job.differentiated = True
        values = (*tensors, *outputs)
        return [rebuild(entry, values) for entry in returns]

    def _accumulate(
        self, tensors: list[Tensor], extra_inputs: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        accumulation, positions = self.job.accumulation, self._trained(tensors)
        session = self._session(positions, None, [tensors[i].device for i in positions])
        results = session.run(
            [accumulation.cotangent(self._one), *map(as_pairs, tensors), *extra_inputs()]
        )
        outputs, gradients = results[len(positions) :], results[: len(positions)]
        trained = [tensors[i] for i in positions]
        accumulation.add(trained, list(map(from_pairs, gradients, trained)))
        apply_edits(self.piece.edits, tensors, outputs)
        return outputs

    def _update(
        self,
        update: FusedUpdate,
        tensors: list[Tensor],
        differentiable: list[Tensor],
        extra_inputs: Callable[[], list[Tensor]],
    ) -> list[Tensor]:
        update.refresh()
        bound = self._bound
        same = all(map(operator.is_, differentiable, self._differentiable))
        if not (bound and bound.state is update.state and same):
            bound = self._prepare(update, tensors)
            self._bound, self._differentiable = bound, differentiable
        fed = [
            *self._bound_inputs,
            *map(as_pairs, itertools.compress(tensors, self._fed)),
            *extra_inputs(),
        ]
        receipt, counts = RunRecord(), bound.before_step()

        def finish(outputs: list[Tensor]) -> list[Tensor]:
            bound.after_step(counts)
            if self._edits:
                apply_edits(self._edits, tensors, outputs)
            return outputs

        try:
            return finish(bound.session.run(fed, targets=bound.targets, receipt=receipt))
        except RunError:
            raise
        # After an interrupt, the step is either complete or not taken at all.
        except BaseException:
            if receipt:
                finish(receipt.outputs())
            raise

    def _prepare(self, update: FusedUpdate, tensors: list[Tensor]) -> Binding:
        positions = self._trained(tensors)
        state = update.state_for([tensors[i] for i in positions], self.program.target.fuses_updates)
        session = self._session(positions, update.spec(state), [x.device for x in state.vectors])
        bound = Binding(update, state, session)
        self._bound_inputs = session.hold([self._one]) + bound.inputs
        self._fed = [i not in positions for i in range(len(tensors))]
        self._edits = [edit for edit in self.piece.edits if edit.input not in positions]
        return bound

    @functools.cached_property
    def _one(self) -> Tensor:
        loss, device = self.piece.graph.outputs[self.loss], self.piece.output_devices[self.loss]
        return torch.ones((), dtype=TORCH_DTYPES[dtype(loss)], device=device)

    @functools.cached_property
    def _reached(self) -> list[int]:
        graph, wanted = self.piece.graph, self.piece.requires_grad
        (reach,) = dependency_masks(graph, [graph.outputs[self.loss]], graph.inputs[: len(wanted)])
        return [i for i, required in enumerate(wanted) if required and reach >> i & 1]

    def _trained(self, tensors: list[Tensor]) -> tuple[int, ...]:
        """The positions of the parameters to update. As in PyTorch, unused ones are left alone."""
        optimized, reached = set(map(id, self.job.updates.parameters())), self._reached
        for x in (tensors[i] for i in reached):
            if id(x) not in optimized and not isinstance(x, torch.nn.Parameter):
                reason = (
                    f"an input of shape {list(x.shape)} requires a gradient, and would get none"
                )
                raise UnsupportedError(reason, WHERE, "Detach it, or train with ORTModule.")
        if positions := tuple(i for i in reached if id(tensors[i]) in optimized):
            return positions
        raise OrtgradError(NO_PARAMETERS)

    def _session(
        self, positions: tuple[int, ...], spec: UpdateSpec | None, devices: list[torch.device]
    ) -> Session:
        """The step's session.

        Its first outputs are on `devices`. They are the update's results, or with no `spec` the
        gradients.
        """
        if (positions, spec) not in self._sessions:
            key = [positions, spec, self.loss, self.piece.edits]
            (graph,), _ = self.program.compile(
                Role.STEP, key, tuple, lambda: (self._derive(positions, spec), ())
            )
            session = self.program.open(Role.STEP, graph, [*devices, *self.piece.output_devices])
            self._sessions[positions, spec] = session
        return self._sessions[positions, spec]

    def _derive(self, positions: tuple[int, ...], spec: UpdateSpec | None) -> ir.Graph:
        piece, count = self.piece, len(self.piece.graph.outputs)
        wanted = tuple(i in positions for i in range(len(piece.graph.inputs)))
        graph = self.program.derivation(wanted).joint(tuple(i == self.loss for i in range(count)))
        # The cotangent stays an input. If it were folded, one weight could become another's
        # gradient.
        *inputs, cotangent = graph.inputs
        outputs, gradients = graph.outputs[:count], graph.outputs[count:]
        if spec is None:
            graph.inputs[:], graph.outputs[:] = [cotangent, *inputs], [*gradients, *outputs]
            return graph
        edits = {edit.input: outputs[edit.output] for edit in piece.edits}
        state_inputs = add_update(
            graph, spec, gradients, [edits.get(i, inputs[i]) for i in positions], outputs
        )
        others = [x for i, x in enumerate(inputs) if i not in positions]
        graph.inputs[:] = [cotangent, *(inputs[i] for i in positions), *state_inputs, *others]
        return graph

    def _raise_eager_error(self, operands: Sequence[Any]) -> None:
        """If the batch is invalid, let PyTorch raise its own, clearer error."""
        edited = {self.piece.tensors[edit.input] for edit in self.piece.edits}
        copies = [x.detach().clone() if i in edited else x for i, x in enumerate(operands)]
        try:
            self.piece.run_in_pytorch(copies)
        except Exception as error:
            raise error from None
