"""Gradients of Pair and Unpair. The two parts' gradients form PyTorch's complex gradient."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN
from ortgrad.ops.complex_pairs import pair, unpair


@register_gradient("Pair", DOMAIN)
def pair_(op: Builder, node: Node, dy: Value) -> Gradients:
    return unpair(op, dy)


@register_gradient("Unpair", DOMAIN)
def unpair_(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    return pair(op, *(dy or op.zeros_like(y) for y, dy in zip(node.outputs, dys, strict=True)))
