"""Users' backward code is run, and never traced.

A trace would keep the Python values of the forward pass, and has no derivative of its own.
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


def apply_function(stock: Callable[..., Any], function: Any, tx: Any, *arguments: Any) -> Any:
    """Trace a custom Function's forward only where nothing can ask for a derivative."""
    records = torch.is_grad_enabled()
    if dynamo.in_transform() or (records and dynamo.requires_grad(arguments)):
        dynamo.break_graph(_FUNCTION)
    dynamo.guard_forward_mode()
    if records:
        dynamo.set_grad_enabled(tx, False)
    result = stock(function, tx, *arguments)
    if records:
        dynamo.set_grad_enabled(tx, True)
    if dynamo.requires_grad(result):  # Eager would have detached it.
        dynamo.break_graph(_FUNCTION)
    return result


def defer_hook(stock: Any, tensor: Any, tx: Any, method: str, hook: Any) -> Any:
    """The graph marks the hook's place, and Python gives it the real hook when the graph ends."""
    if dynamo.in_transform() or dynamo.in_subgraph(tx):
        dynamo.break_graph("a tensor hook inside a checkpoint or a transform")
    return dynamo.defer_hook(tx, tensor, register_hook, method, hook)


def write_hooks(stock: Any, effects: Any, code: Any) -> None:
    dynamo.write_hooks(effects, code, bind)


def check_order(node: fx.Node) -> None:
    """A backward pass inside the graph would come before the graph's hooks are bound."""
    if node.target is torch.autograd.grad and any(
        other.target is register_hook for other in node.graph.nodes
    ):
        dynamo.break_graph("a backward pass after a tensor hook")


def register_hook(tensor: Tensor, method: str) -> Tensor:
    """Returns a token for `bind`. It is a tensor because a graph returns nothing else."""
    hooks: list[Callable[..., Any]] = []
    handle = getattr(tensor, method)(lambda x: hooks[0](x) if hooks else None)
    token = torch.empty(0, device="cpu")
    # A hook that forward removes again is never bound.
    vars(token)["place"] = hooks, handle, weakref.finalize(token, handle.remove)
    return token


def bind(token: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    hooks, handle, removal = vars(token)["place"]
    removal.detach()
    hooks.append(hook)
    return handle


internals.never_capture(bind)


def is_traced(node: fx.Node) -> bool:
    """Whether the node holds a trace of backward code, as Dynamo makes when left to itself."""
    name = getattr(node.target, "__name__", "")
    return node.target is not register_hook and name in ("autograd_function_apply", "register_hook")
