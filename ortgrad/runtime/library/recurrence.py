"""Stacks of LSTM, GRU and RNN layers in cuDNN."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ortgrad.runtime.library.results import Tensors, by_autograd, copy_results
from ortgrad.torch_internals import aten

_MODES = {"RNN Relu": 0, "RNN Tanh": 1, "LSTM": 2, "GRU": 3}  # cuDNN's numbers.
_EAGER = {"RNN Relu": aten.rnn_relu, "RNN Tanh": aten.rnn_tanh, "LSTM": aten.lstm, "GRU": aten.gru}


class _Stack(NamedTuple):
    kind: str
    layers: int
    bidirectional: bool
    each: int  # How many weights one direction of a layer has.
    hidden: int
    projected: int

    @classmethod
    def of(cls, kind: str, directions: int, h: Tensor, c: Tensor | None, count: int) -> _Stack:
        each, hidden = count // len(h), (h if c is None else c).shape[2]
        return cls(kind, len(h) // directions, directions == 2, each, hidden, each % 2 * h.shape[2])

    @property
    def cell(self) -> tuple[Any, ...]:
        """The arguments that cuDNN's operators share. The batch is never first."""
        return _MODES[self.kind], self.hidden, self.projected, self.layers, False

    def in_eager(self, x: Tensor, h: Tensor, c: Tensor | None, *weights: Tensor) -> Any:
        settings = self.each > 3, self.layers, 0.0, True, self.bidirectional, False
        return _EAGER[self.kind].input(x, h if c is None else [h, c], weights, *settings)


def forward(
    x: Tensor, h: Tensor, c: Tensor | None, *weights: Tensor, out: Any, kind: str, directions: int
) -> None:
    """`out` has the results, the last states and a function to allocate cuDNN's reserve space."""
    stack, (*targets, allocate) = _Stack.of(kind, directions, h, c, len(weights)), out
    if torch.backends.cudnn.enabled and x.numel():
        given = x, weights, stack.each, _flattened(stack, weights), h, c
        settings: Any = 0.0, allocate is not None, stack.bidirectional, [], None
        *results, reserve, _ = aten._cudnn_rnn.default(*given, *stack.cell, *settings)
    else:
        results = [*stack.in_eager(x, h, c, *weights), None][:3]
        reserve = x.new_empty(0, dtype=torch.uint8)
    copy_results([*targets, allocate and allocate(len(reserve))], [*results, reserve])


def backward(
    y: Tensor, reserve: Tensor, *operands: Any, out: Tensors, kind: str, directions: int
) -> None:
    """Take three cotangents and then the operands of `forward`, and write their gradients."""
    cotangents, (x, h, c, *weights) = operands[:3], operands[3:]
    stack = _Stack.of(kind, directions, h, c, len(weights))
    if not len(reserve):  # cuDNN was off during the forward pass.
        by_autograd(stack.in_eager, operands[3:], cotangents, out)
        return
    given = x, weights, stack.each, _flattened(stack, weights), h, c, y, *cotangents
    wanted = [*(d is not None for d in out[:3]), any(d is not None for d in out[3:])]
    # cuDNN writes to the reserve, which a second backward pass would need unchanged.
    settings: Any = 0.0, True, stack.bidirectional, [], None, reserve.clone(), wanted
    *first, rest = aten._cudnn_rnn_backward.default(*given, *stack.cell, *settings)
    copy_results(out, [*first, *(rest or [None] * len(weights))])


def _flattened(stack: _Stack, weights: Sequence[Tensor]) -> Tensor:
    """The weights in one vector, as cuDNN wants them. Biases that the layer lacks are zeros."""
    first = weights[0]
    length, starts = _places(stack, tuple(w.shape for w in weights), first.dtype, first.device)
    is_filled = length == sum(map(Tensor.numel, weights))
    flat = first.new_empty(length) if is_filled else first.new_zeros(length)
    pairs = zip(weights, starts, strict=True)
    copy_results([flat.as_strided(w.shape, w.stride(), start) for w, start in pairs], weights)
    return flat


@functools.lru_cache(256)
def _places(
    stack: _Stack, shapes: tuple[torch.Size, ...], dtype: torch.dtype, device: torch.device
) -> tuple[int, list[int]]:
    """The vector's length and where each weight starts, which only cuDNN knows."""
    weights = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    given = weights, stack.each, shapes[0][1], *stack.cell, stack.bidirectional
    flat = aten._cudnn_rnn_flatten_weight.default(*given)
    return flat.numel(), [int(w.storage_offset()) for w in weights]
