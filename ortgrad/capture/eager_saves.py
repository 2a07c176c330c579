"""What eager's autograd would save for a run of nodes. The user may edit everything else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.modes import SWITCHES, Modes, restored


class Saves(NamedTuple):
    values: dict[fx.Node, Any]  # Each node's result, as fake tensors.
    storages: set[int]
    last: fx.Node | None  # The last node that saves anything.
    readers: set[Any]  # The nodes of autograd's graph that the saving nodes made.

    def includes(self, value: Any) -> bool:
        return isinstance(value, Tensor) and internals.storage_id(value) in self.storages

    def are_read_from(self, value: Any) -> bool:
        """Whether a backward pass from this value reads any saved tensor."""
        pending: list[Any] = [getattr(value, "grad_fn", None)]
        seen = {None}
        while pending:
            if (step := pending.pop()) in self.readers:
                return True
            if step not in seen:
                seen.add(step)
                pending += [earlier for earlier, _ in step.next_functions]
        return False


def eager_saves(
    nodes: Sequence[fx.Node],
    operands: Sequence[fx.Node],
    modes: Mapping[fx.Node, Modes],
    fake_mode: Any,
) -> Saves:
    """Run the nodes under autograd, on fake tensors."""
    saved: list[Tensor] = []  # Holding them keeps their storages' identities apart.
    if not any(map(kinds.requires_grad, nodes)):
        return Saves({}, set(), None, set())
    last, readers = None, set()
    with restored(), fake_mode, internals.recording_saved(saved.append):
        torch.set_grad_enabled(True)
        values = {node: _stand_in(kinds.example(node)) for node in operands}
        for node in nodes:
            if node.target not in SWITCHES and (node.users or not kinds.is_bookkeeping(node)):
                modes[node].apply()
                count, values[node] = len(saved), _execute(node, values)
                if len(saved) > count:
                    last = node
                    made = [
                        y
                        for y in internals.pytree.tree_leaves(values[node])
                        if isinstance(y, Tensor)
                    ]
                    readers |= {y.grad_fn for y in (*made, *map(internals.base_of, made))} - {None}
    return Saves(values, set(map(internals.storage_id, saved)), last, readers)


def _execute(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    if node.target is not internals.COND:
        return kinds.execute(node, values)
    # It saves its operands. Running it would trace both branches' gradients.
    given = [values[other] for other in node.all_input_nodes]
    return _Saving.apply(kinds.tensors_of(node), *(x for x in given if isinstance(x, Tensor)))


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*operands)
        return tuple(_fresh(y) for y in results)


class _NoLeaf(torch.autograd.Function):
    """A tensor of the same layout that requires a gradient, and yet may be edited in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _fresh(x)


def _stand_in(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return _NoLeaf.apply(_fresh(x).requires_grad_()) if x.requires_grad else _fresh(x)


def _fresh(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
