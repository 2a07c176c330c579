"""Helpers for an axis, or an axis's length, that may be unknown until the graph runs."""

from __future__ import annotations

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, Symbolic
from ortgrad.graph.values import attribute, inputs, opset, scalar


def as_size(op: Builder, value: Value) -> Size:
    """A one-element value as a size, which is an int if the value is constant."""
    known = scalar(value)
    return Symbolic(op, op.Reshape(op.cast(value, DataType.INT64), [1])) if known is None else known


def length_of(op: Builder, x: Value, axis: Size) -> Size:
    if isinstance(axis, int):
        return op.size(x, axis)
    return Symbolic(op, op.Gather(op.Shape(x), [axis]))


def fit_length(op: Builder, x: Value, axis: Size, length: Size) -> Value:
    """Crop or zero-pad one axis to `length`."""
    extra = length - length_of(op, x, axis)
    return x if extra == 0 else op.Pad(x, [0, extra], None, [axis])


def transform_axis(op: Builder, node: Node) -> Size:
    """The axis of a DFT node, which is an attribute before opset 20 and an input from then on."""
    if (axis := inputs(node, 3)[2]) is not None:
        return as_size(op, axis)
    return attribute(node, "axis", 1) if opset(node) < 20 else -2
