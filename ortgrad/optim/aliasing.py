"""Finding tensors that share memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from torch import Tensor


def overlapping(tensors: Mapping[str, Tensor]) -> tuple[str, str] | None:
    """The names of two tensors whose memory overlaps, if there are any."""
    spans = sorted((str(t.device), *_span(t), name) for name, t in tensors.items() if t.numel())
    for first, second in itertools.pairwise(spans):
        if first[0] == second[0] and second[1] < first[2]:
            return first[3], second[3]
    return None


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
