"""Running one piece of a captured graph."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.complexes import as_pairs, from_pairs
from ortgrad.capture.piece import Alias, Edit, Piece
from ortgrad.capture.symbolic import substitute
from ortgrad.capture.tracer import SHARED_EDIT
from ortgrad.engine.checkpointed import run_checkpointed
from ortgrad.engine.compilation import Compilation
from ortgrad.engine.function import plan_for, run
from ortgrad.engine.program import Program
from ortgrad.engine.seeded_dropout import with_seeds
from ortgrad.errors import UnsupportedError
from ortgrad.module import work_meter
from ortgrad.module.fallback import Policy
from ortgrad.module.replay import PieceReplay
from ortgrad.runtime.session import RunError


class Runner:
    """Feeds a piece's graph, applies its in-place edits, and rebuilds what it returns."""

    __name__ = "run_in_onnx_runtime"  # FX's generated code calls it by this name.

    def __init__(self, piece: Piece, policy: Policy, compilation: Compilation) -> None:
        self.piece, self.program = piece, _ = compile_piece(piece, compilation)
        self.policy = policy
        self._bind = functools.lru_cache(256)(functools.partial(bind_sizes, piece))
        grad_enabled = any(piece.modes[node].grad for node in piece.nodes)
        self._enables_grad = grad_enabled and not piece.modes[piece.nodes[0]].grad
        # The usual case, in which arguments and results need no rearranging.
        count = len(piece.operands)
        self._only_tensors = piece.tensors == list(range(count))
        plain = [Alias(len(piece.tensors) + i, ()) for i in range(len(piece.graph.outputs))]
        self._returns_outputs = piece.returns == plain and not piece.edits
        self._edited = {edit.input for edit in piece.edits}
        self._replay = PieceReplay(piece, policy, [None] * count, ())
        self._only_views = not piece.graph.outputs
        if not self._only_views:
            # Compile both graphs now, while an unsupported operator can still fall back alone.
            others = [False] * (len(piece.draws) + len(piece.scalars))
            plan = self.program.plans[(*piece.requires_grad, *others) if grad_enabled else ()]
            if plan.has_backward:
                plan.backwards[plan.differentiable]

    def __call__(self, sizes: tuple[Any, ...], *operands: Any) -> Sequence[Any]:
        if self._enables_grad and not torch.is_grad_enabled():
            with torch.enable_grad():
                return self(sizes, *operands)
        if internals.in_forward_mode():
            return self._fall_back("ortgrad has no forward-mode derivatives", operands)
        piece = self.piece
        draws, scalars, returns = self._bind(sizes)
        tensors = operands if self._only_tensors else tuple([operands[i] for i in piece.tensors])
        if self._only_views:
            return [rebuild(entry, tensors) for entry in returns]
        inputs: Sequence[Tensor] = tensors
        if piece.paired:
            inputs = list(map(as_pairs, tensors))
        if draws or scalars:
            inputs = [*inputs, *[call.draw(operands) for call in draws], *scalars]
        plan = plan_for(self.program, inputs)
        replay, edits, early_edits = self._replay, piece.edits, None
        if draws or not self._only_tensors:
            others = [None if isinstance(x, Tensor) else x for x in operands]
            replay = PieceReplay(piece, self.policy, others, draws)
        if edits:
            if edits_overlap(tensors, piece):
                return self._fall_back(SHARED_EDIT, operands)
            if plan.has_backward:  # Backward may need the values from before the edits.
                inputs = _with_clones(inputs, self._edited)
            if internals.saved_tensor_hooks():
                if plan.has_backward and any(edit.split for edit in edits):
                    reason = "a checkpoint may stop between two of its edits of one tensor"
                    return self._fall_back(reason, operands)
                early_edits = _EarlyEdits(piece, tensors)
                edits = early_edits.later
        try:
            if early_edits:
                outputs = run_checkpointed(plan, inputs, replay, early_edits)
            else:
                outputs = run(plan, inputs, replay)
        except RunError as error:
            failure = str(error)
        except Exception:
            if early_edits:
                early_edits.stopped()
            raise
        else:
            if work := work_meter.current.get():
                work.runtime += piece.work
            if self._returns_outputs:
                return outputs
            apply_edits(edits, tensors, outputs)
            values = (*tensors, *outputs)
            return [rebuild(entry, values) for entry in returns]
        # If the input is invalid, PyTorch raises its own, clearer error.
        return self._fall_back(failure, operands)

    def _fall_back(self, reason: str, operands: Sequence[Any]) -> Sequence[Any]:
        results = self.piece.run_in_pytorch(operands)
        first = kinds.source_of(self.piece.nodes[0])
        where = first._replace(operator=f"the graph that starts with {first.operator}")
        self.policy.fall_back(UnsupportedError(reason.rstrip(". "), where), self.piece.work)
        return results


