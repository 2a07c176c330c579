"""Packed sequences, in a form that Dynamo can trace without a break.

Their sizes depend on the lengths. So PyTorch's own functions pack and pad the row indices, which
also gives eager's errors, and the graph gathers the data by those indices.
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
    """The fields of a PackedSequence of row indices. The last two are empty if already sorted."""
    indices = torch.arange(shape[0] * shape[1], device="cpu").view(shape)
    rows, sizes, *orders = rnn.pack_padded_sequence(indices, lengths, batch_first, enforce_sorted)
    sorted_indices, unsorted_indices = (
        rows.new_empty(0) if order is None else order for order in orders
    )
    return rows, sizes, sorted_indices, unsorted_indices


@rows_to_pack.register_fake
def _(lengths: Tensor, shape: list[int], batch_first: bool, enforce_sorted: bool) -> Any:
    ordered = 0 if enforce_sorted else shape[not batch_first]
    sizes = _unknown_size(), _unknown_size(), ordered, ordered
    return tuple(torch.empty(size, dtype=torch.int64, device="cpu") for size in sizes)


@torch.library.custom_op("ortgrad::rows_to_pad", mutates_args=())
def rows_to_pad(
    sizes: Tensor, order: Tensor | None, count: int, batch_first: bool, total_length: int | None
) -> tuple[Tensor, Tensor]:
    """The packed row for each padded position, or -1 for padding, and the lengths."""
    indices = rnn.PackedSequence(torch.arange(count, device="cpu"), sizes, None, order)
    rows, lengths = rnn.pad_packed_sequence(indices, batch_first, -1, total_length)
    return rows.contiguous(), lengths


@rows_to_pad.register_fake
def _(
    sizes: Tensor, order: Tensor | None, count: int, batch_first: bool, total_length: int | None
) -> Any:
    batch = _unknown_size() if order is None else order.shape[0]
    steps = sizes.shape[0] if total_length is None else total_length
    shape = (batch, steps) if batch_first else (steps, batch)
    return sizes.new_empty(shape), sizes.new_empty(batch)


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
    """A recurrent layer's `forward`. PyTorch's compares sizes with a number read from a tensor."""
    self._update_flat_weights()
    data, sizes, sorted_indices, unsorted_indices = input
    batch: Any = sizes[0].item() if sorted_indices is None else sorted_indices.shape[0]
    count, is_lstm = self.num_layers * (1 + self.bidirectional), self.mode == "LSTM"
    widths = [self.proj_size or self.hidden_size, self.hidden_size][: 1 + is_lstm]
    if hx is None:
        states = [data.new_zeros(count, batch, width) for width in widths]
    else:
        states = list(hx if is_lstm else [hx])
        states = [_reordered(state, sorted_indices) for state in states]
    self.check_input(data, sizes)
    for state, width in zip(states, widths, strict=True):
        if (state.dim(), state.shape[0], state.shape[-1]) != (3, count, width):
            raise RuntimeError(_WRONG_SIZE)
        internals.assert_in_graph(state.shape[1] == batch, lambda: _WRONG_SIZE)
    settings = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
    y, *ends = getattr(torch, _FUNCTIONS[self.mode])(
        data, sizes, states if is_lstm else states[0], self._flat_weights, *settings
    )
    ends = [_reordered(end, unsorted_indices) for end in ends]
    output = rnn.PackedSequence(y, sizes, sorted_indices, unsorted_indices)
    return output, tuple(ends) if is_lstm else ends[0]


def _reordered(state: Tensor, indices: Tensor | None) -> Tensor:
    return state if indices is None else state.index_select(1, indices)


_TRACEABLE: dict[Any, Callable[..., Any]] = {
    rnn.pack_padded_sequence: pack_padded_sequence,
    rnn.pad_packed_sequence: pad_packed_sequence,
}


def call_skipped(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    for theirs, ours in _TRACEABLE.items():
        if function.value is theirs and dynamo.is_on_cpu([args, kwargs]):
            return dynamo.call_instead(tx, ours, args, kwargs)
    return original(function, tx, args, kwargs)


def call_layer(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.fn in _FORWARDS:
        arguments = [*function.self_args(), *args]
        x = arguments[1] if len(arguments) > 1 else kwargs.get("input")
        if x is not None and x.python_type() is rnn.PackedSequence and dynamo.is_on_cpu(x):
            return dynamo.call_instead(tx, forward, arguments, kwargs)
    return original(function, tx, args, kwargs)
