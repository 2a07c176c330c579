"""Eager's result types under autocast, where PyTorch's tracing would give others."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortgrad.capture.modes import Modes, outside_capture

aten = torch.ops.aten
_LAYERS = aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu
RECURRENT, PACKED = [packet.input for packet in _LAYERS], [packet.data for packet in _LAYERS]
# CUDA's autocast runs these in float32. Its rule is on the overload that they call in eager.
UPSAMPLING = [
    getattr(aten, name).vec
    for name in (
        *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"),
        *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
        *(f"_upsample_{kind}_aa" for kind in ("bilinear2d", "bicubic2d")),
    )
    if hasattr(aten, name)
]


def upsampled(original: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
    """Call an upsampling operator, in float32 if CUDA's autocast would."""
    widens = x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype.itemsize == 2
    return original(x.float() if widens and x.is_floating_point() else x, *rest)


def result_types(
    func: Any, x: Tensor, hx: Any, weights: Sequence[Tensor], *flags: Any
) -> list[torch.dtype]:
    """A recurrent layer's result types under autocast.

    They depend on whether cuDNN or oneDNN takes the layer, so eager is run on a small copy.
    """
    biased, layers, _, train, bidirectional, _ = flags
    states, modes = hx if isinstance(hx, list | tuple) else [hx], Modes.current()
    shapes = [[2, 2, int(weights[0].shape[1])], *([len(s), 2, int(s.shape[2])] for s in states)]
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
        if func in PACKED:  # The second step has fewer rows, or it would run as a plain batch.
            packed = steps.new_zeros(3, steps.shape[2]), torch.tensor([2, 1], device="cpu"), first
            return [y.dtype for y in func(*packed, rest[len(states) :], *settings[:-1])]
        return [y.dtype for y in func(steps, first, rest[len(states) :], *settings)]

    with warnings.catch_warnings(action="ignore"):
        return outside_capture(run)
