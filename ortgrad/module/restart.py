"""Undoing a captured graph's effects after an error, so that the call can start again in eager.

A graph contains no `except`, `finally` or `__exit__`, and Python's side effects are applied only
after it. The eager call runs all of these as they were written.
"""

from __future__ import annotations

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ortgrad import dynamo_internals
from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.modes import Modes
from ortgrad.capture.partition import Partition
from ortgrad.errors import OrtgradError
from ortgrad.module.runner import Runner

# A key of a node's `meta`: the user's code could catch this node's errors.
HANDLED = "ortgrad.handled"
# Attributes of an exception: the edited tensors with their old values, and whether the call can
# start again.
_BACKUPS = "_ortgrad_saved"
_RESTARTS = "_ortgrad_restarts"
_IRREVERSIBLE = {
    "set_", "resize_", "resize_as_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_",
    "swapaxes_", "swapdims_",
}  # fmt: skip
Backups = list[tuple[Tensor, Tensor]]


class RestartableRunner(Runner):
    """Backs up the edited inputs before a fallback to PyTorch.

    ONNX Runtime fails before it edits anything, but PyTorch may fail after an edit.
    """

    def _fall_back(self, reason: str, operands: Sequence[Any]) -> Sequence[Any]:
        backups = _back_up(operands[self.piece.tensors[edit.input]] for edit in self.piece.edits)
        try:
            return super()._fall_back(reason, operands)
        except Exception as error:
            vars(error)[_BACKUPS] = backups
            raise


class Recovery:
    """The error handling of one graph. Create it under the modes in which the graph starts."""

    def __init__(self, module: fx.GraphModule, result: Partition) -> None:
        self._modes, self._other_modes = (
            Modes.current(),
            dynamo_internals.mode_restorer(module.graph),
        )
        graphs = [child.graph for child in module.modules() if isinstance(child, fx.GraphModule)]
        calls = [node for graph in graphs for node in graph.nodes if node.op.startswith("call_")]
        inside = {node for piece in result.pieces for node in piece.nodes}
        outside = [node for node in calls if node not in inside and kinds.touches_tensors(node)]
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        storages = _edited_storages(calls, result)
        edited = [i for i, node in enumerate(inputs) if storages & _storages([node])]
        has_history = any(kinds.tensors_of(inputs[i])[0].grad_fn for i in edited)
        single_piece = len(result.pieces) == 1 and all(map(_reads_number, outside))
        # Backups at every call are worth their cost only if the user's code could catch an error.
        needs_backups = not single_piece and any(HANDLED in node.meta for node in calls)
        self._copied = edited if needs_backups else []
        reversible = not has_history and not any(map(_is_irreversible, outside))
        self._restarts = reversible and (single_piece or needs_backups or not edited)

    def with_backups(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The graph's function, made to back up any inputs that could not be restored later."""
        if not self._copied:
            return function

        def copying(*args: Any) -> Any:
            backups = _back_up(args[i] for i in self._copied)
            try:
                return function(*args)
            except Exception as error:
                vars(error)[_BACKUPS] = backups
                raise

        return copying

    def on_error(self, error: BaseException) -> None:
        """Restore the modes, and record on the error whether the call can start again."""
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            # FX's generated code drops each context on exit, so any that remain are still open.
            if frame.f_code.co_filename.startswith("<eval_with_key>"):
                for value in reversed(list(frame.f_locals.values())):
                    if isinstance(value, torch.autocast | torch.inference_mode):
                        value.__exit__(None, None, None)
        self._other_modes()
        self._modes.apply()
        # A checkpoint raises an exception to end its recomputation early.
        signal = type(error).__module__ == "torch.utils.checkpoint"
        ours = isinstance(error, OrtgradError | Warning)
        vars(error)[_RESTARTS] = self._restarts and not (signal or ours)


def undo(error: Exception) -> bool:
    """Restore the tensors that the failed graph edited. Returns False if that is impossible."""
    backups, restarts = vars(error).pop(_BACKUPS, ()), vars(error).pop(_RESTARTS, False)
    for tensor, old in backups if restarts else ():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(old)
    return restarts


def _back_up(tensors: Iterable[Tensor]) -> Backups:
    return [(tensor, tensor.detach().clone()) for tensor in tensors]


def _storages(nodes: Iterable[fx.Node]) -> set[int]:
    return _storages_of(itertools.chain.from_iterable(map(kinds.tensors_of, nodes)))


def _storages_of(tensors: Iterable[Tensor]) -> set[int]:
    storages = set()
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # Sparse tensors and vmap's have no storage.
            storages.add(internals.storage_id(tensor))
    return storages


def _edited_storages(calls: Sequence[fx.Node], result: Partition) -> set[int]:
    read = {other for node in calls for other in (node, *node.all_input_nodes)}
    tensors = [tensor for node in read for tensor in kinds.tensors_of(node)]
    storages = _storages_of(itertools.compress(tensors, internals.versions(tensors)))
    for piece in result.pieces:
        storages |= _storages(piece.operands[piece.tensors[edit.input]] for edit in piece.edits)
    for node in calls:  # These update their statistics without changing a version counter.
        if kinds.name_of(node).endswith(("batch_norm", "instance_norm")):
            statistics = [x for x in node.all_input_nodes[1:] if not kinds.requires_grad(x)]
            storages |= _storages(statistics)
    return storages


def _reads_number(node: fx.Node) -> bool:
    return kinds.name_of(node) in ("item", "size") and not node.meta.get("unbacked_bindings")


def _is_irreversible(node: fx.Node) -> bool:
    """Whether the node talks to other processes, or changes more than a tensor's values."""
    return kinds.name_of(node) in _IRREVERSIBLE or "c10d" in str(node.target)
