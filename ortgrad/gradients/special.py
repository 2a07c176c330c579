"""Gradients of special functions. Their bodies are approximations, so are not differentiated."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN, attribute, dtype, inputs
from ortgrad.ops import special
from ortgrad.ops.special import ERF_SLOPE

_ROOT_TWO_PI = math.sqrt(2 * math.pi)

# The derivative, from the input and the output.
SLOPES: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "Erfc": lambda op, x, y: op.Exp(-(x * x)) * -ERF_SLOPE,
    "Erfcx": lambda op, x, y: x * 2 * y - ERF_SLOPE,
    "Erfinv": lambda op, x, y: op.Exp(y * y) / ERF_SLOPE,
    "Ndtri": lambda op, x, y: op.Exp(y * y * 0.5) * _ROOT_TWO_PI,
    "LogNdtr": lambda op, x, y: op.Exp(x * x * -0.5 - y) / _ROOT_TWO_PI,
    "Lgamma": lambda op, x, y: special.polygamma(op, x, n=0),
}


def by_slope(op: Builder, node: Node, dy: Value) -> Value:
    return dy * SLOPES[node.op_type](op, inputs(node)[0], node.outputs[0])


for _name in SLOPES:
    register_gradient(_name, DOMAIN)(by_slope)


@register_gradient("Polygamma", DOMAIN)
def polygamma(op: Builder, node: Node, dy: Value) -> Value:
    return dy * special.polygamma(op, node.inputs[0], n=attribute(node, "n") + 1)


@register_gradient("Bessel", DOMAIN)
def bessel(op: Builder, node: Node, dy: Value) -> Value:
    x, y = inputs(node)[0], node.outputs[0]
    order, scaled = attribute(node, "order"), attribute(node, "scaled")
    slope = special.bessel(op, x, order=1 - order, scaled=scaled)
    slope = slope - op.Sign(x) * y if scaled else slope
    if order:
        away = op.Greater(op.Abs(x), float(dtype(x).eps))
        slope = op.Where(away, slope - y / op.Where(away, x, 1), 0.5)
    return dy * slope
