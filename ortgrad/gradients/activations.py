"""Gradients of activations. Where one is not differentiable, the result is PyTorch's."""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.values import DOMAIN, attribute, inputs, opset
from ortgrad.ops import activations as fused
from ortgrad.ops.routing import keep_where


def _leaky_slope(op: Builder, x: Value, negative: Value | float) -> Value:
    """1 where `x > 0` and `negative` elsewhere. It avoids Where, which is slow on mixed signs."""
    positive = op.cast_like(op.Greater(x, 0), x)
    return positive + (1 - positive) * negative


@register_gradient("Sigmoid")
def sigmoid(op: Builder, node: Node, dy: Value) -> Gradients:
    return fused.sigmoid_grad(op, dy, node.outputs[0])


@register_gradient("Tanh")
def tanh(op: Builder, node: Node, dy: Value) -> Gradients:
    return fused.tanh_grad(op, dy, node.outputs[0])


@register_gradient("Relu")
def relu(op: Builder, node: Node, dy: Value) -> Gradients:
    return fused.relu_grad(op, dy, node.outputs[0])


@register_gradient("Gelu")
def gelu(op: Builder, node: Node, dy: Value) -> Gradients:
    return fused.gelu_grad(op, dy, node.inputs[0], approximate=attribute(node, "approximate"))


@register_gradient("Gelu", MICROSOFT)
@register_gradient("BiasGelu", MICROSOFT)
@register_gradient("FastGelu", MICROSOFT)
def biased_gelu(op: Builder, node: Node, dy: Value) -> Gradients:
    x, bias = inputs(node, 2)
    shifted = x if bias is None else x + bias
    approximate = "tanh" if node.op_type == "FastGelu" else None
    dx = fused.gelu_grad(op, dy, shifted, approximate=approximate)
    return dx, bias and dx


@register_gradient("Silu", DOMAIN)
def silu(op: Builder, node: Node, dy: Value) -> Gradients:
    return fused.silu_grad(op, dy, node.inputs[0])


@register_gradient("Swish")
def swish(op: Builder, node: Node, dy: Value) -> Gradients:
    return fused.silu_grad(op, dy, node.inputs[0] * attribute(node, "alpha", 1.0))


@register_gradient("QuickGelu", MICROSOFT)
def quick_gelu(op: Builder, node: Node, dy: Value) -> Gradients:
    return fused.silu_grad(op, dy, node.inputs[0] * attribute(node, "alpha", 1.702))


@register_gradient("LeakyRelu")
def leaky_relu(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy * _leaky_slope(op, inputs(node)[0], attribute(node, "alpha", 0.01))


@register_gradient("PRelu")
def prelu(op: Builder, node: Node, dy: Value) -> Gradients:
    x, slope = inputs(node)
    return dy * _leaky_slope(op, x, slope), dy * op.Min(x, 0)


@register_gradient("Elu")
@register_gradient("Selu")
def elu(op: Builder, node: Node, dy: Value) -> Gradients:
    x = inputs(node)[0]
    alpha, gamma = (1.0, 1.0) if node.op_type == "Elu" else (1.67326319217681, 1.05070102214813)
    x = op.Where(op.Equal(x, x), x, 1)  # As in PyTorch, a NaN counts as positive.
    slope = _leaky_slope(op, x, attribute(node, "alpha", alpha)) * op.Exp(op.Min(x, 0))
    return dy * (slope * attribute(node, "gamma", gamma))


@register_gradient("Celu")
def celu(op: Builder, node: Node, dy: Value) -> Gradients:
    x = node.inputs[0]
    low = keep_where(op, x, op.Less(x, 0))
    return dy * op.Exp(low / attribute(node, "alpha", 1.0))


@register_gradient("Softplus")
def softplus(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy * op.Sigmoid(node.inputs[0])


@register_gradient("Softsign")
def softsign(op: Builder, node: Node, dy: Value) -> Gradients:
    denominator = op.Abs(node.inputs[0]) + 1
    return dy / (denominator * denominator)


@register_gradient("Mish")
def mish(op: Builder, node: Node, dy: Value) -> Gradients:
    x = node.inputs[0]
    gate = op.Tanh(op.Softplus(x))
    return dy * (gate + fused.tanh_grad(op, x * op.Sigmoid(x), gate))


@register_gradient("HardSigmoid")
def hard_sigmoid(op: Builder, node: Node, dy: Value) -> Gradients:
    alpha = attribute(node, "alpha", 0.2)
    line = node.inputs[0] * alpha + attribute(node, "beta", 0.5)
    return keep_where(op, dy * alpha, op.And(op.Greater(line, 0), op.Less(line, 1)))


@register_gradient("HardSwish")
def hard_swish(op: Builder, node: Node, dy: Value) -> Gradients:
    x = inputs(node)[0]
    slope = op.Where(op.Less(x, 3), x / 3 + 0.5, 1)
    return keep_where(op, dy * slope, op.Not(op.LessOrEqual(x, -3)))


@register_gradient("ThresholdedRelu")
def thresholded_relu(op: Builder, node: Node, dy: Value) -> Gradients:
    return keep_where(op, dy, op.Greater(node.inputs[0], attribute(node, "alpha", 1.0)))


@register_gradient("Shrink")
def shrink(op: Builder, node: Node, dy: Value) -> Gradients:
    return keep_where(op, dy, op.Greater(op.Abs(node.inputs[0]), attribute(node, "lambd", 0.5)))


@register_gradient("Softmax")
@register_gradient("LogSoftmax")
def softmax(op: Builder, node: Node, dy: Value) -> Gradients:
    gradient: Callable[..., Value]
    gradient = fused.softmax_grad if node.op_type == "Softmax" else fused.log_softmax_grad
    y = node.outputs[0]
    if opset(node) >= 13:
        return gradient(op, dy, y, axis=attribute(node, "axis", -1))
    # Before opset 13, the axis and all later axes are flattened into one.
    flat = (op.Flatten(value, axis=attribute(node, "axis", 1)) for value in (dy, y))
    return op.reshape_like(gradient(op, *flat, axis=1), y)
