"""LSTM, GRU and RNN, translated a layer at a time.

PyTorch decomposes the cell modules itself, except for the fused cells that it uses on a GPU.
"""

from __future__ import annotations

import functools
from typing import Any

from onnx_ir import DataType, Shape, Value
from torch import Tensor

from ortgrad.capture.library_calls import Family, is_offered
from ortgrad.capture.translations.random import apply_dropout
from ortgrad.capture.translations.sequence_batches import Batch, PackedBatch
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import expand, operator
from ortgrad.graph.inference import unknown
from ortgrad.graph.values import dtype, rank
from ortgrad.graph.windows import pad_or_crop, with_shape
from ortgrad.ops.norms import widen
from ortgrad.ops.recurrent import gru_steps, lstm_steps, rnn_steps

# PyTorch's index for each gate, in ONNX's order of gates.
_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}


def recurrent(kind: str, op: Translator, x: Value, *arguments: Any) -> list[Value]:
    *stack, batch_first = arguments
    order = [1, 0, 2] if batch_first else [0, 1, 2]
    shape, result = tuple(op.result.shape[i] for i in order), op.result
    one_type = all(layout.dtype == result.dtype for layout in op.results)
    if one_type and is_offered(Family.RECURRENCE, result.dtype, result.device):
        y, *ends = _in_cudnn(kind, op, op.Transpose(x, perm=order), shape, *stack)
    else:
        x = op.Transpose(*op.promote(x), perm=order)
        y, *ends = _stack(kind, op, x, Batch(op, *op.sizes(x)[:2]), shape, *stack)
    return [op.Transpose(y, perm=order), *ends]


def _in_cudnn(
    kind: str,
    op: Translator,
    x: Value,
    shape: tuple[Any, ...],
    initial: Value | list[Value],
    parameters: list[Value],
    _biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Value]:
    """One node for all the layers, or with dropout one per layer, so that we draw the masks."""
    states = initial if isinstance(initial, list) else [initial]
    states, weights = ([op.cast(v, op.result_dtype) for v in vs] for vs in (states, parameters))
    calls, directions = layers if train and dropout else 1, 1 + bidirectional
    per_call, rows, finals = len(weights) // calls, layers * directions // calls, []
    for i in range(calls):
        x = apply_dropout(op, widen(op, x), dropout, shape) if i else x
        layer_states = [
            pad_or_crop(op, s, [i * rows, 0, 0], [rows, *op.sizes(s)[1:]]) for s in states
        ]
        operands = (
            op.cast(x, op.result_dtype),
            layer_states,
            weights[i * per_call : (i + 1) * per_call],
        )
        x, *last = recurrent_layers(op, kind, *operands, directions)
        finals.append(last)
    return [x, *(op.Concat(*parts, axis=0) for parts in zip(*finals, strict=True))]


def recurrent_layers(
    op: Builder, kind: str, x: Value, states: list[Value], weights: list[Value], directions: int
) -> list[Value]:
    """Emit a RecurrentSteps node. Return the last layer's outputs, then each final state."""
    h, c = [*states, None][:2]
    *results, reserve = recurrent_steps(op, x, h, c, *weights, kind=kind, directions=directions)
    reserve.shape = Shape([unknown()])
    return results[: 1 + len(states)]


@operator
def recurrent_steps(
    op: Builder, x: Value, h: Value, c: Value | None, *weights: Value, kind: str, directions: int
) -> list[Value]:
    """A stack of layers as cuDNN runs it: the outputs, both final states, and the reserve space."""
    count, y, finals = op.size(h, 0), widen(op, x), []
    assert isinstance(count, int)
    per_group, batch = len(weights) // count, Batch(op, *op.sizes(x)[:2])
    groups = [
        [widen(op, w) for w in weights[i : i + per_group]]
        for i in range(0, len(weights), per_group)
    ]
    for start in range(0, count, directions):
        states = (widen(op, s) for s in (h, c) if s is not None)
        layer_states = [
            pad_or_crop(op, s, [start, 0, 0], [directions, *op.sizes(s)[1:]]) for s in states
        ]
        y, *last = _layer_in_steps(
            batch, kind, op, y, layer_states, groups[start : start + directions]
        )
        finals.append(last)
    y = with_shape(y, [*op.sizes(x)[:2], directions * op.size(h, 2)])
    ends = [op.Concat(*parts, axis=0) for parts in zip(*finals, strict=True)]
    results = (op.cast_like(v, x) for v in (y, op.like(ends[0], h), op.like(ends[-1], c or h)))
    return [*results, op.full([0], 0, DataType.UINT8)]


def packed(kind: str, op: Translator, x: Value, sizes: Value, *stack: Any) -> list[Value]:
    first = stack[0][0] if kind == "LSTM" else stack[0]
    batch = PackedBatch(op, sizes, op.size(first, 1), op.size(x, 0), unbounded=kind == "RNN Relu")
    return _stack(kind, op, op.promote(x)[0], batch, op.result.shape, *stack)


