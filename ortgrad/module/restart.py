"""After an error in a captured graph: putting things back, so that the call can start again.

A graph holds no `except`, `finally` or `__exit__`, and Python's side effects come only after it.
Starting again in eager runs them all as they were written.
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

HANDLED = "ortgrad.handled"  # In a node's `meta`: the user's code would see its errors.
_SAVED = "_ortgrad_saved"  # On an error: edited tensors with their old values, if all are known.
_RESTARTS = "_ortgrad_restarts"
_IRREVERSIBLE = {
    "set_", "resize_", "resize_as_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_",
    "swapaxes_", "swapdims_",
}  # fmt: skip
Saved = list[tuple[Tensor, Tensor]]


class RestartableRunner(Runner):
    """ONNX Runtime fails before it edits anything, but PyTorch, which is tried next, may not."""

    def _fall_back(self, reason: str, operands: Sequence[Any]) -> Sequence[Any]:
        saved = _save(operands[self.piece.tensors[edit.input]] for edit in self.piece.edits)
        try:
            return super()._fall_back(reason, operands)
        except Exception as error:
            vars(error)[_SAVED] = saved
            raise


class Recovery:
    """What to do when one graph fails. Make it under the modes that the graph starts in."""

    def __init__(self, module: fx.GraphModule, result: Partition) -> None:
        self._modes, self._other_modes = Modes.current(), dynamo_internals.other_modes(module.graph)
        graphs = [child.graph for child in module.modules() if isinstance(child, fx.GraphModule)]
        calls = [node for graph in graphs for node in graph.nodes if node.op.startswith("call_")]
        inside = {node for piece in result.pieces for node in piece.nodes}
        outside = [node for node in calls if node not in inside and kinds.touches_tensors(node)]
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        storages = _edited_storages(calls, result)
        edited = [i for i, node in enumerate(inputs) if storages & _storages([node])]
        history = any(kinds.tensors_of(inputs[i])[0].grad_fn for i in edited)
        alone = len(result.pieces) == 1 and all(map(_reads_number, outside))
        # Copies at every call are worth their cost only where an error could be handled.
        copies = not alone and any(HANDLED in node.meta for node in calls)
        self._copied = edited if copies else []
        reversible = not history and not any(map(_is_irreversible, outside))
        self._restarts = reversible and (alone or copies or not edited)

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The graph's function, which first copies the inputs that nothing else could put back."""
        if not self._copied:
            return function

        def copying(*args: Any) -> Any:
            saved = _save(args[i] for i in self._copied)
            try:
                return function(*args)
            except Exception as error:
                vars(error)[_SAVED] = saved
                raise

        return copying

    def after(self, error: BaseException) -> None:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            # The code that FX writes drops each context as soon as it has left it.
            if frame.f_code.co_filename.startswith("<eval_with_key>"):
                for value in reversed(list(frame.f_locals.values())):
                    if isinstance(value, torch.autocast | torch.inference_mode):
                        value.__exit__(None, None, None)
        self._other_modes()
        self._modes.apply()
        # A checkpoint raises to end its second run early.
        signal = type(error).__module__ == "torch.utils.checkpoint"
        ours = isinstance(error, OrtgradError | Warning)
        vars(error)[_RESTARTS] = self._restarts and not (signal or ours)


def undo(error: Exception) -> bool:
    """Put back what the graph that raised this had edited. False if that cannot be done."""
    saved, restarts = vars(error).pop(_SAVED, ()), vars(error).pop(_RESTARTS, False)
    for tensor, old in saved if restarts else ():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(old)
    return restarts


def _save(tensors: Iterable[Tensor]) -> Saved:
    return [(tensor, tensor.detach().clone()) for tensor in tensors]


def _storages(nodes: Iterable[fx.Node]) -> set[int]:
    return _storages_of(itertools.chain.from_iterable(map(kinds.tensors_of, nodes)))


def _storages_of(tensors: Iterable[Tensor]) -> set[int]:
    found = set()
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # Sparse tensors and vmap's have no storage.
            found.add(internals.storage_id(tensor))
    return found


def _edited_storages(calls: Sequence[fx.Node], result: Partition) -> set[int]:
    read = {other for node in calls for other in (node, *node.all_input_nodes)}
    tensors = [tensor for node in read for tensor in kinds.tensors_of(node)]
    found = _storages_of(itertools.compress(tensors, internals.versions(tensors)))
    for piece in result.pieces:
        found |= _storages(piece.operands[piece.tensors[edit.input]] for edit in piece.edits)
    for node in calls:  # These update their statistics without counting an edit.
        if kinds.name_of(node).endswith(("batch_norm", "instance_norm")):
            given = [x for x in node.all_input_nodes[1:] if not kinds.requires_grad(x)]
            found |= _storages(given)
    return found


def _reads_number(node: fx.Node) -> bool:
    return kinds.name_of(node) in ("item", "size") and not node.meta.get("unbacked_bindings")


def _is_irreversible(node: fx.Node) -> bool:
    """Whether it talks to other processes, or changes more of a tensor than its values."""
    return kinds.name_of(node) in _IRREVERSIBLE or "c10d" in str(node.target)
