"""Back-propagation through time, for the operators in recurrent.py.

Each operator takes some of the forward operator's operands and results, and the cotangents of the
states. `reverse` is the forward operator's attribute. The first results are the gradients of the
input products, the input weights, the bias, the recurrent weights and the initial state.

`direct` is added to the gradient of each step's recurrent product. It comes from the cotangents of
the gates, which exist only in a second derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import scan
from ortgrad.graph.values import INT64_MAX, dtype
from ortgrad.ops.activations import relu_grad, sigmoid_grad, tanh_grad
from ortgrad.ops.recurrent import multiplier, split_gates


@operator
def lstm_steps_grad(
    op: Builder,
    x: Value,
    r: Value,
    h0: Value,
    h: Value,
    c0: Value,
    c: Value,
    gates: Value,
    dy: Value | None = None,
    d_cells: Value | None = None,
    projection: Value | None = None,
    direct: Value | None = None,
    *,
    reverse: int = 0,
) -> tuple[Value, ...]:
    """Also returns the gradients of the initial cell state and, if any, of the projected states."""
    times_r = multiplier(op, r, c0)

    def step(op: Builder, dh: Value, dc: Value, *items: Value) -> list[Value]:
        gates, c, c_before, dy, d_cell, direct = items
        (i, f, g, o), tanh_c = split_gates(op, gates, 4), op.Tanh(c)
        dh = add_optional(op, dh, dy)
        d_unprojected = op.Gemm(dh, projection) if projection else dh
        dc = add_optional(op, dc, d_cell) + tanh_grad(op, d_unprojected * o, tanh_c)
        dx = op.Concat(
            sigmoid_grad(op, dc * g, i),
            sigmoid_grad(op, dc * c_before, f),
            tanh_grad(op, dc * i, g),
            sigmoid_grad(op, d_unprojected * tanh_c, o),
            axis=1,
        )
        dx = op.like(add_optional(op, dx, direct), gates)
        return [times_r(op, dx), dc * f, dx, *[dh] * bool(projection)]

    zeros = [op.full([op.size(c0, 0), op.size(r, 1)], 0, dtype(c0)), op.zeros_like(c0)]
    series = [gates, c, previous_states(op, c0, c, reverse), dy, d_cells, direct]
    dh0, dc0, dx, *dh = scan_backwards(op, zeros, series, step, reverse)
    dr = outer_sum(op, dx, previous_states(op, h0, h, reverse))
    return dx, outer_sum(op, dx, x), _bias_grad(op, dx), dr, dh0, dc0, *dh


@operator
def gru_steps_grad(
    op: Builder,
    x: Value,
    r: Value,
    h0: Value,
    h: Value,
    gates: Value,
    dy: Value | None = None,
    direct: Value | None = None,
    direct_inputs: Value | None = None,
    *,
    reverse: int = 0,
) -> tuple[Value, ...]:
    """Also returns the gradient of the recurrent bias.

    `direct_inputs` is like `direct`, but is added to the gradient of the input products.
    """
    times_r, sizes = multiplier(op, r, h0), [op.size(h0, 0), op.size(r, 0)]

    def step(op: Builder, dh: Value, *items: Value) -> list[Value]:
        gates, h_before, dy, direct = items
        reset, update, new, linear = split_gates(op, gates, 4)
        dh = add_optional(op, dh, dy)
        kept = dh * update
        d_new = tanh_grad(op, dh - kept, new)
        d_reset = sigmoid_grad(op, d_new * linear, reset)
        d_update = sigmoid_grad(op, dh * (h_before - new), update)
        dx, d_product = (
            op.reshape(op.Concat(d_reset, d_update, last, axis=1), sizes)
            for last in (d_new, d_new * reset)
        )
        d_product = add_optional(op, d_product, direct)
        return [times_r(op, d_product) + kept, dx, d_product]

    h_before = previous_states(op, h0, h, reverse)
    series = [gates, h_before, dy, direct]
    dh0, dx, d_product = scan_backwards(op, [op.zeros_like(h0)], series, step, reverse)
    dx, dr = add_optional(op, dx, direct_inputs), outer_sum(op, d_product, h_before)
    return dx, outer_sum(op, dx, x), _bias_grad(op, dx), dr, dh0, _bias_grad(op, d_product)


@operator
def rnn_steps_grad(
    op: Builder,
    x: Value,
    r: Value,
    h0: Value,
    h: Value,
    dy: Value,
    *,
    activation: str,
    reverse: int = 0,
) -> tuple[Value, ...]:
    activation_grad = tanh_grad if activation == "Tanh" else relu_grad
    times_r = multiplier(op, r, h0)

    def step(op: Builder, dh: Value, dy: Value, h: Value) -> list[Value]:
        dx = activation_grad(op, dh + dy, h)
        return [times_r(op, dx), dx]

    dh0, dx = scan_backwards(op, [op.zeros_like(h0)], [dy, h], step, reverse)
    dr = outer_sum(op, dx, previous_states(op, h0, h, reverse))
    return dx, outer_sum(op, dx, x), _bias_grad(op, dx), dr, dh0


def outer_sum(op: Builder, d_products: Value, factors: Value) -> Value:
    """The gradient of the weights that multiplied `factors` at every step."""
    return op.Gemm(_rows(op, d_products), _rows(op, factors), transA=1)


def _bias_grad(op: Builder, series: Value) -> Value:
    return op.ReduceSum(_rows(op, series), [0], keepdims=0)


def _rows(op: Builder, series: Value) -> Value:
    steps, batch, width = op.sizes(series)
    return op.reshape(series, [steps * batch, width])


def scan_backwards(
    op: Builder,
    states: Sequence[Value],
    series: Sequence[Value | None],
    step: Callable[..., list[Value]],
    reverse: int = 0,
) -> tuple[Value, ...]:
    """Scan in the opposite order to forward. A series that is None reaches `step` as None."""

    def body(op: Builder, *values: Value) -> list[Value]:
        carried, items = values[: len(states)], iter(values[len(states) :])
        results = step(op, *carried, *(x and next(items) for x in series))
        return [*map(op.like, results, carried), *results[len(states) :]]

    return scan(op, states, [x for x in series if x is not None], body, reverse=not reverse)


def add_optional(op: Builder, x: Value, other: Value | None) -> Value:
    return x if other is None else x + other


def previous_states(op: Builder, first: Value, states: Value, reverse: int = 0) -> Value:
    """The state that each step began with."""
    start, end = (1, INT64_MAX) if reverse else (0, -1)
    parts = [op.Unsqueeze(first, [0]), states]
    joined = op.Concat(*parts[:: -1 if reverse else 1], axis=0)
    return op.like(op.Slice(joined, [start], [end], [0]), states)
