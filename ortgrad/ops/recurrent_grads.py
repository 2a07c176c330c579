"""Back-propagation through time: the part that depends on the running cotangent.

Each operator takes the recurrent weights, what its forward operator made, and the cotangents of
the states. `reverse` is the forward operator's. `direct` is added to the gradient of each step's
product. It comes from the gates, which have cotangents only in a second derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import scan
from ortgrad.graph.values import INT64_MAX
from ortgrad.ops.activations import relu_grad, sigmoid_grad, tanh_grad
from ortgrad.ops.recurrent import multiplier, split_gates


@operator
def lstm_steps_grad(
    op: Builder,
    r: Value,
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
    """The gradients of the input and the first two states. With a projection, of each result too."""
    times_r = multiplier(op, r, c0)

    def step(op: Builder, dh: Value, dc: Value, *items: Value) -> list[Value]:
        gates, c, before, dy, d_cell, direct = items
        (i, f, g, o), squashed = split_gates(op, gates, 4), op.Tanh(c)
        dh = plus(op, dh, dy)
        d_shown = op.Gemm(dh, projection) if projection else dh
        dc = op.Add(plus(op, dc, d_cell), tanh_grad(op, op.Mul(d_shown, o), squashed))
        dx = op.Concat(
            sigmoid_grad(op, op.Mul(dc, g), i),
            sigmoid_grad(op, op.Mul(dc, before), f),
            tanh_grad(op, op.Mul(dc, i), g),
            sigmoid_grad(op, op.Mul(d_shown, squashed), o),
            axis=1,
        )
        dx = op.like(plus(op, dx, direct), gates)
        return [times_r(op, dx), op.Mul(dc, f), dx, *[dh] * bool(projection)]

    zeros = [op.full([op.size(c0, 0), op.size(r, 1)], 0, c0.dtype), op.zeros_like(c0)]
    series = [gates, c, previous(op, c0, c, reverse), dy, d_cells, direct]
    dh0, dc0, dx, *dh = backwards(op, zeros, series, step, reverse)
    return dx, dh0, dc0, *dh


@operator
def gru_steps_grad(
    op: Builder,
    r: Value,
    h0: Value,
    h: Value,
    gates: Value,
    dy: Value | None = None,
    direct: Value | None = None,
    *,
    reverse: int = 0,
) -> tuple[Value, ...]:
    """The gradients of the input, of the first state, and of each step's product."""
    times_r, sizes = multiplier(op, r, h0), [op.size(h0, 0), op.size(r, 0)]

    def step(op: Builder, dh: Value, *items: Value) -> list[Value]:
        gates, before, dy, direct = items
        reset, update, new, linear = split_gates(op, gates, 4)
        dh = plus(op, dh, dy)
        kept = op.Mul(dh, update)
        d_new = tanh_grad(op, op.Sub(dh, kept), new)
        d_reset = sigmoid_grad(op, op.Mul(d_new, linear), reset)
        d_update = sigmoid_grad(op, op.Mul(dh, op.Sub(before, new)), update)
        dx, d_product = (
            op.reshape(op.Concat(d_reset, d_update, last, axis=1), sizes)
            for last in (d_new, op.Mul(d_new, reset))
        )
        d_product = plus(op, d_product, direct)
        return [op.Add(times_r(op, d_product), kept), dx, d_product]

    series = [gates, previous(op, h0, h, reverse), dy, direct]
    dh0, dx, d_product = backwards(op, [op.zeros_like(h0)], series, step, reverse)
    return dx, dh0, d_product


@operator
def rnn_steps_grad(
    op: Builder, r: Value, h: Value, dy: Value, *, activation: str, reverse: int = 0
) -> tuple[Value, ...]:
    """The gradients of the input and of the first state."""
    through = tanh_grad if activation == "Tanh" else relu_grad
    zeros = op.full(op.sizes(h)[1:], 0, h.dtype)
    times_r = multiplier(op, r, zeros)

    def step(op: Builder, dh: Value, dy: Value, h: Value) -> list[Value]:
        dx = through(op, op.Add(dh, dy), h)
        return [times_r(op, dx), dx]

    return backwards(op, [zeros], [dy, h], step, reverse)[::-1]


def backwards(
    op: Builder,
    states: Sequence[Value],
    series: Sequence[Value | None],
    step: Callable[..., list[Value]],
    reverse: int = 0,
) -> tuple[Value, ...]:
    """Scan from the step that was taken last. An absent series gives None."""

    def present(op: Builder, *values: Value) -> list[Value]:
        carried, items = values[: len(states)], iter(values[len(states) :])
        results = step(op, *carried, *(x and next(items) for x in series))
        return [*map(op.like, results, carried), *results[len(states) :]]

    return scan(op, states, [x for x in series if x is not None], present, reverse=not reverse)


def plus(op: Builder, x: Value, other: Value | None) -> Value:
    return x if other is None else op.Add(x, other)


def previous(op: Builder, first: Value, states: Value, reverse: int = 0) -> Value:
    """The state that each step began with."""
    start, end = (1, INT64_MAX) if reverse else (0, -1)
    parts = [op.Unsqueeze(first, [0]), states]
    joined = op.Concat(*parts[:: -1 if reverse else 1], axis=0)
    return op.like(op.Slice(joined, [start], [end], [0]), states)
