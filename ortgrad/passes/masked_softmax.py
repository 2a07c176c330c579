"""Keeping the NaN of a fully masked softmax row out of the gradients, if the model discards it."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import Node, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import attribute, inputs, opset


def guard_softmax(op: Builder) -> None:
    """Guard each Softmax whose result goes into a Where.

    Exported attention takes the softmax of fully masked rows, and replaces the NaN with a Where.
    PyTorch's attention has a zero gradient there, but the chain rule would give NaN.
    """
    for node in list(op.graph):
        for body in walk.subgraphs(node):
            guard_softmax(Builder(body, op))
        is_softmax = (node.domain, node.op_type) == ("", "Softmax") and opset(node) >= 13
        if is_softmax and _feeds_where(node.outputs[0]):
            rewrite(op, node, _guarded)


def _feeds_where(y: Value) -> bool:
    return any(
        use.node.op_type == "Where"
        or (use.node.op_type in ("Cast", "Identity") and _feeds_where(use.node.outputs[0]))
        for use in y.uses()
    )


def _guarded(op: Builder, node: Node) -> Any:
    """A Softmax with the same values, whose NaN rows come from a constant."""
    x, axis = inputs(node)[0], attribute(node, "axis", -1)
    masked = op.Equal(op.ReduceMax(x, [axis]), -math.inf)
    y = op.Where(masked, math.nan, op.Softmax(op.Where(masked, 0, x), axis=axis))
    y.name = node.outputs[0].name  # The user may have named this value in `of` or `wrt`.
    return y
