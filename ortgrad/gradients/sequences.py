"""Gradients of the operators on sequences and optional values.

The cotangent of a sequence is a sequence of the same shapes. That of an optional value is the
cotangent of its element.
"""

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
from ortgrad.graph.loops import repeat
from ortgrad.graph.partial_shapes import drops_axis
from ortgrad.graph.values import DOMAIN, attribute, inputs
from ortgrad.ops.sequences import zeros_like

register_zero("SequenceZeros", domain=DOMAIN)
register_differentiable_inputs("SequenceZeros", (), DOMAIN)


@register_gradient("SequenceAdd", DOMAIN)
def sequence_add(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy, dy


@register_gradient("Optional")
@register_gradient("OptionalGetElement")
def optional(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy


@register_gradient("SequenceConstruct")
def sequence_construct(op: Builder, node: Node, dy: Value) -> Gradients:
    return [op.SequenceAt(dy, i) for i in range(len(node.inputs))]


@register_gradient("SequenceAt")
def sequence_at(op: Builder, node: Node, dy: Value) -> Gradients:
    x, position = inputs(node)
    others = op.SequenceErase(zeros_like(op, x), position)
    return op.SequenceInsert(others, dy, _from_start(op, x, position))


@register_gradient("SequenceInsert")
def sequence_insert(op: Builder, node: Node, dy: Value) -> Gradients:
    position = inputs(node, 3)[2]
    if position is None:
        return op.SequenceErase(dy), op.SequenceAt(dy, -1)
    # A negative position refers to the sequence before the insertion, which was one shorter.
    position = position - op.cast_like(op.Less(position, 0), position)
    return op.SequenceErase(dy, position), op.SequenceAt(dy, position)


@register_gradient("SequenceErase")
def sequence_erase(op: Builder, node: Node, dy: Value) -> Gradients:
    x, position = inputs(node, 2)
    zero = op.zeros_like(op.SequenceAt(x, position or -1))
    return op.SequenceInsert(dy, zero, position and _from_start(op, x, position))


def _from_start(op: Builder, x: Value, position: Value) -> Value:
    return op.Mod(position, op.cast_like(op.SequenceLength(x), position))


@register_gradient("SplitToSequence")
def split_to_sequence(op: Builder, node: Node, dy: Value) -> Gradients:
    if (squeezed := drops_axis(node)) is None:
        raise UnsupportedError("the rank of `split` is unknown", remedy="Declare it in the model.")
    return op.ConcatFromSequence(dy, axis=attribute(node, "axis", 0), new_axis=squeezed)


@register_gradient("ConcatFromSequence")
def concat_from_sequence(op: Builder, node: Node, dy: Value) -> Gradients:
    x, axis = inputs(node)[0], attribute(node, "axis")
    if attribute(node, "new_axis"):
        return op.SplitToSequence(dy, axis=axis, keepdims=0)

    def length(op: Builder, i: Value) -> Value:
        return op.Gather(op.Shape(op.SequenceAt(x, i)), axis)

    return op.SplitToSequence(dy, *repeat(op, op.SequenceLength(x), [], length), axis=axis)
