"""Custom autograd Functions and tensor hooks. Their backward code is run, and never traced.

A trace would freeze the Python values of the forward pass, and could not be differentiated again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.hooks import RemovableHandle

from ortgrad import dynamo_internals as dynamo
from ortgrad import torch_internals as internals

_FUNCTION = "a custom autograd.Function is Python code"


def apply_function(original: Callable[..., Any], function: Any, tx: Any, *arguments: Any) -> Any:
    """Trace a custom Function's forward only where nothing can ask for a derivative."""
    records = torch.is_grad_enabled()
    if dynamo.in_transform() or (records and dynamo.requires_grad(arguments)):
        dynamo.break_graph(_FUNCTION)
    dynamo.guard_forward_mode()
    if records:
        dynamo.set_grad_enabled(tx, False)
    result = original(function, tx, *arguments)
    if records:
        dynamo.set_grad_enabled(tx, True)
    if dynamo.requires_grad(result):  # Eager would have detached it.
        dynamo.break_graph(_FUNCTION)
    return result


def defer_hook(original: Any, tensor: Any, tx: Any, method: str, hook: Any) -> Any:
    """Register a placeholder hook in the graph. The real hook is bound after the graph runs."""
    if dynamo.in_transform() or dynamo.in_subgraph(tx):
        dynamo.break_graph("a tensor hook inside a checkpoint or a transform")
    return dynamo.defer_hook(tx, tensor, register_hook, method, hook)


def write_hooks(original: Any, effects: Any, code: Any) -> None:
    dynamo.write_hooks(effects, code, bind)


def check_order(node: fx.Node) -> None:
    """Break the graph before a backward pass that would run while its hooks are still unbound."""
    if node.target is torch.autograd.grad and any(
        other.target is register_hook for other in node.graph.nodes
    ):
        dynamo.break_graph("a backward pass after a tensor hook")


def register_hook(tensor: Tensor, method: str) -> Tensor:
    """Register a placeholder hook, and return a token for `bind`. A graph returns only tensors."""
    hooks: list[Callable[..., Any]] = []
    handle = getattr(tensor, method)(lambda x: hooks[0](x) if hooks else None)
    token = torch.empty(0, device="cpu")
    # A hook that forward removes again is never bound.
    vars(token)["place"] = hooks, handle, weakref.finalize(token, handle.remove)
    return token


def bind(token: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    """Make the token's placeholder call `hook`, and return its handle."""
    hooks, handle, removal = vars(token)["place"]
    removal.detach()
    hooks.append(hook)
    return handle


internals.never_capture(bind)


def is_traced(node: fx.Node) -> bool:
    """Whether the node holds a trace of backward code, as Dynamo makes without our corrections."""
    name = getattr(node.target, "__name__", "")
    return node.target is not register_hook and name in ("autograd_function_apply", "register_hook")