class _EarlyEdits:
    """Makes the edits that eager makes before it saves its last tensor.

    A checkpoint stops its recomputation there with an exception, so these edits cannot wait.
    """

    def __init__(self, piece: Piece, tensors: Sequence[Tensor]) -> None:
        self.outputs_needing_saved, self._tensors = piece.reading, tensors
        self._first = [edit for edit in piece.edits if edit.early and not edit.tracked]
        self.later = [edit for edit in piece.edits if edit not in self._first]
        self._outputs: Sequence[Tensor] = ()

    def before_saving(self, outputs: Sequence[Tensor]) -> None:
        self._outputs = outputs
        apply_edits(self._first, self._tensors, outputs)

    def stopped(self) -> None:
        """Make the tracked edits too. They waited for the outputs' history, which will not come."""
        if self._outputs:
            pending = [edit._replace(tracked=False) for edit in self.later if edit.early]
            apply_edits(pending, self._tensors, self._outputs)


def compile_piece(piece: Piece, compilation: Compilation) -> tuple[Piece, Program]:
    """The piece, adapted to the inputs that its target takes, and its program."""
    devices = piece.input_devices, piece.output_devices
    target = compilation.target([*devices[0], *devices[1]])
    piece = with_seeds(piece) if target.seeds_dropout else piece
    return piece, Program(piece.graph, *devices, target, compilation, piece.editable)


def bind_sizes(piece: Piece, sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """The piece's draws, scalar inputs and returned values, for these values of its sizes."""
    values = dict(zip(piece.symbols, map(sympy.sympify, sizes), strict=True))
    draws, scalars, returns = substitute((piece.draws, piece.scalars, piece.returns), values)
    # The scalars are cached, and a later call may save them for backward.
    with torch.inference_mode(False):
        return draws, [make() for make in scalars], returns


def edits_overlap(tensors: Sequence[Tensor], piece: Piece) -> bool:
    """Whether an edited tensor shares memory with another.

    It compares addresses, since tensors from NumPy can overlap without sharing a storage.
    """
    edited = {edit.input for edit in piece.edits}
    storages = (x.untyped_storage() for x in tensors)
    spans = sorted((s.data_ptr(), s.nbytes(), i in edited) for i, s in enumerate(storages))
    end = edited_end = 0
    for start, size, is_edited in spans:
        if size and start < (end if is_edited else edited_end):
            return True
        end = max(end, start + size)
        edited_end = max(edited_end, (start + size) * is_edited)
    return False


def apply_edits(
    edits: Sequence[Edit], tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    """Copy the graph's outputs into the inputs that the piece edits in place."""
    for edit in edits:
        if edit.tracked:
            tensors[edit.input].copy_(from_pairs(outputs[edit.output], tensors[edit.input]))
    if untracked := [edit for edit in edits if not edit.tracked]:
        # Detaching needs no `no_grad`, which an interrupt could leave on.
        targets = [
            tensors[e.input].detach() if e.counted else tensors[e.input].data for e in untracked
        ]
        sources = [from_pairs(outputs[e.output].detach(), tensors[e.input]) for e in untracked]
        _copy_by_type(targets, sources)


def _with_clones(tensors: Sequence[Tensor], positions: set[int]) -> list[Tensor]:
    """The tensors, cloned at these positions. On a GPU, one launch copies all buffers of a type."""
    clones = list(tensors)
    batched = {i for i in positions if clones[i].is_cuda and not clones[i].requires_grad}
    for i in positions:
        clones[i] = torch.empty_like(clones[i]) if i in batched else clones[i].clone()
    _copy_by_type([clones[i] for i in batched], [tensors[i] for i in batched])
    return clones


def _copy_by_type(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy in one batch for each dtype. With mixed dtypes, PyTorch launches a kernel per tensor."""
    groups = defaultdict[torch.dtype, list[tuple[Tensor, Tensor]]](list)
    for pair in zip(targets, sources, strict=True):
        groups[pair[0].dtype].append(pair)
    for pairs in groups.values():
        internals.copy_all(*zip(*pairs, strict=True))


def rebuild(entry: Any, values: Sequence[Tensor]) -> Any:
    """One of the piece's results. `values` are its input tensors, then the graph's outputs."""
    if type(entry) is Alias:
        tensor = values[entry.position]
        for view in entry.views:
            tensor = view(tensor)
        return tensor
    if isinstance(entry, list | tuple):
        return type(entry)([rebuild(item, values) for item in entry])
    return entry
