"""Gradients of operators that pass a gradient on, mask it or stop it."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import (
    Gradients,
    register_differentiable_inputs,
    register_gradient,
    register_zero,
)
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN, attribute, dtype, inputs
from ortgrad.ops.routing import keep_where, scale_where

register_zero("Ceil", "Floor", "Hardmax", "Round", "Sign")

# These read only the shape or the type of a float input, or draw at random.
for _name in ("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike"):
    register_zero(_name)
    register_differentiable_inputs(_name, ())
register_differentiable_inputs("CastLike", (0,))
register_zero("StopGradient", domain=DOMAIN)
register_differentiable_inputs("StopGradient", (), DOMAIN)
register_differentiable_inputs("StraightThrough", (1,), DOMAIN)
register_differentiable_inputs("WithSlopes", (1, 3, 5), DOMAIN)
register_differentiable_inputs("RequiresGradLike", (0,), DOMAIN)
register_differentiable_inputs("DividePositiveGrad", (0,), DOMAIN)
register_differentiable_inputs("FromSaved", (0,), DOMAIN)
register_differentiable_inputs("ArgExtremum", (), DOMAIN)


@register_gradient("Identity")
@register_gradient("FromSaved", DOMAIN)
@register_gradient("DependsOn", DOMAIN)
@register_gradient("RequiresGradLike", DOMAIN)
def identity(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy


@register_gradient("Cast")
@register_gradient("CastLike")
def cast(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.cast_like(dy, inputs(node)[0])


@register_gradient("BitCast")
def bit_cast(op: Builder, node: Node, dy: Value) -> Gradients:
    if dtype(dy) != dtype(inputs(node)[0]):
        raise UnsupportedError("reading bits as another type has no derivative", remedy="Use Cast.")
    return dy


@register_gradient("StraightThrough", DOMAIN)
def straight_through(op: Builder, node: Node, dy: Value) -> Gradients:
    return None, dy


@register_gradient("DividePositiveGrad", DOMAIN)
def share(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.Where(op.Greater(dy, 0), dy / node.inputs[1], dy)


@register_gradient("KeepWhere", DOMAIN)
def keep(op: Builder, node: Node, dy: Value) -> Gradients:
    return keep_where(op, dy, node.inputs[1])


@register_gradient("Where")
def where(op: Builder, node: Node, dy: Value) -> Gradients:
    condition = node.inputs[0]
    return None, keep_where(op, dy, condition), keep_where(op, dy, op.Not(condition))


@register_gradient("WithSlopes", DOMAIN)
def with_slopes(op: Builder, node: Node, dy: Value) -> Gradients:
    return [None, *(d for slope in node.inputs[2::2] for d in (dy * slope, None))]


@register_gradient("ScaleWhere", DOMAIN)
def dropout(op: Builder, node: Node, dy: Value) -> Gradients:
    return scale_where(op, dy, node.inputs[1], scale=attribute(node, "scale"))
