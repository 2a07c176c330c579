"""The gradient of Eliminate, which solves linear systems and gives determinants."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN, inputs
from ortgrad.ops.linear_solves import eliminate, identity_like, transposed


@register_gradient("Eliminate", DOMAIN)
def eliminate_(
    op: Builder, node: Node, dx: Value | None, d_log: Value | None, d_pivots: None
) -> Gradients:
    a = transposed(op, inputs(node)[0])
    da = db = None
    if dx is not None:
        db = eliminate(op, a, dx)[0]
        da = -op.MatMul(db, transposed(op, node.outputs[0]))
    if d_log is not None:
        term = d_log * eliminate(op, a, identity_like(op, a))[0]
        da = term if da is None else da + term
    return da, db