def _stack(
    kind: str,
    op: Translator,
    x: Value,
    batch: Batch,
    shape: tuple[Any, ...],
    initial: Value | list[Value],
    parameters: list[Value],
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Value]:
    """All the layers, without cuDNN. `shape` is the PyTorch shape of each layer's output."""
    parameters = op.promote(*parameters)
    states = op.promote(*(initial if isinstance(initial, list) else [initial]))
    directions = 1 + bidirectional
    per_group = len(parameters) // (layers * directions)
    groups = [parameters[i : i + per_group] for i in range(0, len(parameters), per_group)]
    # ONNX's operators have no projection, and do not return the gates that a gradient needs.
    in_steps = op.needs_grad or per_group > 2 + 2 * biased or isinstance(batch, PackedBatch)
    run = functools.partial(_layer_in_steps, batch) if in_steps else _stock_layer
    finals = []
    for start in range(0, len(groups), directions):
        if start and train and dropout:
            x = apply_dropout(op, x, dropout, shape)
        layer_states = [op.Slice(state, [start], [start + directions], [0]) for state in states]
        layer_states = [
            with_shape(state, [directions, batch.size, op.size(state, 2)]) for state in layer_states
        ]
        x, *last = run(kind, op, x, layer_states, groups[start : start + directions])
        finals.append(last)
    return [x, *(op.Concat(*parts, axis=0) for parts in zip(*finals, strict=True))]


def _stock_layer(
    kind: str, op: Translator, x: Value, states: list[Value], groups: list[list[Value]]
) -> list[Value]:
    """One layer as ONNX's own operator. `groups` holds each direction's parameters."""
    op_type, _, activation = kind.partition(" ")
    (steps, batch, _), width, count = op.sizes(x), op.size(groups[0][1], 1), len(groups)

    def stacked(*positions: int) -> Value:
        gates = _GATES[op_type]
        tensors = [group[position] for group in groups for position in positions]
        parts = [op.Split(t, [width] * len(gates), _outputs=len(gates)) for t in tensors]
        pieces = tensors if len(gates) == 1 else [part[i] for part in parts for i in gates]
        sizes = [count, len(positions) * len(gates) * width, *op.sizes(tensors[0])[1:]]
        return op.reshape(op.Concat(*pieces, axis=0), sizes)

    settings: dict[str, Any] = {"activations": [activation] * count} if activation else {}
    results = op.emit(
        op_type,
        *(x, stacked(0), stacked(1), stacked(2, 3) if len(groups[0]) > 2 else None, None, *states),
        hidden_size=width,
        direction="bidirectional" if count == 2 else "forward",
        linear_before_reset=1 if op_type == "GRU" else None,
        _outputs=1 + len(states),
        **settings,
    )
    if x.dtype == DataType.DOUBLE:
        # In float64, the kernels of ONNX Runtime 1.22 and 1.32 load but fail when they run.
        results = expand(op, results[0].producer()) or results
    y, *finals = results
    y = op.Transpose(with_shape(y, [steps, count, batch, width]), perm=[0, 2, 1, 3])
    finals = [with_shape(state, [count, batch, width]) for state in finals]
    return [op.reshape(y, [steps, batch, count * width]), *finals]


def _layer_in_steps(
    batch: Batch,
    kind: str,
    op: Builder,
    x: Value,
    states: list[Value],
    groups: list[list[Value]],
) -> list[Value]:
    """One layer as the operators of ops/recurrent.py, a node for each direction."""
    results = []
    for direction, (w, r, *rest) in enumerate(groups):
        biases, projection = rest[:2] if len(rest) > 1 else [], rest[-1] if len(rest) % 2 else None
        biases = biases or [op.full([op.size(r, 0)], 0, dtype(x))] * 2
        # A GRU's reset gate scales its second bias, so the two cannot be added.
        bias = biases[0] if kind == "GRU" else biases[0] + biases[1]
        *inputs, reverse = batch.to_steps(x, w, direction)
        operands = *inputs, bias, r, *(op.Gather(state, direction) for state in states)
        if kind == "LSTM":
            series = lstm_steps(op, *operands, projection, reverse=reverse)[:2]
        elif kind == "GRU":
            series = gru_steps(op, *operands, biases[1], reverse=reverse)[:1]
        else:
            series = [rnn_steps(op, *operands, activation=kind.split()[1], reverse=reverse)]
        finals = (batch.last(y, direction) for y in series)
        results.append([batch.from_steps(series[0], direction), *finals])
    parts = zip((rank(x) - 1, 0, 0), zip(*results, strict=True), strict=False)
    return [op.Concat(*values, axis=axis) for axis, values in parts]


_KINDS = {aten.lstm: "LSTM", aten.gru: "GRU", aten.rnn_tanh: "RNN Tanh", aten.rnn_relu: "RNN Relu"}
for _packet, _kind in _KINDS.items():
    translation(_packet.input)(functools.partial(recurrent, _kind))
    translation(_packet.data)(functools.partial(packed, _kind))


@decomposition(aten._thnn_fused_lstm_cell.default)
def lstm_cell(x: Tensor, h: Tensor, c: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
    """A GPU's fused cell, given its two products. Only eager's backward reads the last result."""
    gates = sum((bias for bias in biases if bias is not None), x + h)
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, gates.detach()


@decomposition(aten._thnn_fused_gru_cell.default)
def gru_cell(
    x: Tensor, hidden: Tensor, h: Tensor, x_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    if x_bias is not None:
        x, hidden = x + x_bias, hidden + hidden_bias
    (x_r, x_z, x_n), (h_r, h_z, h_n) = x.chunk(3, 1), hidden.chunk(3, 1)
    new = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return new + (x_z + h_z).sigmoid() * (h - new), h.new_zeros(h.shape[0], 5 * h.shape[1])
