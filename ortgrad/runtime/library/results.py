"""Helpers for library calls: copying results out, and computing gradients with autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ortgrad import torch_internals as internals

Tensors = Sequence[Tensor | None]
_WORDS = (torch.int32, torch.int16, torch.uint8)


def copy_results(out: Tensors, results: Tensors) -> None:
    """Copy results into the outputs that are wanted, in one launch if their layouts agree."""
    pairs = [(y, x) for y, x in zip(out, results, strict=True) if y is not None and x is not None]
    assert all(y.shape == x.shape for y, x in pairs)
    pairs = [(y, x) for y, x in pairs if y.numel()]
    if len({y.dtype for y, _ in pairs}) > 1 and all(map(_can_be_words, pairs)):
        # One launch takes only tensors of one type.
        word = next(w for w in _WORDS if not any(y.nbytes % w.itemsize for y, _ in pairs))
        pairs = [(y.view(-1).view(word), x.view(-1).view(word)) for y, x in pairs]
    if len(pairs) == 1:
        pairs[0][0].copy_(pairs[0][1])
    elif pairs:
        internals.copy_all(*zip(*pairs, strict=True))


def _can_be_words(pair: tuple[Tensor, Tensor]) -> bool:
    alike = pair[0].dtype == pair[1].dtype
    return alike and all(x.is_contiguous() and not x.storage_offset() % 4 for x in pair)


def by_autograd(
    function: Callable[..., Sequence[Tensor]], operands: Tensors, cotangents: Tensors, out: Tensors
) -> None:
    """Compute `function` again, for the gradients of those operands that have an output."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        # The user's hooks, such as a checkpoint's, must not see what this saves.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        pairs = zip(operands, out, strict=True)
        given = [x if x is None or y is None else x.detach().requires_grad_() for x, y in pairs]
        seeds = zip(function(*given), cotangents, strict=False)
        ys, dys = zip(*((y, dy) for y, dy in seeds if dy is not None), strict=True)
        wanted = [x for x in given if x is not None and x.requires_grad]
        found = torch.autograd.grad(ys, wanted, dys, materialize_grads=True)
    copy_results([y for y in out if y is not None], found)
