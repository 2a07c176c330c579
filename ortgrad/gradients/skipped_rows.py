"""Gradients of the products that skip unneeded rows."""

from __future__ import annotations

from typing import Any

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_differentiable_inputs, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.values import DOMAIN, attribute, inputs, produced_by, rank
from ortgrad.ops.routing import keep_where
from ortgrad.ops.skipped_rows import linear_cross_entropy

register_differentiable_inputs("LinearCrossEntropy", (0, 1, 4), DOMAIN)


@register_gradient("GemmOnRows", DOMAIN)
def gemm_on_rows(op: Builder, node: Node, dy: Value) -> Gradients:
    (a, b, _, bias), flipped = inputs(node, 4), attribute(node, "flipped")
    da = op.Gemm(dy, b, transB=not flipped) if op.wants(a) else None
    db = op.Gemm(*((dy, a) if flipped else (a, dy)), transA=1) if op.wants(b) else None
    return da, db, None, None if bias is None else dy


@register_gradient("LinearCrossEntropy", DOMAIN)
def linear_cross_entropy_(op: Builder, node: Node, dy: Value, *unused: None) -> Gradients:
    """Scale the gradients that the forward node computed, or else compute them now.

    The forward node computes gradients only if a sum is its sole consumer, so `dy` is then uniform.
    """
    x, w, classes, weights, bias = inputs(node, 5)
    grads: dict[int, Any] = dict(zip(attribute(node, "gradients"), node.outputs[1:], strict=True))
    if grads:
        # A mean over no labels has an infinite cotangent, and a gradient of zero.
        has_labels = op.Greater(op.ReduceSum(op.Abs(weights), keepdims=0), 0)
        scale = keep_where(op, _element(op, dy), has_labels)
        grads = {i: d * scale for i, d in grads.items()}
    else:
        wanted = [i for i, value in enumerate((x, w, bias)) if op.wants(value)]
        scaled = keep_where(op, weights * dy, op.Not(op.Equal(weights, 0)))
        _, *results = as_tuple(
            linear_cross_entropy(op, x, w, classes, scaled, bias, gradients=wanted)
        )
        grads = dict(zip(wanted, results, strict=True))
    return grads.get(0), grads.get(1), None, None, grads.get(2), None


def _element(op: Builder, uniform: Value) -> Value:
    """The scalar that every element of `uniform` equals."""
    expansion = produced_by(uniform, "Expand")
    if expansion and not rank(inputs(expansion)[0]):
        return inputs(expansion)[0]
    return op.ReduceMean(uniform, keepdims=0)
