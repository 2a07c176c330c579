"""Finding the rows that a Spread or a Pad fills, and moving them to and from the dense tensor."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, Symbolic, product
from ortgrad.graph.values import attribute, dims, dtype, inputs, produced_by, rank
from ortgrad.graph.windows import with_shape


def known_sizes(op: Builder, x: Value) -> list[Size] | None:
    """The sizes of `x`, if they are known without computing `x`."""
    sizes: list[Any] = [op.resolve(dim) for dim in dims(x)]
    return None if any(size is None for size in sizes) else sizes


def row_indices(spread: Node) -> Value:
    """A Spread's indices, without the Expand that repeats them along each row."""
    indices = inputs(spread)[1]
    narrow = inputs(repeated)[0] if (repeated := produced_by(indices, "Expand")) else indices
    return narrow if narrow.shape and dims(narrow)[-1] == 1 else indices


class RowIndex:
    """The rows that a Spread or a Pad fills, called the chosen rows, as values in the graph.

    Some methods take a builder, since they may emit into a branch of an If.
    """

    def __init__(self, op: Builder, source: Node) -> None:
        self._op, self._source = op, source
        *leading, _ = op.sizes(source.outputs[0])
        *input_leading, _ = op.sizes(inputs(source)[0])
        self._total, self._input_rows = product(leading), product(input_leading)
        if source.op_type == "Pad":  # Number the input's rows from 1, so that 0 marks padding.
            numbers = op.reshape(op.Range(1, self._input_rows + 1, 1), [*input_leading, 1])
            self._numbers = op.reshape(op.Pad(numbers, *source.inputs[1:]), [self._total])
            flags = op.Min(self._numbers, 1)
        else:
            self._numbers = self._destinations(input_leading, leading)
            flat, zeros = op.Reshape(self._numbers, [-1]), op.full([self._total], 0, DataType.INT64)
            flags = op.ScatterElements(zeros, flat, op.full(op.Shape(flat), 1, DataType.INT64))
        self._chosen = op.Squeeze(op.NonZero(flags), [0])
        self.count = Symbolic(op, op.Shape(self._chosen))
        with_shape(self._chosen, [self.count])
        # Each row's position among the chosen rows, counted from 1, and 0 for any other row.
        self._positions = op.Mul(op.CumSum(flags, 0), flags)

    def _destinations(self, input_leading: list[Size], leading: list[Size]) -> Value:
        """For each row of a Spread's updates, the row of the result that it goes to."""
        op, axis = self._op, attribute(self._source, "axis")
        indices = op.Expand(op.cast(row_indices(self._source), DataType.INT64), [*input_leading, 1])
        numbers = op.Mul(op.Mod(indices, leading[axis]), product(leading[axis + 1 :]))
        for other, length in enumerate(input_leading):
            if other != axis:
                steps = op.Mul(op.arange(length), product(leading[other + 1 :]))
                numbers = op.Add(
                    numbers, op.reshape(steps, [length, *[1] * (len(input_leading) - other)])
                )
        return numbers

    def are_few(self) -> Value:
        """Whether there are some chosen rows, but fewer than three quarters of all rows."""
        op, count = self._op, self._op.value(self.count)
        return op.And(op.Greater(count, 0), op.Less(op.Mul(count, 4), self._total * 3))

    def compact(self, op: Builder) -> Value:
        """The chosen rows of the Spread's or the Pad's result, as a matrix."""
        x, sizes = inputs(self._source)[0], [self.count, op.size(self._source.outputs[0], -1)]
        rows = op.reshape(x, matrix := [self._input_rows, op.size(x, -1)])
        if self._source.op_type == "Pad":
            return with_shape(
                op.Gather(rows, op.Sub(op.Gather(self._numbers, self._chosen), 1)), sizes
            )
        places = op.Expand(op.Sub(op.Gather(self._positions, self._numbers), 1), op.shape(x))
        zeros = op.full(sizes, 0, dtype(x))
        filled = op.ScatterElements(zeros, op.reshape(places, matrix), rows, reduction="add")
        return with_shape(filled, sizes)

    def take(self, op: Builder, x: Value, like: Value) -> Value:
        """The chosen rows of `x`, which broadcasts to `like`."""
        if all(dim == 1 for dim in dims(x)[:-1]):
            return x if rank(x) < 3 else op.reshape(x, [op.size(x, -1)])
        width = op.size(x, -1)
        if dims(x)[:-1] != dims(like)[:-1]:
            x = op.Expand(x, [*op.sizes(like)[:-1], 1])
        return op.Gather(op.reshape(x, [self._total, width]), self._chosen)

    def dense(self, op: Builder, rows: Value, like: Value) -> Value:
        """A tensor in the shape of `like`, with `rows` as its chosen rows and zeros elsewhere."""
        sizes = op.sizes(like)
        padded = op.Concat(op.full([1, sizes[-1]], 0, dtype(like)), rows, axis=0)
        return op.reshape(op.Gather(padded, self._positions), sizes)
