"""Element-wise functions whose derivative a translation has spelt out."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_carriers, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.operators.flow import scale_where
from ortgrad.graph.values import DOMAIN, attribute

register_carriers("WithSlopes", (1, 3, 5), DOMAIN)
register_carriers("ArgExtremum", (), DOMAIN)


@register_gradient("WithSlopes", DOMAIN)
def with_slopes(op: Builder, node: Node, dy: Value) -> Gradients:
    return [None, *(d for slope in node.inputs[2::2] for d in (op.Mul(dy, slope), None))]


@register_gradient("ScaleWhere", DOMAIN)
def dropout(op: Builder, node: Node, dy: Value) -> Gradients:
    return scale_where(op, dy, node.inputs[1], scale=attribute(node, "scale"))
