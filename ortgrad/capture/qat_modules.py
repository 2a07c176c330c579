"""The modules of quantisation-aware training, in forms that Dynamo traces without a break.

PyTorch's versions keep their flags in tensors, branch on their statistics, and resize their
buffers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ortgrad.capture.assertions import checked
from ortgrad.torch_internals import aten

_SYMMETRIC = torch.per_tensor_symmetric, torch.per_channel_symmetric
_PER_CHANNEL = torch.per_channel_affine, torch.per_channel_symmetric


def setting(buffer: Tensor) -> Any:
    """Read a one-element buffer that seldom changes. Dynamo compiles a graph for each value."""
    return buffer.item()


def _store(module: Any, name: str, value: Tensor) -> None:
    """Write to a buffer. A graph cannot resize one, so a new shape replaces the buffer."""
    buffer = getattr(module, name)
    if buffer.shape == value.shape:
        buffer.copy_(value)
    else:
        setattr(module, name, value.to(buffer, copy=True))


def _are_unset(low: Tensor, high: Tensor) -> Tensor:
    return (low == math.inf) & (high == -math.inf)


def _averaged(self: Any, old: Tensor, new: Tensor) -> Tensor:
    return old + self.averaging_constant * (new - old)


def moving_average(_: Any, self: Any, x_orig: Tensor) -> Tensor:
    if x_orig.numel():
        extremes = torch.aminmax(x_orig.detach().to(self.min_val.dtype))
        first = _are_unset(self.min_val, self.max_val)
        for old, new in zip((self.min_val, self.max_val), extremes, strict=True):
            old.copy_(torch.where(first, new, _averaged(self, old, new)))
    return x_orig


def _observe_channels(self: Any, x: Tensor, averages: bool) -> Tensor:
    if x.numel():
        rows = x.detach().to(self.min_val.dtype).transpose(0, self.ch_axis).flatten(1)
        low, high = torch.aminmax(rows, dim=1)
        if self.min_val.numel() and self.max_val.numel():
            if averages:
                low, high = _averaged(self, self.min_val, low), _averaged(self, self.max_val, high)
            else:
                low, high = low.minimum(self.min_val), high.maximum(self.max_val)
        _store(self, "min_val", low)
        _store(self, "max_val", high)
    return x


def channel_extremes(_: Any, self: Any, x_orig: Tensor) -> Tensor:
    return _observe_channels(self, x_orig, averages=False)


def channel_averages(_: Any, self: Any, x_orig: Tensor) -> Tensor:
    return _observe_channels(self, x_orig, averages=True)


def calculate_qparams(
    original: Any, self: Any, min_val: Tensor, max_val: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the extremes in the graph, and pass them as vectors, which PyTorch's code can trace."""
    if not (min_val.numel() and max_val.numel()):
        return original(self, min_val, max_val)
    unset = _are_unset(min_val, max_val) & (min_val.dim() == 0)
    low, high = (torch.where(unset, 0, x) for x in torch.atleast_1d(min_val, max_val))
    low = checked(low, low > high, "AssertionError", "min should be less than max")
    scale, zero = original(self, low, high)
    return torch.where(unset, 1, scale), torch.where(unset, 0, zero)


def are_valid(original: Any, min_val: Tensor, max_val: Tensor) -> bool:
    """Replaces the check inside `calculate_qparams`, which has already checked the values."""
    return bool(min_val.numel() and max_val.numel()) or original(min_val, max_val)


def fake_quantize(_: Any, self: Any, X: Tensor) -> Tensor:
    observer = self.activation_post_process
    if setting(self.observer_enabled) == 1:
        observer(X.detach())
        scale, zero = self.calculate_qparams()
        _store(self, "scale", scale)
        _store(self, "zero_point", zero)
    if setting(self.fake_quant_enabled) != 1:
        return X
    levels = observer.quant_min, observer.quant_max
    if self.is_per_channel:
        quantize = torch.fake_quantize_per_channel_affine
        return quantize(X, self.scale, self.zero_point, self.ch_axis, *levels)
    return torch.fake_quantize_per_tensor_affine(X, self.scale, self.zero_point, *levels)


def fused_fake_quantize(original: Any, self: Any, X: Tensor) -> Tensor:
    observer = self.activation_post_process
    if self.is_per_channel and observer.min_val.numel() == 0:
        ones = self.scale.new_ones(X.shape[self.ch_axis])
        _store(observer, "min_val", ones * math.inf)
        _store(observer, "max_val", ones * -math.inf)
        _store(self, "scale", ones)
        _store(self, "zero_point", ones * 0)
    return original(self, X)


def learnable_fake_quantize(_: Any, self: Any, X: Tensor) -> Tensor:
    scale, zero = self.scale, self.zero_point
    if setting(self.static_enabled) == 1:
        self.activation_post_process(X.detach())
        qparams = self.activation_post_process.calculate_qparams()
        for old, new in zip((scale, zero), qparams, strict=True):
            old.data.copy_(new)
    else:
        scale.data.clamp_(min=setting(self.eps))
    if setting(self.fake_quant_enabled) != 1:
        return X
    if self.qscheme in _SYMMETRIC:
        zero.data.zero_()
    factor = 1 / math.sqrt(X.numel() * self.quant_max) if self.use_grad_scaling else 1.0
    settings = self.quant_min, self.quant_max, factor
    if self.qscheme in _PER_CHANNEL:
        return _BY_CHANNEL(X, scale, zero, self.ch_axis, *settings)
    return _BY_TENSOR(X, scale, zero, *settings)


_BY_TENSOR = aten._fake_quantize_learnable_per_tensor_affine
_BY_CHANNEL = aten._fake_quantize_learnable_per_channel_affine
_CALCULATE_QPARAMS = "UniformQuantizationObserverBase._calculate_qparams"
_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "MovingAverageMinMaxObserver.forward": moving_average,
    "PerChannelMinMaxObserver._forward": channel_extremes,
    "MovingAveragePerChannelMinMaxObserver.forward": channel_averages,
    _CALCULATE_QPARAMS: calculate_qparams,
    "FakeQuantize.forward": fake_quantize,
    "FusedMovingAvgObsFakeQuantize.forward": fused_fake_quantize,
    "_LearnableFakeQuantize.forward": learnable_fake_quantize,
}


def substitute(function: Any, caller: str) -> Callable[..., Any] | None:
    """A function's substitute, matched by name to avoid importing `torch.ao.quantization`."""
    if not str(getattr(function, "__module__", "")).startswith("torch.ao.quantization."):
        return None
    if function.__qualname__ == "check_min_max_valid" and caller == _CALCULATE_QPARAMS:
        return are_valid
    return _SUBSTITUTES.get(function.__qualname__)
