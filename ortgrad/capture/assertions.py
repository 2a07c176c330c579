"""A check on a tensor's data that stays in the graph, where an `if` would break the graph."""

from __future__ import annotations

import builtins
from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("ortgrad::checked", mutates_args=())
def checked(x: Tensor, fault: Tensor, error: str, message: str) -> Tensor:
    """Return a copy of `x`, or raise the built-in exception `error` if any of `fault` is true."""
    if fault.any():
        raise getattr(builtins, error)(message)
    return x.clone()


@checked.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


checked.register_autograd(lambda _, dy: (dy, None, None, None))
