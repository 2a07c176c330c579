"""Partial shapes: what several shapes have in common, as in a loop's state or a sequence."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Literal

import onnx_ir as ir
from onnx_ir import Node, Value

from ortgrad.graph import notes
from ortgrad.graph.values import Dim, attribute, constant, inputs

# None is a dimension or a rank that varies. "empty" is the shape of a sequence with no tensors.
PartialShape = tuple[Dim | None, ...] | Literal["empty"] | None


def is_sequence(value: Value) -> bool:
    return isinstance(value.type, ir.SequenceType)


def is_tensor(value: Value) -> bool:
    return not isinstance(value.type, ir.SequenceType | ir.OptionalType)


def partial_shape(value: Value) -> PartialShape:
    if is_sequence(value):
        return notes.ELEMENT_SHAPE.of(value)
    return None if value.shape is None else value.shape.dims


def static_part(shape: PartialShape) -> PartialShape:
    if not isinstance(shape, tuple):
        return shape
    return tuple(dim if isinstance(dim, int) else None for dim in shape)


def join(shapes: Iterable[PartialShape]) -> PartialShape:
    """Return the partial shape that all the shapes have in common."""
    return functools.reduce(_common, shapes)


def _common(a: PartialShape, b: PartialShape) -> PartialShape:
    if a == "empty" or b == "empty":
        return b if a == "empty" else a
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x is not None and x == y else None for x, y in zip(a, b, strict=True))


def stacked(shape: PartialShape, length: Dim | None, axis: int = 0) -> PartialShape:
    if not isinstance(shape, tuple):
        return None
    axis %= len(shape) + 1
    return (*shape[:axis], length, *shape[axis:])


def unstacked(shape: PartialShape, axis: int) -> PartialShape:
    if not isinstance(shape, tuple) or not shape:
        return None
    axis %= len(shape)
    return (*shape[:axis], *shape[axis + 1 :])


def of_sequence_operator(node: Node) -> PartialShape:
    """The partial shape of the result of an operator that makes or reads a sequence."""
    if node.op_type == "SequenceEmpty":
        return "empty"
    if node.op_type in ("SequenceConstruct", "SequenceInsert"):
        count = 2 if node.op_type == "SequenceInsert" else None
        return join(map(partial_shape, inputs(node, count)))
    shape, axis = partial_shape(inputs(node)[0]), attribute(node, "axis", 0)
    if node.op_type == "ConcatFromSequence":
        return stacked(shape if attribute(node, "new_axis") else unstacked(shape, axis), None, axis)
    if node.op_type == "SplitToSequence" and isinstance(shape, tuple):
        split, rest = inputs(node, 2)[1], unstacked(shape, axis)
        if (squeezed := drops_axis(node)) is None:
            return None
        size = 1 if split is None else _piece_length(shape[axis], split)
        return rest if squeezed else stacked(rest, size, axis)
    return shape


def drops_axis(node: Node) -> bool | None:
    """Whether a SplitToSequence's pieces lose the axis, or None if that is not known.

    The specification does not say so, but they also lose it for a scalar `split`. `unbind` is
    exported in that form.
    """
    split = inputs(node, 2)[1]
    if attribute(node, "keepdims", 1):
        return False
    return split is None or (None if split.shape is None else len(split.shape) == 0)


def _piece_length(length: Dim | None, split: Value) -> int | None:
    """The length of the pieces, if they all have the same length."""
    sizes = constant(split)
    if sizes is None or len(set(sizes.flat)) != 1:
        return None
    size = int(sizes.flat[0])
    return size if sizes.ndim or (isinstance(length, int) and size and not length % size) else None
