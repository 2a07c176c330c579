"""Gradients of products and cumulative products.

No template divides by zero. A product with a zero factor is zero even if its other factors
overflow.
"""

from __future__ import annotations

import math

from onnx_ir import DataType, Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.gradients.reductions import Reduction
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN, INT64_MAX, attribute, attributes, inputs
from ortgrad.ops.routing import keep_where
from ortgrad.ops.scans import running_product


def _vanishing(op: Builder, term: Value, where: Value | None = None) -> Value:
    """Replace `term` by 0 if it is not finite, in the places `where` it has a zero factor.

    A finite term is kept, since a second derivative needs its slope.
    """
    finite = op.Less(op.Abs(term), math.inf)
    return keep_where(op, term, finite if where is None else op.Or(finite, op.Not(where)))


@register_gradient("ReduceProd")
def reduce_prod(op: Builder, node: Node, dy: Value) -> Gradients:
    """Each element's derivative is the product of the other elements."""
    r = Reduction(op, node)
    zero = op.Equal(r.x, 0)
    flags, nonzero = op.cast_like(zero, dy), op.Where(zero, 1, r.x)
    others = r.reduce("ReduceProd", nonzero) / nonzero
    # If exactly one other factor is zero, it stays in the product for the second derivative.
    zeros = keep_where(op, r.x, zero)
    other_zero = r.reduce("ReduceSum", zeros) - zeros
    count = r.reduce("ReduceSum", flags) - flags
    factor = op.Where(op.Equal(count, 0), 1, keep_where(op, other_zero, op.Equal(count, 1)))
    return r.restore(dy) * (_vanishing(op, others, op.Greater(count, 0)) * factor)


@register_gradient("Prod", DOMAIN)
def prod(op: Builder, node: Node, dy: Value) -> Gradients:
    """As in PyTorch, divide `y` by `x`, unless there is a zero anywhere in the tensor."""
    x, axis = inputs(node)[0], attribute(node, "axis")
    zeros = op.ReduceSum(op.cast(op.Equal(x, 0), DataType.INT64), keepdims=0)
    quick, safe = op.subgraph(), op.subgraph()

    def flipped(x: Value) -> Value:
        return safe.like(safe.Slice(x, [-1], [-INT64_MAX], [axis], [-1]), x)

    def before(x: Value) -> Value:
        padded = safe.Pad(safe.cast(x, DataType.DOUBLE), [1, 0], 1, [axis])
        shifted = safe.like(safe.Slice(padded, [0], [-1], [axis]), x)
        return safe.cast_like(running_product(safe, shifted, axis=axis), x)

    scanned = dy * (before(x) * flipped(before(flipped(x))))
    if attribute(node, "whole"):
        scanned = _vanishing(safe, scanned, safe.Greater(zeros, 1))
    quotient = dy * quick.Div(node.outputs[0], x)  # `y / x` would be emitted outside the branch.
    branches = {"then_branch": safe.finish(scanned), "else_branch": quick.finish(quotient)}
    return op.If(op.Greater(zeros, 0), **branches)


@register_gradient("CumProd")
@register_gradient("RunningProduct", DOMAIN)
def cumprod(op: Builder, node: Node, dy: Value) -> Gradients:
    """A factor's gradient sums the products that contain it, each with that factor left out."""
    (x, axis), settings = inputs(node, 2), attributes(node)
    zero = op.Equal(x, 0)
    nonzero, zeros = op.Where(zero, 1, x), keep_where(op, x, zero)
    if node.domain:
        axis = settings.pop("axis")
        rest = dy * running_product(op, nonzero, axis=axis)
    else:
        rest = dy * op.CumProd(nonzero, axis, **settings)

    def later(terms: Value) -> Value:
        return op.CumSum(terms, axis, **settings | {"reverse": not settings.get("reverse")})

    flags = op.cast(zero, DataType.INT64)
    count = op.CumSum(flags, axis, **settings)
    terms = _vanishing(op, dy * node.outputs[0], op.Greater(count, 0))
    alone, paired = (keep_where(op, rest, op.Equal(count, n)) for n in (1, 2))
    # Where a product has two zeros, the other zero stays in it for the second derivative.
    paired = _vanishing(op, paired)
    both = paired * op.CumSum(zeros, axis, **settings)
    at_zero = later(alone + both) - zeros * later(paired)
    earlier = op.CumSum(flags, axis, **settings | {"exclusive": 1})
    dx = op.Where(zero, at_zero, later(terms) / nonzero)
    return _vanishing(op, dx, op.Greater(earlier, 0))
