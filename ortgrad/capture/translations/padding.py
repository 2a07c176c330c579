"""Constant, reflection, replication and circular padding."""

from __future__ import annotations

import functools
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.sizes import Size, maximum
from ortgrad.graph.values import rank
from ortgrad.graph.windows import pad_or_crop


@translation(aten.constant_pad_nd.default)
def constant_pad(op: Translator, x: Value, pads: list[Size], fill: Any) -> Value:
    axes = [rank(x) - 1 - i for i in range(len(pads) // 2)]
    return op.Pad(x, [*pads[::2], *pads[1::2]], op.cast_like(fill, x), axes) if pads else x


def _pad(mode: str, op: Translator, x: Value, pads: list[Size]) -> Value:
    """With negative pads, PyTorch crops after padding and ONNX before, so crop separately."""
    before, after = pads[-2::-2], pads[::-2]
    axes = list(range(rank(x) - len(before), rank(x)))
    y = op.Pad(x, [maximum(pad, 0) for pad in (*before, *after)], None, axes, mode=mode)
    if all(isinstance(pad, int) and pad >= 0 for pad in pads):
        return y
    return pad_or_crop(op, y, [maximum(-pad, 0) for pad in before], op.result_sizes[axes[0] :])


for _count in (1, 2, 3):
    for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
        translation(getattr(aten, f"{_name}_pad{_count}d"))(functools.partial(_pad, _mode))


@decomposition(aten._pad_circular.default)
def circular_pad(x: Tensor, pads: list[int]) -> Any:
    """PyTorch's decomposition edits slices in place, so it is slow and used only to crop."""
    if any(pad < 0 for pad in pads) or x.dim() - len(pads) // 2 not in (1, 2):
        return NotImplemented
    for i, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        axis, size = -1 - i, x.shape[-1 - i]
        x = torch.cat([x.narrow(axis, size - before, before), x, x.narrow(axis, 0, after)], axis)
    return x
