"""The types that a recurrent layer returns under autocast."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ortgrad.capture.modes import Modes


def result_types(
    func: Any, x: Tensor, hx: Any, weights: Sequence[Tensor], *flags: Any
) -> list[torch.dtype]:
    """Found by running eager on a small copy: they depend on whether cuDNN or oneDNN takes it."""
    biased, layers, _, train, bidirectional, _ = flags
    states, modes = hx if isinstance(hx, list | tuple) else [hx], Modes.current()
    shapes = [[2, 1, int(weights[0].shape[1])], *([len(s), 1, int(s.shape[2])] for s in states)]
    shapes += [list(map(int, weight.shape)) for weight in weights]
    kinds = [(t.dtype, t.device) for t in (x, *states, *weights)]

    def run() -> list[torch.dtype]:
        modes.apply()
        steps, *rest = (
            torch.zeros(shape, dtype=dtype, device=device)
            for shape, (dtype, device) in zip(shapes, kinds, strict=True)
        )
        first = rest[: len(states)] if states is hx else rest[0]
        settings = biased, layers, 0.0, train, bidirectional, False
        return [y.dtype for y in func(steps, first, rest[len(states) :], *settings)]

    # A new thread has none of the dispatch modes and fake tensors of the capture under way.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
