"""Products that leave out the rows that nothing needs."""

from __future__ import annotations

from typing import Any

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_differentiable_inputs, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.values import DOMAIN, attribute, inputs, made_by, rank
from ortgrad.ops.routing import keep_where
from ortgrad.ops.rows import linear_cross_entropy

register_differentiable_inputs("LinearCrossEntropy", (0, 1, 4), DOMAIN)


@register_gradient("GemmOnRows", DOMAIN)
def gemm_on_rows(op: Builder, node: Node, dy: Value) -> Gradients:
    (a, b, _, bias), flipped = inputs(node, 4), attribute(node, "flipped")
    da = op.Gemm(dy, b, transB=not flipped) if op.wants(a) else None
    db = op.Gemm(*((dy, a) if flipped else (a, dy)), transA=1) if op.wants(b) else None
    return da, db, None, None if bias is None else dy


@register_gradient("LinearCrossEntropy", DOMAIN)
def head(op: Builder, node: Node, dy: Value, *unused: None) -> Gradients:
    """A node that has gradients among its results is read only by a sum, so `dy` is uniform."""
    x, w, classes, weights, bias = inputs(node, 5)
    found: dict[int, Any] = dict(zip(attribute(node, "gradients"), node.outputs[1:], strict=True))
    if found:
        # A mean over no labels has an infinite cotangent, and a gradient of zero.
        counts = op.Greater(op.ReduceSum(op.Abs(weights), keepdims=0), 0)
        scale = keep_where(op, _element(op, dy), counts)
        found = {i: d * scale for i, d in found.items()}
    else:
        wanted = [i for i, value in enumerate((x, w, bias)) if op.wants(value)]
        scaled = keep_where(op, weights * dy, op.Not(op.Equal(weights, 0)))
        _, *results = as_tuple(
            linear_cross_entropy(op, x, w, classes, scaled, bias, gradients=wanted)
        )
        found = dict(zip(wanted, results, strict=True))
    return found.get(0), found.get(1), None, None, found.get(2), None


def _element(op: Builder, uniform: Value) -> Value:
    expansion = made_by(uniform, "Expand")
    if expansion and not rank(inputs(expansion)[0]):
        return inputs(expansion)[0]
    return op.ReduceMean(uniform, keepdims=0)
