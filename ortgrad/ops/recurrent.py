"""The recurrence of one direction of an LSTM, GRU or RNN, with its gates among the results.

Each takes the input, [steps, batch, features], its weights and bias, then the recurrent weights,
and gives [steps, batch, hidden] for each state. ONNX's own operators hide the gates, so backward
would have to repeat all of their products. The gates are in PyTorch's order. With `reverse`, the
steps are taken from the last.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import scan
from ortgrad.graph.values import dims
from ortgrad.ops.activations import gate


def split_gates(op: Builder, x: Value, count: int) -> tuple[Value, ...]:
    """Equal parts of the last axis."""
    return op.Split(x, [op.size(x, -1) // count] * count, axis=-1, _outputs=count)


def shares(
    op: Builder, x: Value, w: Value, bias: Value | None, *, transposed: bool = True
) -> Value:
    """The input's share of every gate at every step."""
    steps, batch, features = op.sizes(x)
    product = op.Gemm(op.reshape(x, [steps * batch, features]), w, bias, transB=transposed)
    return op.reshape(product, [steps, batch, op.size(w, 1 - transposed)])


def multiplier(
    op: Builder, weights: Value, state: Value, *, transposed: bool = False
) -> Callable[[Builder, Value], Value]:
    """Multiplication by `weights` inside a Scan, of matrices with as many rows as `state`."""
    batch = dims(state)[0]
    if not isinstance(batch, int) or batch < 16:
        return lambda op, x: op.Gemm(x, weights, transB=transposed)
    # ONNX Runtime repacks the right operand at each call, so that should be the smaller one. The
    # batch then lies along the vector registers, which it must fill.
    flipped = weights if transposed else op.Transpose(weights)
    return lambda op, x: op.Transpose(op.Gemm(flipped, x, transB=1))


@operator
def lstm_steps(
    op: Builder,
    x: Value,
    w: Value,
    bias: Value,
    r: Value,
    h: Value,
    c: Value,
    projection: Value | None = None,
    *,
    reverse: int = 0,
) -> tuple[Value, ...]:
    """The hidden and cell states, then the input, forget, cell and output gates side by side."""
    times_r = multiplier(op, r, h, transposed=True)

    def step(op: Builder, h: Value, c: Value, x: Value) -> tuple[Value, ...]:
        i, f, g, o = split_gates(op, times_r(op, h) + x, 4)
        i, f, g, o = gate(op, i), gate(op, f), op.Tanh(g), gate(op, o)
        c = op.like(f * c + i * g, c)
        shown = o * op.Tanh(c)
        h = op.like(op.Gemm(shown, projection, transB=1) if projection else shown, h)
        return h, c, h, c, op.like(op.Concat(i, f, g, o, axis=1), x)

    return scan(op, [h, c], [shares(op, x, w, bias)], step, reverse=bool(reverse))[2:]


@operator
def gru_steps(
    op: Builder,
    x: Value,
    w: Value,
    bias: Value,
    r: Value,
    h: Value,
    r_bias: Value,
    *,
    reverse: int = 0,
) -> tuple[Value, ...]:
    """With `linear_before_reset`: the states, then four things side by side.

    They are the reset, update and new gates, and what the reset gate scales.
    """
    times_r, sizes = multiplier(op, r, h, transposed=True), [op.size(h, 0), 4 * op.size(h, 1)]

    def step(op: Builder, h: Value, x: Value) -> tuple[Value, ...]:
        x_reset, x_update, x_new = split_gates(op, x, 3)
        reset, update, linear = split_gates(op, times_r(op, h) + r_bias, 3)
        reset, update = gate(op, x_reset + reset), gate(op, x_update + update)
        new = op.Tanh(x_new + reset * linear)
        h = op.like(new + update * (h - new), h)
        return h, h, op.reshape(op.Concat(reset, update, new, linear, axis=1), sizes)

    return scan(op, [h], [shares(op, x, w, bias)], step, reverse=bool(reverse))[1:]


@operator
def reset_first_gru_steps(op: Builder, x: Value, r: Value, h: Value) -> tuple[Value, ...]:
    """Only ONNX has this GRU. It takes `shares`, and gives the states, update, reset and new."""
    width = op.size(r, 1)
    r_gates, r_new = op.Split(r, [2 * width, width], _outputs=2)

    def step(op: Builder, h: Value, x_gates: Value, x_new: Value) -> tuple[Value, ...]:
        update, reset = split_gates(op, gate(op, op.Gemm(h, r_gates, x_gates, transB=1)), 2)
        new = op.Tanh(op.Gemm(reset * h, r_new, x_new, transB=1))
        h = op.like(new + update * (h - new), h)
        return h, h, *(op.like(value, h) for value in (update, reset, new))

    return scan(op, [h], op.Split(x, [2 * width, width], axis=2, _outputs=2), step)[1:]


@operator
def rnn_steps(
    op: Builder,
    x: Value,
    w: Value,
    bias: Value,
    r: Value,
    h: Value,
    *,
    activation: str,
    reverse: int = 0,
) -> Value:
    """The states, under "Tanh" or "Relu"."""

    def step(op: Builder, h: Value, x: Value) -> tuple[Value, ...]:
        h = op.like(op.emit(activation, op.Gemm(h, r, x, transB=1)), h)
        return h, h

    return scan(op, [h], [shares(op, x, w, bias)], step, reverse=bool(reverse))[1]
