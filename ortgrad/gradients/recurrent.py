"""Back-propagation through time.

Only what depends on the running cotangent is inside the Scan. The slopes are computed before it,
and the weights' gradients after it, for all steps at once. The gates have cotangents of their own
only in a second derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.gradients.matmul import as_columns, as_rows
from ortgrad.graph.builder import Builder
from ortgrad.graph.loops import scan
from ortgrad.graph.values import DOMAIN, attribute, dims, inputs
from ortgrad.ops.activations import relu_grad, sigmoid_grad, tanh_grad


@register_gradient("LstmSteps", DOMAIN)
def lstm_steps(
    op: Builder, node: Node, dy: Value | None, d_cells: Value | None, *d_gates: Value | None
) -> Gradients:
    _, r, h0, c0 = inputs(node)
    h, c, i, o, f, g = node.outputs
    written = op.Mul(i, g)
    slopes = [
        op.Sub(o, op.Mul(h, op.Tanh(c))),  # Of h in c: o (1 - tanh(c)^2).
        op.Mul(written, op.Sub(1, i)),
        op.Mul(h, op.Sub(1, o)),
        op.Mul(op.Sub(c, written), op.Sub(1, f)),  # The difference is f times the last c.
        op.Sub(i, op.Mul(written, g)),
    ]
    direct = None
    if any(d_gates):
        di, do, df, dg = _filled(op, d_gates, h)
        parts = [sigmoid_grad(op, *pair) for pair in ((di, i), (do, o), (df, f))]
        direct = op.Concat(*parts, tanh_grad(op, dg, g), axis=1)
    flipped = op.Transpose(r)

    def step(op: Builder, dh: Value, dc: Value, *items: Value) -> list[Value]:
        dy, d_cell, direct, f, by_c, by_i, by_o, by_f, by_g = items
        dh = _plus(op, dh, dy)
        dc = op.Add(_plus(op, dc, d_cell), op.Mul(dh, by_c))
        parts = [op.Mul(dc, by_i), op.Mul(dh, by_o), op.Mul(dc, by_f), op.Mul(dc, by_g)]
        dx = _plus(op, op.Concat(*parts, axis=0), direct)
        return [op.Gemm(flipped, dx), op.Mul(dc, f), dx]

    dh0, dc0, dx = _backwards(op, [h0, c0], [dy, d_cells, direct, f, *slopes], step)
    dr = op.Gemm(as_columns(op, dx), as_columns(op, _previous(op, h0, h)), transB=1)
    return dx, dr, dh0, dc0


@register_gradient("GruSteps", DOMAIN)
def gru_steps(op: Builder, node: Node, dy: Value | None, *d_gates: Value | None) -> Gradients:
    _, r, h0, _ = inputs(node)
    h, update, reset, new, linear = node.outputs
    before = _previous(op, h0, h)
    by_new = tanh_grad(op, op.Sub(1, update), new)
    by_update = sigmoid_grad(op, op.Sub(before, new), update)
    by_reset = sigmoid_grad(op, op.Mul(by_new, linear), reset)
    direct = direct_new = None
    if any(d_gates):
        d_update, d_reset, d_new, d_linear = _filled(op, d_gates, h)
        direct_new = tanh_grad(op, d_new, new)
        direct = op.Concat(
            sigmoid_grad(op, d_update, update),
            sigmoid_grad(op, op.Add(d_reset, op.Mul(direct_new, linear)), reset),
            op.Add(d_linear, op.Mul(direct_new, reset)),
            axis=2,
        )
    times_r = _product(op, r, h0)

    def step(op: Builder, dh: Value, *items: Value) -> list[Value]:
        dy, direct, update, *slopes = items
        dh = _plus(op, dh, dy)
        d_product = _plus(op, op.Concat(*(op.Mul(dh, by) for by in slopes), axis=1), direct)
        return [op.Add(times_r(op, d_product), op.Mul(dh, update)), dh, d_product]

    series = [dy, direct, update, by_update, by_reset, op.Mul(by_new, reset)]
    dh0, dh, d_product = _backwards(op, [h0], series, step)
    gates = op.Slice(d_product, [0], [2 * op.size(h, 2)], [2])
    dx = op.Concat(gates, _plus(op, op.Mul(dh, by_new), direct_new), axis=2)
    d_bias = op.ReduceSum(as_rows(op, d_product), [0], keepdims=0)
    return dx, _weights(op, d_product, before), dh0, d_bias


@register_gradient("ResetFirstGruSteps", DOMAIN)
def reset_first_gru_steps(
    op: Builder, node: Node, dy: Value | None, *d_gates: Value | None
) -> Gradients:
    _, r, h0 = inputs(node)
    h, update, reset, new = node.outputs
    before, width = _previous(op, h0, h), op.size(r, 1)
    by_new = tanh_grad(op, op.Sub(1, update), new)
    by_update = sigmoid_grad(op, op.Sub(before, new), update)
    by_reset = sigmoid_grad(op, before, reset)
    direct = direct_new = None
    if any(d_gates):
        d_update, d_reset, d_new = _filled(op, d_gates, h)
        parts = sigmoid_grad(op, d_update, update), sigmoid_grad(op, d_reset, reset)
        direct, direct_new = op.Concat(*parts, axis=2), tanh_grad(op, d_new, new)
    r_gates, r_new = op.Split(r, [2 * width, width], _outputs=2)
    times_r_gates, times_r_new = _product(op, r_gates, h0), _product(op, r_new, h0)

    def step(op: Builder, dh: Value, *items: Value) -> list[Value]:
        dy, direct, direct_new, update, reset, by_update, by_reset, by_new = items
        dh = _plus(op, dh, dy)
        dx_new = _plus(op, op.Mul(dh, by_new), direct_new)
        d_kept = times_r_new(op, dx_new)
        parts = op.Mul(dh, by_update), op.Mul(d_kept, by_reset)
        dx_gates = _plus(op, op.Concat(*parts, axis=1), direct)
        dh = op.Add(op.Mul(dh, update), op.Mul(d_kept, reset))
        return [op.Add(dh, times_r_gates(op, dx_gates)), dx_gates, dx_new]

    series = [dy, direct, direct_new, update, reset, by_update, by_reset, by_new]
    dh0, dx_gates, dx_new = _backwards(op, [h0], series, step)
    dr = _weights(op, dx_gates, before), _weights(op, dx_new, op.Mul(reset, before))
    return op.Concat(dx_gates, dx_new, axis=2), op.Concat(*dr, axis=0), dh0


@register_gradient("RnnSteps", DOMAIN)
def rnn_steps(op: Builder, node: Node, dy: Value) -> Gradients:
    (_, r, h0), h = inputs(node), node.outputs[0]
    through = tanh_grad if attribute(node, "activation") == "Tanh" else relu_grad
    times_r = _product(op, r, h0)

    def step(op: Builder, dh: Value, dy: Value, h: Value) -> list[Value]:
        dx = through(op, op.Add(dh, dy), h)
        return [times_r(op, dx), dx]

    dh0, dx = _backwards(op, [h0], [dy, h], step)
    return dx, _weights(op, dx, _previous(op, h0, h)), dh0


def _backwards(
    op: Builder,
    states: Sequence[Value],
    series: Sequence[Value | None],
    step: Callable[..., list[Value]],
) -> tuple[Value, ...]:
    """Scan from the last step, with cotangents that start at zero. An absent series gives None."""

    def present(op: Builder, *values: Value) -> list[Value]:
        items = iter(values[len(states) :])
        return step(op, *values[: len(states)], *(x and next(items) for x in series))

    zeros = [op.zeros_like(state) for state in states]
    return scan(op, zeros, [x for x in series if x is not None], present, reverse=True)


def _product(op: Builder, r: Value, state: Value) -> Callable[[Builder, Value], Value]:
    """Multiplication by `r` inside the Scan."""
    batch = dims(state)[0]
    if not isinstance(batch, int) or batch < 16:
        return lambda op, x: op.Gemm(x, r)
    # ONNX Runtime repacks the right operand at each call, so that should be the smaller one. The
    # batch then lies along the vector registers, which it must fill.
    flipped = op.Transpose(r)
    return lambda op, x: op.Transpose(op.Gemm(flipped, x, transB=1))


def _plus(op: Builder, x: Value, other: Value | None) -> Value:
    return x if other is None else op.Add(x, other)


def _filled(op: Builder, cotangents: Sequence[Value | None], like: Value) -> list[Value]:
    return [dy or op.zeros_like(like) for dy in cotangents]


def _previous(op: Builder, first: Value, states: Value) -> Value:
    """The state that each step began with."""
    earlier = op.Slice(states, [0], [-1], [0])
    return op.like(op.Concat(op.Unsqueeze(first, [0]), earlier, axis=0), states)


def _weights(op: Builder, d_products: Value, factors: Value) -> Value:
    return op.Gemm(as_rows(op, d_products), as_rows(op, factors), transA=1)
