"""The gradient of a linear recurrence."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN, attribute, inputs
from ortgrad.ops.scans import linear_scan, pad_step, without_step


@register_gradient("LinearScan", DOMAIN)
def linear_scan_(op: Builder, node: Node, dy: Value) -> Gradients:
    """The gate `a[t]` joins step `t - 1` of the forward scan to step `t` of the reverse one."""
    (a, _), y = inputs(node), node.outputs[0]
    axis, reverse = attribute(node, "axis"), attribute(node, "reverse")
    db = linear_scan(op, a, dy, axis=axis, reverse=1 - reverse)
    if not op.wants(a):
        return [None, db]
    forth, back = (db, y) if reverse else (y, db)
    previous = pad_step(op, without_step(op, forth, axis, first=False), axis, first=True)
    return [op.like(previous, a) * back, db]
