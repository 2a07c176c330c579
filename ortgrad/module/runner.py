"""Running one piece of a captured graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.piece import Alias, Piece
from ortgrad.capture.symbolic import substitute
from ortgrad.engine.function import plan_for, run
from ortgrad.engine.observer import Observer
from ortgrad.engine.program import Plan, Program
from ortgrad.engine.seeds import with_seeds
from ortgrad.errors import UnsupportedError
from ortgrad.module.fallback import Policy
from ortgrad.runtime.session import RunError


class Runner:
    """Feeds a piece's graph, applies its in-place edits, and rebuilds what it returns."""

    __name__ = "run_in_onnx_runtime"  # FX names the call after it.

    def __init__(self, piece: Piece, policy: Policy, observer: Observer) -> None:
        self.piece, self.program = piece, _ = compile_piece(piece, observer)
        self.policy = policy
        self._bind = functools.lru_cache(256)(functools.partial(bind_sizes, piece))
        records = any(piece.modes[node].grad for node in piece.nodes)
        self._enables_grad = records and not piece.modes[piece.nodes[0]].grad
        # The usual case, in which arguments and results need no rearranging.
        count = len(piece.operands)
        self._only_tensors = piece.tensors == list(range(count))
        plain = [Alias(len(piece.tensors) + i, ()) for i in range(len(piece.graph.outputs))]
        self._returns_outputs = piece.returns == plain and not piece.edits
        self._only_views = not piece.graph.outputs
        if not self._only_views:
            # Compiled now, what is missing can still be left to PyTorch an operator at a time.
            others = [False] * (len(piece.draws) + len(piece.scalars))
            plan = self.program.plans[(*piece.requires_grad, *others) if records else ()]
            if plan.records:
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
        if draws or scalars:
            inputs = [*tensors, *[draw() for draw in draws], *scalars]
        plan = plan_for(self.program, inputs)
        if piece.edits:
            if edits_overlap(tensors, piece):
                reason = "it edits a tensor that shares memory with another input"
                return self._fall_back(reason, operands)
            inputs = _protected(inputs, piece, plan)
        try:
            outputs = run(plan, inputs)
        except RunError as error:
            failure = str(error)
        else:
            if self._returns_outputs:
                return outputs
            apply_edits(piece, tensors, outputs)
            pool = (*tensors, *outputs)
            return [rebuild(entry, pool) for entry in returns]
        # If the input is at fault, PyTorch raises its own, clearer error.
        return self._fall_back(failure, operands)

    def _fall_back(self, reason: str, operands: Sequence[Any]) -> Sequence[Any]:
        results = self.piece.run_in_pytorch(operands)
        first = kinds.source_of(self.piece.nodes[0])
        where = first._replace(operator=f"the graph that starts with {first.operator}")
        self.policy.fall_back(UnsupportedError(reason.rstrip(". "), where))
        return results


def compile_piece(piece: Piece, observer: Observer) -> tuple[Piece, Program]:
    """The piece as its target wants it fed, and its program."""
    devices = piece.input_devices, piece.output_devices
    target = observer.target([*devices[0], *devices[1]])
    piece = with_seeds(piece) if target.seeds_dropout else piece
    return piece, Program(piece.graph, *devices, target, observer)


def bind_sizes(piece: Piece, sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    values = dict(zip(piece.symbols, map(sympy.sympify, sizes), strict=True))
    draws, scalars, returns = substitute((piece.draws, piece.scalars, piece.returns), values)
    with torch.inference_mode(False):  # They outlive this call, and later ones may save them.
        return draws, [make() for make in scalars], returns


def edits_overlap(tensors: Sequence[Tensor], piece: Piece) -> bool:
    storages = [internals.storage_id(tensor) for tensor in tensors]
    if len(set(storages)) == len(storages):
        return False
    return any(storages.count(storages[edit.input]) > 1 for edit in piece.edits)


def _protected(inputs: Sequence[Tensor], piece: Piece, plan: Plan) -> list[Tensor]:
    """The inputs, with a clone for each that backward needs as it was before the edit."""
    edited = {e.input for e in piece.edits if e.tracked or e.input not in plan.unsaved}
    return [x.clone() if plan.records and i in edited else x for i, x in enumerate(inputs)]


def apply_edits(piece: Piece, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for edit in piece.edits:
        if edit.tracked:
            tensors[edit.input].copy_(outputs[edit.output])
    if quiet := [edit for edit in piece.edits if not edit.tracked]:
        with torch.no_grad():
            internals.copy_all(
                [tensors[e.input] for e in quiet], [outputs[e.output] for e in quiet]
            )


def rebuild(entry: Any, pool: Sequence[Tensor]) -> Any:
    if type(entry) is Alias:
        tensor = pool[entry.position]
        for view in entry.views:
            tensor = view(tensor)
        return tensor
    if isinstance(entry, list | tuple):
        return type(entry)([rebuild(item, pool) for item in entry])
    return entry
