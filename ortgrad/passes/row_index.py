"""Finding the rows that a Spread or a Pad fills, and moving between them and the whole tensor."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, Symbolic, product
from ortgrad.graph.values import attribute, dims, dtype, inputs, made_by, rank
from ortgrad.graph.windows import shaped


def known_sizes(op: Builder, x: Value) -> list[Size] | None:
    """The sizes of `x`, if they can be had without computing it."""
    sizes: list[Any] = [op.resolve(dim) for dim in dims(x)]
    return None if any(size is None for size in sizes) else sizes


def row_indices(spread: Node) -> Value:
    """The indices, without an Expand that repeats them along the rows."""
    indices = inputs(spread)[1]
    narrow = inputs(repeated)[0] if (repeated := made_by(indices, "Expand")) else indices
    return narrow if narrow.shape and dims(narrow)[-1] == 1 else indices


class RowIndex:
    """Methods take an `op` of their own, which may be that of an If's branch."""

    def __init__(self, op: Builder, source: Node) -> None:
        self._op, self._source = op, source
        *leading, _ = op.sizes(source.outputs[0])
        *given, _ = op.sizes(inputs(source)[0])
        self._total, self._given = product(leading), product(given)
        if source.op_type == "Pad":  # For each row of the result, its row of the input from 1 on.
            numbers = op.reshape(op.Range(1, self._given + 1, 1), [*given, 1])
            self._numbers = op.reshape(op.Pad(numbers, *source.inputs[1:]), [self._total])
            flags = op.Min(self._numbers, 1)
        else:  # For each element of the input, its row of the result.
            self._numbers = self._destinations(given, leading)
            flat, zeros = op.Reshape(self._numbers, [-1]), op.full([self._total], 0, DataType.INT64)
            flags = op.ScatterElements(zeros, flat, op.full(op.Shape(flat), 1, DataType.INT64))
        self._chosen = op.Squeeze(op.NonZero(flags), [0])
        self.count = Symbolic(op, op.Shape(self._chosen))
        shaped(self._chosen, [self.count])
        # Each row's place among the chosen ones from 1 on, and 0 for the others.
        self._places = op.Mul(op.CumSum(flags, 0), flags)

    def _destinations(self, given: list[Size], leading: list[Size]) -> Value:
        op, axis = self._op, attribute(self._source, "axis")
        indices = op.Expand(op.cast(row_indices(self._source), DataType.INT64), [*given, 1])
        numbers = op.Mul(op.Mod(indices, leading[axis]), product(leading[axis + 1 :]))
        for other, length in enumerate(given):
            if other != axis:
                steps = op.Mul(op.arange(length), product(leading[other + 1 :]))
                numbers = op.Add(numbers, op.reshape(steps, [length, *[1] * (len(given) - other)]))
        return numbers

    def are_few(self) -> Value:
        op, count = self._op, self._op.value(self.count)
        return op.And(op.Greater(count, 0), op.Less(op.Mul(count, 4), self._total * 3))

    def compact(self, op: Builder) -> Value:
        """The chosen rows of the source's result."""
        x, sizes = inputs(self._source)[0], [self.count, op.size(self._source.outputs[0], -1)]
        rows = op.reshape(x, matrix := [self._given, op.size(x, -1)])
        if self._source.op_type == "Pad":
            return shaped(op.Gather(rows, op.Sub(op.Gather(self._numbers, self._chosen), 1)), sizes)
        places = op.Expand(op.Sub(op.Gather(self._places, self._numbers), 1), op.shape(x))
        zeros = op.full(sizes, 0, dtype(x))
        filled = op.ScatterElements(zeros, op.reshape(places, matrix), rows, reduction="add")
        return shaped(filled, sizes)

    def take(self, op: Builder, x: Value, like: Value) -> Value:
        """The chosen rows of `x`, which broadcasts to `like`."""
        if all(dim == 1 for dim in dims(x)[:-1]):
            return x if rank(x) < 3 else op.reshape(x, [op.size(x, -1)])
        width = op.size(x, -1)
        if dims(x)[:-1] != dims(like)[:-1]:
            x = op.Expand(x, [*op.sizes(like)[:-1], 1])
        return op.Gather(op.reshape(x, [self._total, width]), self._chosen)

    def dense(self, op: Builder, rows: Value, like: Value) -> Value:
        """The chosen rows among zeros, in the shape of `like`."""
        sizes = op.sizes(like)
        padded = op.Concat(op.full([1, sizes[-1]], 0, dtype(like)), rows, axis=0)
        return op.reshape(op.Gather(padded, self._places), sizes)
