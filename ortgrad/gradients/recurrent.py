"""Gradients of the recurrences. The gate outputs have cotangents only in a second derivative."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN, attribute, attributes, dtype, inputs
from ortgrad.ops.activations import sigmoid_grad, tanh_grad
from ortgrad.ops.recurrent import input_products, multiplier, split_gates
from ortgrad.ops.recurrent_grads import (
    add_optional,
    gru_steps_grad,
    lstm_steps_grad,
    outer_sum,
    previous_states,
    rnn_steps_grad,
    scan_backwards,
)


@register_gradient("LstmSteps", DOMAIN)
def lstm_steps(
    op: Builder, node: Node, dy: Value | None, d_cells: Value | None, d_gates: Value | None
) -> Gradients:
    (x, w, _, r, h0, c0, projection), (h, c, gates) = inputs(node, 7), node.outputs
    activated, direct, reverse = split_gates(op, gates, 4), None, attribute(node, "reverse", 0)
    if d_gates is not None:
        slopes = sigmoid_grad, sigmoid_grad, tanh_grad, sigmoid_grad
        parts = zip(slopes, split_gates(op, d_gates, 4), activated, strict=True)
        direct = op.Concat(*(through(op, *pair) for through, *pair in parts), axis=2)
    d_projected, *rest = lstm_steps_grad(
        op, x, r, h0, h, c0, c, gates, dy, d_cells, projection, direct, reverse=reverse
    )
    if projection:
        rest[-1] = outer_sum(op, rest[-1], activated[3] * op.Tanh(c))
    return _input_gradient(op, d_projected, w), *rest


@register_gradient("GruSteps", DOMAIN)
def gru_steps(op: Builder, node: Node, dy: Value | None, d_gates: Value | None) -> Gradients:
    (x, w, _, r, h0, _), (h, gates) = inputs(node), node.outputs
    direct, direct_x, reverse = None, None, attribute(node, "reverse", 0)
    if d_gates is not None:
        reset, update, new, linear = split_gates(op, gates, 4)
        d_reset, d_update, d_new, d_linear = split_gates(op, d_gates, 4)
        d_new, d_update = tanh_grad(op, d_new, new), sigmoid_grad(op, d_update, update)
        d_reset = sigmoid_grad(op, d_reset + d_new * linear, reset)
        direct = op.Concat(d_reset, d_update, d_linear + d_new * reset, axis=2)
        direct_x = op.Concat(d_reset, d_update, d_new, axis=2)
    d_projected, *rest = gru_steps_grad(
        op, x, r, h0, h, gates, dy, direct, direct_x, reverse=reverse
    )
    return _input_gradient(op, d_projected, w), *rest


@register_gradient("ResetFirstGruSteps", DOMAIN)
def reset_first_gru_steps(
    op: Builder, node: Node, dy: Value | None, *d_gates: Value | None
) -> Gradients:
    _, r, h0 = inputs(node)
    h, update, reset, new = node.outputs
    before, width = previous_states(op, h0, h), op.size(r, 1)
    by_new = tanh_grad(op, 1 - update, new)
    by_update = sigmoid_grad(op, before - new, update)
    by_reset = sigmoid_grad(op, before, reset)
    direct = direct_new = None
    if any(d_gates):
        d_update, d_reset, d_new = _or_zeros(op, d_gates, h)
        parts = sigmoid_grad(op, d_update, update), sigmoid_grad(op, d_reset, reset)
        direct, direct_new = op.Concat(*parts, axis=2), tanh_grad(op, d_new, new)
    r_gates, r_new = op.Split(r, [2 * width, width], _outputs=2)
    times_r_gates, times_r_new = multiplier(op, r_gates, h0), multiplier(op, r_new, h0)

    def step(op: Builder, dh: Value, *items: Value) -> list[Value]:
        dy, direct, direct_new, update, reset, by_update, by_reset, by_new = items
        dh = add_optional(op, dh, dy)
        dx_new = add_optional(op, dh * by_new, direct_new)
        d_kept = times_r_new(op, dx_new)
        parts = dh * by_update, d_kept * by_reset
        dx_gates = add_optional(op, op.Concat(*parts, axis=1), direct)
        dh = dh * update + d_kept * reset
        return [dh + times_r_gates(op, dx_gates), dx_gates, dx_new]

    series = [dy, direct, direct_new, update, reset, by_update, by_reset, by_new]
    dh0, dx_gates, dx_new = scan_backwards(op, [op.zeros_like(h0)], series, step)
    dr = outer_sum(op, dx_gates, before), outer_sum(op, dx_new, reset * before)
    return op.Concat(dx_gates, dx_new, axis=2), op.Concat(*dr, axis=0), dh0


@register_gradient("RnnSteps", DOMAIN)
def rnn_steps(op: Builder, node: Node, dy: Value) -> Gradients:
    (x, w, _, r, h0), h = inputs(node), node.outputs[0]
    d_projected, *rest = rnn_steps_grad(op, x, r, h0, h, dy, **attributes(node))
    return _input_gradient(op, d_projected, w), *rest


@register_gradient("RecurrentSteps", DOMAIN)
def recurrent_steps(op: Builder, node: Node, *cotangents: Value | None) -> Gradients:
    """Emit a node that only a library call can run. Second derivatives use the forward body."""
    arguments, (y, *_, reserve) = inputs(node), node.outputs
    operands = [y, reserve, *cotangents[:3], *arguments]
    grad = op.node("RecurrentStepsGrad", operands, attributes(node), DOMAIN, len(arguments))
    for gradient, x in zip(grad.outputs, arguments, strict=True):
        gradient.dtype, gradient.shape = dtype(y), (x or arguments[1]).shape
    return grad.outputs


def _or_zeros(op: Builder, cotangents: Sequence[Value | None], like: Value) -> list[Value]:
    return [dy or op.zeros_like(like) for dy in cotangents]


def _input_gradient(op: Builder, d_projected: Value, w: Value) -> Value:
    return input_products(op, d_projected, w, None, transposed=False)
