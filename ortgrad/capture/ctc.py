"""Capturing `ctc_loss`. PyTorch's own tracing reads the lengths, and so breaks the graph."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ortgrad import dynamo_internals as dynamo
from ortgrad import torch_internals as internals

_OVERLOADS = torch.ops.aten.ctc_loss.Tensor, torch.ops.aten.ctc_loss.IntList
_LENGTHS = {2: "input_lengths", 3: "target_lengths"}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def trace_ctc_loss(undo: contextlib.ExitStack) -> None:
    """Make `ctc_loss` on fake tensors run `_loss_like`, until `undo` closes."""
    for func in _OVERLOADS:
        undo.enter_context(internals.composite_for_fakes(func, _loss_like))


def _loss_like(
    x: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    """A result with the loss's shape and type. If this raises, eager runs and reports the error."""
    batch = x.shape[1] if x.dim() == 3 else 1
    tensors = [t for t in (input_lengths, target_lengths) if isinstance(t, Tensor)]
    counts = [
        math.prod(t.shape) if isinstance(t, Tensor) else len(t)
        for t in (input_lengths, target_lengths)
    ]
    fits = (
        x.dim() in (2, 3)
        and x.dtype in (torch.float32, torch.float64)
        and 0 <= blank < x.shape[-1]
        and (targets.dim() == 1 or (targets.dim() == 2 and targets.shape[0] == batch))
        and all(count == batch for count in counts)
        and all(t.dtype in _INTEGERS for t in tensors)
    )
    if not fits:
        raise RuntimeError("the arguments of ctc_loss do not fit each other")
    # Like the real loss, this propagates `requires_grad` and saves its operands.
    link = (x * x).sum() * targets.to(x.device).sum().to(x.dtype)
    return link + x.new_empty([batch] if reduction == 0 and x.dim() == 3 else [])


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Turn lists of lengths into tensors, or Dynamo would specialize on each length."""
    if function.value is functional.ctc_loss or function.value is torch.ctc_loss:
        args, kwargs = list(args), dict(kwargs)
        places = [(args, i) if i < len(args) else (kwargs, name) for i, name in _LENGTHS.items()]
        sequences = [
            container[key] for container, key in places if container is args or key in kwargs
        ]
        if len(sequences) == 2 and all(
            x.python_type() in (tuple, list, torch.Size) for x in sequences
        ):
            for container, key in places:
                lengths = dynamo.with_varying_integers(tx, container[key])
                container[key] = dynamo.call_instead(tx, _as_tensor, [lengths], {})
    return original(function, tx, args, kwargs)


def _as_tensor(lengths: Any) -> Tensor:
    return torch.tensor(lengths, device="cpu")
