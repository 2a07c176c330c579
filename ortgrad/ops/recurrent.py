"""The recurrence of one direction of an LSTM, GRU or RNN, with its gates among the results.

Each takes the input's share of the gates for all steps at once, [steps, batch, gates * hidden],
then the recurrent weights, and gives [steps, batch, hidden] for each state and gate. ONNX's own
operators hide the gates, so backward would have to repeat all of their products.
"""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import scan
from ortgrad.ops.activations import gate


def split_gates(op: Builder, x: Value, count: int) -> tuple[Value, ...]:
    """Equal parts of the last axis."""
    return op.Split(x, [op.size(x, -1) // count] * count, axis=-1, _outputs=count)


@operator
def lstm_steps(op: Builder, x: Value, r: Value, h: Value, c: Value) -> tuple[Value, ...]:
    """The hidden and cell states, then the input, output, forget and cell gates.

    Here the batch is the last axis throughout. Gemm repacks its right operand at each step, so that
    should be the state rather than the weights.
    """

    def step(op: Builder, h: Value, c: Value, x: Value) -> tuple[Value, ...]:
        i, o, f, g = op.Split(op.Gemm(r, h, x), [op.size(r, 1)] * 4, _outputs=4)
        i, o, f, g = gate(op, i), gate(op, o), gate(op, f), op.Tanh(g)
        c = op.like(op.Add(op.Mul(f, c), op.Mul(i, g)), h)
        h = op.like(op.Mul(o, op.Tanh(c)), h)
        return h, c, h, c, *(op.like(value, h) for value in (i, o, f, g))

    return scan(op, [h, c], [x], step)[2:]


@operator
def gru_steps(op: Builder, x: Value, r: Value, h: Value, bias: Value) -> tuple[Value, ...]:
    """With `linear_before_reset`: the states, three gates, and what the reset gate scales."""

    def step(op: Builder, h: Value, x: Value) -> tuple[Value, ...]:
        x_update, x_reset, x_new = split_gates(op, x, 3)
        update, reset, linear = split_gates(op, op.Gemm(h, r, bias, transB=1), 3)
        update, reset = gate(op, op.Add(x_update, update)), gate(op, op.Add(x_reset, reset))
        new = op.Tanh(op.Add(x_new, op.Mul(reset, linear)))
        h = op.like(op.Add(new, op.Mul(update, op.Sub(h, new))), h)
        return h, h, *(op.like(value, h) for value in (update, reset, new, linear))

    return scan(op, [h], [x], step)[1:]


@operator
def reset_first_gru_steps(op: Builder, x: Value, r: Value, h: Value) -> tuple[Value, ...]:
    """Without `linear_before_reset`: the states, then the update, reset and new gates."""
    width = op.size(r, 1)
    r_gates, r_new = op.Split(r, [2 * width, width], _outputs=2)

    def step(op: Builder, h: Value, x_gates: Value, x_new: Value) -> tuple[Value, ...]:
        update, reset = split_gates(op, gate(op, op.Gemm(h, r_gates, x_gates, transB=1)), 2)
        new = op.Tanh(op.Gemm(op.Mul(reset, h), r_new, x_new, transB=1))
        h = op.like(op.Add(new, op.Mul(update, op.Sub(h, new))), h)
        return h, h, *(op.like(value, h) for value in (update, reset, new))

    return scan(op, [h], op.Split(x, [2 * width, width], axis=2, _outputs=2), step)[1:]


@operator
def rnn_steps(op: Builder, x: Value, r: Value, h: Value, *, activation: str) -> Value:
    """The states, under "Tanh" or "Relu"."""

    def step(op: Builder, h: Value, x: Value) -> tuple[Value, ...]:
        h = op.like(op.emit(activation, op.Gemm(h, r, x, transB=1)), h)
        return h, h

    return scan(op, [h], [x], step)[1]
