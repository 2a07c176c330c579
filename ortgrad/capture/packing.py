"""Packed sequences, in a form that Dynamo can trace without a break.

Their sizes depend on the lengths. So PyTorch's own functions pack and pad the rows' numbers, which
also gives eager's errors, and the graph moves the data by those numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from ortgrad import dynamo_internals as dynamo
from ortgrad import torch_internals as internals

_FUNCTIONS = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "rnn_tanh", "RNN_RELU": "rnn_relu"}
_FORWARDS = nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward
_WRONG_SIZE = "the hidden state has the wrong size"


@torch.library.custom_op("ortgrad::rows_to_pack", mutates_args=())
def rows_to_pack(
    lengths: Tensor, shape: list[int], batch_first: bool, enforce_sorted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A PackedSequence of the rows' numbers. Its orders are empty if nothing was sorted."""
    numbers = torch.arange(shape[0] * shape[1], device="cpu").view(shape)
    rows, sizes, *orders = rnn.pack_padded_sequence(numbers, lengths, batch_first, enforce_sorted)
    forth, back = (rows.new_empty(0) if order is None else order for order in orders)
    return rows, sizes, forth, back


@rows_to_pack.register_fake
def _(lengths: Tensor, shape: list[int], batch_first: bool, enforce_sorted: bool) -> Any:
    ordered = 0 if enforce_sorted else shape[not batch_first]
    sizes = _unknown_size(), _unknown_size(), ordered, ordered
    return tuple(torch.empty(size, dtype=torch.int64, device="cpu") for size in sizes)


@torch.library.custom_op("ortgrad::rows_to_pad", mutates_args=())
def rows_to_pad(
    sizes: Tensor, order: Tensor | None, count: int, batch_first: bool, total_length: int | None
) -> tuple[Tensor, Tensor]:
    """The number of the row at each place, or -1, and the lengths."""
    numbers = rnn.PackedSequence(torch.arange(count, device="cpu"), sizes, None, order)
    rows, lengths = rnn.pad_packed_sequence(numbers, batch_first, -1, total_length)
    return rows.contiguous(), lengths


@rows_to_pad.register_fake
def _(
    sizes: Tensor, order: Tensor | None, count: int, batch_first: bool, total_length: int | None
) -> Any:
    batch = _unknown_size() if order is None else order.shape[0]
    steps = sizes.shape[0] if total_length is None else total_length
    return sizes.new_empty((batch, steps) if batch_first else (steps, batch)), sizes.new_empty(
        batch
    )


def _unknown_size() -> Any:
    return torch.library.get_ctx().new_dynamic_size(min=1)


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> rnn.PackedSequence:
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    rows, sizes, *orders = torch.ops.ortgrad.rows_to_pack(
        lengths, input.shape[:2], batch_first, enforce_sorted
    )
    data = input.flatten(0, 1).index_select(0, rows)
    return rnn.PackedSequence(data, sizes, *(() if enforce_sorted else orders))


def pad_packed_sequence(
    sequence: rnn.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    data, sizes, _, order = sequence
    rows, lengths = torch.ops.ortgrad.rows_to_pad(
        sizes, order, data.shape[0], batch_first, total_length
    )
    padded = data.index_select(0, rows.flatten().clamp(min=0)).view(*rows.shape, *data.shape[1:])
    ended = (rows < 0).view(*rows.shape, *[1] * (data.dim() - 1))
    return padded.masked_fill(ended, padding_value), lengths


def forward(self: Any, input: rnn.PackedSequence, hx: Any = None) -> Any:
    """A layer's own `forward` compares sizes with a number that it reads from a tensor."""
    self._update_flat_weights()
    data, sizes, forth, back = input
    batch: Any = sizes[0].item() if forth is None else forth.shape[0]
    count, is_lstm = self.num_layers * (1 + self.bidirectional), self.mode == "LSTM"
    widths = [self.proj_size or self.hidden_size, self.hidden_size][: 1 + is_lstm]
    if hx is None:
        states = [data.new_zeros(count, batch, width) for width in widths]
    else:
        states = list(hx if is_lstm else [hx])
        states = [s if forth is None else s.index_select(1, forth) for s in states]
    self.check_input(data, sizes)
    for state, width in zip(states, widths, strict=True):
        if (state.dim(), state.shape[0], state.shape[-1]) != (3, count, width):
            raise RuntimeError(_WRONG_SIZE)
        internals.assert_in_graph(state.shape[1] == batch, lambda: _WRONG_SIZE)
    settings = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
    y, *ends = getattr(torch, _FUNCTIONS[self.mode])(
        data, sizes, states if is_lstm else states[0], self._flat_weights, *settings
    )
    ends = [end if back is None else end.index_select(1, back) for end in ends]
    return rnn.PackedSequence(y, sizes, forth, back), tuple(ends) if is_lstm else ends[0]


_TRACEABLE: dict[Any, Callable[..., Any]] = {
    rnn.pack_padded_sequence: pack_padded_sequence,
    rnn.pad_packed_sequence: pad_packed_sequence,
}


def call_skipped(stock: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    for theirs, ours in _TRACEABLE.items():
        if function.value is theirs and dynamo.is_on_cpu([args, kwargs]):
            return dynamo.call_instead(tx, ours, args, kwargs)
    return stock(function, tx, args, kwargs)


def call_layer(stock: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.fn in _FORWARDS:
        given = [*function.self_args(), *args]
        x = given[1] if len(given) > 1 else kwargs.get("input")
        if x is not None and x.python_type() is rnn.PackedSequence and dynamo.is_on_cpu(x):
            return dynamo.call_instead(tx, forward, given, kwargs)
    return stock(function, tx, args, kwargs)
