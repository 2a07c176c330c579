"""Sums and zeros of ONNX sequences, for their cotangents, and the body of SequenceMap."""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import Graph, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator, register_body
from ortgrad.graph.loops import initializers, repeat
from ortgrad.graph.partial_shapes import is_sequence, is_tensor
from ortgrad.graph.values import dtype


def add(op: Builder, a: Value, b: Value) -> Value:
    """The sum of two tensors or of two sequences."""
    return sequence_add(op, a, b) if is_sequence(a) else op.Add(a, b)


def zeros_like(op: Builder, x: Value) -> Value:
    """The zero cotangent of a tensor or of a sequence."""
    if is_sequence(x):
        return sequence_zeros(op, x)
    if not is_tensor(x):
        raise UnsupportedError(
            f"{x.name!r} is an Optional, which may have no element to shape a zero gradient by",
            remedy="Unwrap it with OptionalGetElement first.",
        )
    return op.zeros_like(x)


def empty_like(op: Builder, x: Value) -> Value:
    return op.SequenceEmpty(dtype=dtype(x))


def extend(op: Builder, start: Value, count: Value, item: Callable[..., Value]) -> Value:
    """The sequence `start`, followed by `item(op, i)` for each `i` below `count`."""
    return repeat(op, count, [start], lambda op, i, done: op.SequenceInsert(done, item(op, i)))[0]


@operator
def sequence_add(op: Builder, a: Value, b: Value) -> Value:
    def item(op: Builder, i: Value) -> Value:
        return op.SequenceAt(a, i) + op.SequenceAt(b, i)

    return extend(op, empty_like(op, a), op.SequenceLength(a), item)


@operator
def sequence_zeros(op: Builder, x: Value) -> Value:
    def item(op: Builder, i: Value) -> Value:
        return op.zeros_like(op.SequenceAt(x, i))

    return extend(op, empty_like(op, x), op.SequenceLength(x), item)


@register_body("SequenceMap", "", stock=True)
def sequence_map(op: Builder, *operands: Value, body: Graph) -> tuple[Value, ...]:
    def step(op: Builder, i: Value, *done: Value) -> list[Value]:
        mapping = {
            inner: op.like(op.SequenceAt(x, i), inner) if is_sequence(x) else x
            for inner, x in zip(body.inputs, operands, strict=True)
        }
        mapping.update(initializers(op, body))
        op.copy(body, mapping)
        return [op.SequenceInsert(s, mapping[y]) for s, y in zip(done, body.outputs, strict=True)]

    empties = [empty_like(op, y) for y in body.outputs]
    return repeat(op, op.SequenceLength(operands[0]), empties, step)
