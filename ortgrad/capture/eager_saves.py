"""Finding the tensors that eager would save for backward. The user may edit all the others."""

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
    storages: set[int]  # The ids of the saved tensors' storages.
    last: fx.Node | None  # The last node that saves anything.
    readers: set[Any]  # The `grad_fn` of each result of a node that saves a tensor.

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
    saved: list[Tensor] = []  # Holding them keeps their storages' ids unique.
    if not any(map(kinds.requires_grad, nodes)):
        return Saves({}, set(), None, set())
    last, readers = None, set()
    with restored(), fake_mode, internals.recording_saved(saved.append):
        torch.set_grad_enabled(True)
        values = {node: _placeholder(kinds.example(node)) for node in operands}
        for node in nodes:
            if node.target not in SWITCHES and (node.users or not kinds.is_bookkeeping(node)):
                modes[node].apply()
                count, values[node] = len(saved), _execute(node, values)
                if len(saved) > count:
                    last = node
                    results = [
                        y
                        for y in internals.pytree.tree_leaves(values[node])
                        if isinstance(y, Tensor)
                    ]
                    readers |= {y.grad_fn for y in (*results, *map(internals.base_of, results))} - {
                        None
                    }
    return Saves(values, set(map(internals.storage_id, saved)), last, readers)


def _execute(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    if node.target is not internals.COND:
        return kinds.execute(node, values)
    # `torch.cond` saves its operands. Running it would trace both branches' gradients.
    operands = [values[other] for other in node.all_input_nodes]
    return _Saving.apply(kinds.tensors_of(node), *(x for x in operands if isinstance(x, Tensor)))


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*operands)
        return tuple(_fresh(y) for y in results)


class _NonLeaf(torch.autograd.Function):
    """A tensor of the same layout that requires a gradient, and yet may be edited in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _fresh(x)


def _placeholder(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return _NonLeaf.apply(_fresh(x).requires_grad_()) if x.requires_grad else _fresh(x)


def _fresh(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
