"""Gradients of convolutions and pools on channels-last images."""

from __future__ import annotations

from typing import Any

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN, attributes, inputs, rank
from ortgrad.ops.channels_last import (
    channels_last_conv,
    channels_last_max_pool_grad,
    channels_last_weight_grad,
)


def _conv(op: Builder, x: Value, w: Value, like: Value, **settings: Any) -> Value | None:
    if not op.wants(like):
        return None
    return op.like(channels_last_conv(op, x, w, op.shape(like), **settings), like)


@register_gradient("ChannelsLastConv", DOMAIN)
def conv(op: Builder, node: Node, dy: Value) -> Gradients:
    (x, w, _, bias), settings = inputs(node, 4), attributes(node)
    transposed, dw, d_bias = settings.pop("transposed"), None, None
    # The weight's gradient comes first, so that `x` is freed before its gradient is allocated.
    if op.wants(w):
        pair = (dy, x) if transposed else (x, dy)
        dw = op.like(channels_last_weight_grad(op, *pair, op.shape(w), **settings), w)
    if op.wants(bias):
        d_bias = op.ReduceSum(dy, list(range(rank(dy) - 1)), keepdims=0)
    return _conv(op, dy, w, x, transposed=not transposed, **settings), dw, None, d_bias


@register_gradient("ChannelsLastWeightGrad", DOMAIN)
def weight_grad(op: Builder, node: Node, ddw: Value) -> Gradients:
    (x, dy, _), settings = inputs(node), attributes(node)
    return (
        _conv(op, dy, ddw, x, transposed=True, **settings),
        _conv(op, x, ddw, dy, transposed=False, **settings),
    )


@register_gradient("ChannelsLastMaxPool", DOMAIN)
def max_pool(op: Builder, node: Node, dy: Value, d_indices: None = None) -> Gradients:
    x, indices = inputs(node)[0], node.outputs[1]
    return op.like(channels_last_max_pool_grad(op, dy, indices, op.shape(x), **attributes(node)), x)
