"""The fallback for a backward graph that fails: rerun and differentiate the program in PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ortgrad.engine.derivation import Mask
from ortgrad.engine.gradient_groups import Gradients


class Replay(Protocol):
    """A way to run one call of a program again in PyTorch."""

    def fall_back(self, reason: str) -> None:
        """Warn, or raise if falling back to PyTorch is not allowed."""

    def outputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """The program's outputs. Their shapes may differ, but not the order of their elements."""


def replayed_gradients(
    replay: Replay, inputs: Sequence[Tensor], used_outputs: Mask, cotangents: Sequence[Tensor]
) -> Gradients:
    """Each input's gradient from PyTorch's autograd, given the cotangents of the used outputs."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each input gets its own autograd node, so that no gradient flows from one into another.
        views = [x.view_as(x) if x.requires_grad else x for x in inputs]
        outputs = itertools.compress(replay.outputs(views), used_outputs)
        pairs = [
            (y.reshape(dy.shape), dy)
            for y, dy in zip(outputs, cotangents, strict=True)
            if y is not None and y.requires_grad
        ]
    xs = [x for x in views if x.requires_grad]
    ys, dys = zip(*pairs, strict=True) if pairs else ((), ())
    dxs = iter(torch.autograd.grad(ys, xs, dys, allow_unused=True, create_graph=create_graph))
    return [next(dxs) if x.requires_grad else None for x in views]
