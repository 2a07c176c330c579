"""The gradient of Einsum: for each operand, an Einsum of the cotangent and the other operands."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.shape_rules import subscripts
from ortgrad.graph.values import inputs, rank, same_shape
from ortgrad.ops.routing import keep_where

Labelled = tuple[str, Value]


@register_gradient("Einsum")
def einsum(op: Builder, node: Node, dy: Value) -> Gradients:
    terms, result = subscripts(node)
    operands = list(zip(terms, inputs(node), strict=True))
    return [
        _gradient(op, term, x, [(result, dy), *operands[:i], *operands[i + 1 :]])
        if op.wants(x)
        else None
        for i, (term, x) in enumerate(operands)
    ]


def _gradient(op: Builder, term: str, x: Value, others: list[Labelled]) -> Value:
    elsewhere = "".join(letters for letters, _ in others)
    kept = [axis for axis, c in enumerate(term) if c in elsewhere and term.index(c) == axis]
    dx = _contract(op, others, "".join(term[axis] for axis in kept))
    # The gradient is constant along an axis that is summed out, or that the others broadcast.
    if len(kept) < len(term):
        dx = op.Unsqueeze(dx, [axis for axis in range(len(term)) if axis not in kept])
    if not same_shape(dx, x):
        dx = op.Expand(dx, op.shape(x))
    for axis, c in enumerate(term):
        if term.index(c) != axis:  # A repeated letter reads only a diagonal.
            dx = keep_where(
                op, dx, op.Equal(*(_positions(op, x, a) for a in (term.index(c), axis)))
            )
    return dx


def _contract(op: Builder, operands: list[Labelled], result: str) -> Value:
    terms, values = zip(*operands, strict=True)
    if terms == (result,):
        return values[0]
    return op.Einsum(*values, equation=f"{','.join(terms)}->{result}")


def _positions(op: Builder, x: Value, axis: int) -> Value:
    """Each element's position on one axis of `x`, shaped to broadcast."""
    size = op.size(x, axis)
    return op.reshape(op.arange(size), [size, *[1] * (rank(x) - axis - 1)])
