"""One direction of an LSTM, GRU or RNN layer, as operators that also return their gates.

Each operator takes the input as [steps, batch, features], the input weights and bias, and then the
recurrent weights. It returns [steps, batch, hidden] for each state. The gates are in PyTorch's
order, and `reverse` starts from the last step.

ONNX's own operators do not return the gates, so backward would have to recompute every matrix
product.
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
    """Split the last axis into `count` equal parts."""
    return op.Split(x, [op.size(x, -1) // count] * count, axis=-1, _outputs=count)


def input_products(
    op: Builder, x: Value, w: Value, bias: Value | None, *, transposed: bool = True
) -> Value:
    """The input's term in every gate at every step: `x @ w.T + bias`, or `x @ w + bias`."""
    steps, batch, features = op.sizes(x)
    product = op.Gemm(op.reshape(x, [steps * batch, features]), w, bias, transB=transposed)
    return op.reshape(product, [steps, batch, op.size(w, 1 - transposed)])


def multiplier(
    op: Builder, weights: Value, state: Value, *, transposed: bool = False
) -> Callable[[Builder, Value], Value]:
    """A function, for use in a Scan's body, that multiplies a matrix by `weights`.

    That matrix must have as many rows as `state`.
    """
    batch = dims(state)[0]
    if not isinstance(batch, int) or batch < 16:
        return lambda op, x: op.Gemm(x, weights, transB=transposed)
    # ONNX Runtime 1.32 repacks Gemm's right operand at each call, so that should be the smaller
    # one. This form vectorizes over the batch, which must therefore fill a vector register.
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
    """The hidden states, the cell states, and the input, forget, cell and output gates, joined."""
    times_r = multiplier(op, r, h, transposed=True)

    def step(op: Builder, h: Value, c: Value, x: Value) -> tuple[Value, ...]:
        i, f, g, o = split_gates(op, times_r(op, h) + x, 4)
        i, f, g, o = gate(op, i), gate(op, f), op.Tanh(g), gate(op, o)
        c = op.like(f * c + i * g, c)
        unprojected = o * op.Tanh(c)
        h = op.like(op.Gemm(unprojected, projection, transB=1) if projection else unprojected, h)
        return h, c, h, c, op.like(op.Concat(i, f, g, o, axis=1), x)

    return scan(op, [h, c], [input_products(op, x, w, bias)], step, reverse=bool(reverse))[2:]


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
    """A GRU with `linear_before_reset`, as in PyTorch. Returns the states and the gates.

    The second result joins the reset, update and new gates, and the term that the reset gate
    scales.
    """
    times_r, sizes = multiplier(op, r, h, transposed=True), [op.size(h, 0), 4 * op.size(h, 1)]

    def step(op: Builder, h: Value, x: Value) -> tuple[Value, ...]:
        x_reset, x_update, x_new = split_gates(op, x, 3)
        reset, update, linear = split_gates(op, times_r(op, h) + r_bias, 3)
        reset, update = gate(op, x_reset + reset), gate(op, x_update + update)
        new = op.Tanh(x_new + reset * linear)
        h = op.like(new + update * (h - new), h)
        return h, h, op.reshape(op.Concat(reset, update, new, linear, axis=1), sizes)

    return scan(op, [h], [input_products(op, x, w, bias)], step, reverse=bool(reverse))[1:]


@operator
def reset_first_gru_steps(op: Builder, x: Value, r: Value, h: Value) -> tuple[Value, ...]:
    """A GRU without `linear_before_reset`, which only ONNX has.

    `x` is the result of `input_products`. Returns the states, and the update, reset and new gates.
    """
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
    """The states of a plain RNN. `activation` is "Tanh" or "Relu"."""

    def step(op: Builder, h: Value, x: Value) -> tuple[Value, ...]:
        h = op.like(op.emit(activation, op.Gemm(h, r, x, transB=1)), h)
        return h, h

    return scan(op, [h], [input_products(op, x, w, bias)], step, reverse=bool(reverse))[1]
