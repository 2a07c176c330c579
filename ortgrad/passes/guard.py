"""Keeping a NaN that the model throws away out of its gradients."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import Node, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import attribute, inputs, opset


def guard_softmax(op: Builder) -> None:
    """Exported attention takes the softmax of fully masked rows, and lets a Where replace the NaN.

    The operator that it stood for has a zero gradient there, but the chain rule would give NaN.
    """
    for node in list(op.graph):
        for body in walk.subgraphs(node):
            guard_softmax(Builder(body, op))
        is_softmax = (node.domain, node.op_type) == ("", "Softmax") and opset(node) >= 13
        if is_softmax and _is_replaced(node.outputs[0]):
            rewrite(op, node, _guarded)


def _is_replaced(y: Value) -> bool:
    return any(
        use.node.op_type == "Where"
        or (use.node.op_type in ("Cast", "Identity") and _is_replaced(use.node.outputs[0]))
        for use in y.uses()
    )


def _guarded(op: Builder, node: Node) -> Any:
    """The same values, with the NaN put in as a constant."""
    x, axis = inputs(node)[0], attribute(node, "axis", -1)
    masked = op.Equal(op.ReduceMax(x, [axis]), -math.inf)
    y = op.Where(masked, math.nan, op.Softmax(op.Where(masked, 0, x), axis=axis))
    y.name = node.outputs[0].name  # `of` or `wrt` may have it.
    return y
