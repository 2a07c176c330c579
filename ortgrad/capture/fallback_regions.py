"""Regions of the FX graph that must stay in PyTorch as a whole."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from torch import fx

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.errors import UnsupportedError

Refusals = dict[fx.Node, UnsupportedError]


def left_to_pytorch(nodes: Sequence[fx.Node]) -> Refusals:
    return _around_hidden_edits(nodes) | _in_transforms(nodes)


def _in_transforms(nodes: Sequence[fx.Node]) -> Refusals:
    """The nodes that run under torch.func or forward-mode AD, whose tensors are wrappers."""
    refusals: Refusals = {}
    entered: list[UnsupportedError] = []
    for node in nodes:
        name = kinds.name_of(node)
        if name.endswith(("_increment_nesting", "enter_dual_level")):
            transform = name.strip("_").removesuffix("_increment_nesting")
            source = kinds.source_of(node)._replace(operator=transform)
            entered.append(UnsupportedError("ortgrad cannot follow torch.func", source))
        if entered:
            refusals[node] = entered[0]
        if entered and name.endswith(("_decrement_nesting", "exit_dual_level")):
            entered.pop()
    return refusals


def _around_hidden_edits(nodes: Sequence[fx.Node]) -> Refusals:
    """The nodes that use a tensor which is edited through `.data` after autograd has used it.

    Eager then differentiates with the new values, which a piece would not.
    """
    differentiated = {node for node in nodes if any(user.op == "output" for user in node.users)}
    for node in reversed(nodes):
        if not kinds.requires_grad(node):
            differentiated.discard(node)
        elif not differentiated.isdisjoint(node.users):
            differentiated.add(node)
    refusals: Refusals = {}
    for node in nodes:
        if kinds.name_of(node) != "_get_data_attr":
            continue
        (owner,) = node.all_input_nodes
        used = any(other in differentiated and other < node for other in (owner, *owner.users))
        if used and internals.versions(kinds.tensors_of(node)) != [0]:
            source = kinds.source_of(node)._replace(operator=".data")
            error = UnsupportedError("it edits a tensor that autograd has used", source)
            memory = set(map(internals.storage_id, kinds.tensors_of(owner)))
            refusals |= {other: error for other in nodes if memory & _storages(other)}
    return refusals


def _storages(node: fx.Node) -> set[int]:
    """The ids of the storages of the node's operands and results."""
    storages = set()
    for x in (x for other in (node, *node.all_input_nodes) for x in kinds.tensors_of(other)):
        with contextlib.suppress(RuntimeError):  # Sparse tensors and vmap's have no storage.
            storages.add(internals.storage_id(x))
    return storages
