"""Products of many factors. None divides by a zero, and a zero hides what overflows beside it."""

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
    """A term that has a zero factor. It is kept for its slope, unless that has made it NaN."""
    finite = op.Less(op.Abs(term), math.inf)
    return keep_where(op, term, finite if where is None else op.Or(finite, op.Not(where)))


@register_gradient("ReduceProd")
def reduce_prod(op: Builder, node: Node, dy: Value) -> Gradients:
    """The product of the other elements."""
    r = Reduction(op, node)
    zero = op.Equal(r.x, 0)
    flags, nonzero = op.cast_like(zero, dy), op.Where(zero, 1, r.x)
    others = r.again("ReduceProd", nonzero) / nonzero
    # A single zero among the others is worth 0 but has a slope, which a second derivative needs.
    zeros = keep_where(op, r.x, zero)
    other_zero = r.again("ReduceSum", zeros) - zeros
    count = r.again("ReduceSum", flags) - flags
    factor = op.Where(op.Equal(count, 0), 1, keep_where(op, other_zero, op.Equal(count, 1)))
    return r.restore(dy) * (_vanishing(op, others, op.Greater(count, 0)) * factor)


@register_gradient("Prod", DOMAIN)
def prod(op: Builder, node: Node, dy: Value) -> Gradients:
    """As in PyTorch: a quotient, unless there is a zero anywhere in the tensor."""
    x, axis = inputs(node)[0], attribute(node, "axis")
    zeros = op.ReduceSum(op.cast(op.Equal(x, 0), DataType.INT64), keepdims=0)
    quick, safe = op.subgraph(), op.subgraph()

    def flipped(x: Value) -> Value:
        return safe.like(safe.Slice(x, [-1], [-INT64_MAX], [axis], [-1]), x)

    def before(x: Value) -> Value:
        padded = safe.Pad(safe.cast(x, DataType.DOUBLE), [1, 0], 1, [axis])
        shifted = safe.like(safe.Slice(padded, [0], [-1], [axis]), x)
        return safe.cast_like(running_product(safe, shifted, axis=axis), x)

    scanned = safe.Mul(dy, safe.Mul(before(x), flipped(before(flipped(x)))))
    if attribute(node, "whole"):
        scanned = _vanishing(safe, scanned, safe.Greater(zeros, 1))
    quotient = quick.Mul(dy, quick.Div(node.outputs[0], x))
    branches = {"then_branch": safe.finish(scanned), "else_branch": quick.finish(quotient)}
    return op.If(op.Greater(zeros, 0), **branches)


@register_gradient("CumProd")
@register_gradient("RunningProduct", DOMAIN)
def cumprod(op: Builder, node: Node, dy: Value) -> Gradients:
    """Each factor gets the products that it is in, without itself."""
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
    # The other zero of a pair is worth 0 but has a slope, which a second derivative needs.
    paired = _vanishing(op, paired)
    both = paired * op.CumSum(zeros, axis, **settings)
    at_zero = later(alone + both) - zeros * later(paired)
    earlier = op.CumSum(flags, axis, **settings | {"exclusive": 1})
    dx = op.Where(zero, at_zero, later(terms) / nonzero)
    return _vanishing(op, dx, op.Greater(earlier, 0))
