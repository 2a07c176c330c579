"""Gradients of GroupedProduct and GroupedOuter, which are made of the same two operators."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN, attribute, inputs
from ortgrad.ops.grouped_products import grouped_outer, grouped_product


@register_gradient("GroupedProduct", DOMAIN)
def grouped_product_(op: Builder, node: Node, dy: Value) -> Gradients:
    (x, weights, ends), flipped = inputs(node), attribute(node, "flipped")
    dx = grouped_product(op, dy, weights, ends, flipped=not flipped)
    return dx, grouped_outer(op, *((dy, x) if flipped else (x, dy)), ends), None


@register_gradient("GroupedOuter", DOMAIN)
def grouped_outer_(op: Builder, node: Node, dy: Value) -> Gradients:
    a, b, ends = inputs(node)
    da = grouped_product(op, b, dy, ends, flipped=True)
    return da, grouped_product(op, a, dy, ends, flipped=False), None
