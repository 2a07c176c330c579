"""A check on a tensor's data that stays in the graph, where Python's `if` would break it."""

from __future__ import annotations

import builtins
from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("ortgrad::checked", mutates_args=())
def checked(x: Tensor, fault: Tensor, error: str, message: str) -> Tensor:
    """A copy of `x`. If any of `fault` is true, it raises the built-in error of that name."""
    if fault.any():
        raise getattr(builtins, error)(message)
    return x.clone()


@checked.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


checked.register_autograd(lambda _, dy: (dy, None, None, None))
