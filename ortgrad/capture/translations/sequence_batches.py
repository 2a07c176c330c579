"""How a batch of sequences is laid out by time step for a recurrent layer.

`direction` is 0 for the forward direction and 1 for the reverse.
"""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import INT64_MAX, dtype
from ortgrad.graph.windows import with_shape
from ortgrad.ops.indexing import spread
from ortgrad.ops.routing import keep_where


class Batch:
    """Sequences of equal length, as [steps, size, features]."""

    def __init__(self, op: Builder, steps: Size, size: Size) -> None:
        self.op, self.steps, self.size = op, steps, size

    def to_steps(self, x: Value, w: Value, direction: int) -> tuple[Value, Value, int]:
        """The input as [steps, size, features], its weights, and the operator's `reverse` flag."""
        return x, w, direction

    def from_steps(self, states: Value, direction: int) -> Value:
        return states

    def last(self, states: Value, direction: int) -> Value:
        """Each sequence's final state, [1, size, width]."""
        start, end = (0, 1) if direction else (-1, INT64_MAX)
        final = self.op.Slice(states, [start], [end], [0])
        return with_shape(final, [1, self.size, self.op.size(states, 2)])


class PackedBatch(Batch):
    """The rows of a PackedSequence. In both directions, every sequence starts at step 0."""

    def __init__(self, op: Builder, sizes: Value, size: Size, rows: Size, unbounded: bool) -> None:
        """`sizes` is the PackedSequence's `batch_sizes`. `unbounded` means states can overflow."""
        super().__init__(op, op.size(sizes, 0), size)
        self._unbounded, slots = unbounded, self.steps * size
        times, sequences = op.Unsqueeze(op.arange(self.steps), [1]), op.arange(size)
        running = op.Less(sequences, op.Unsqueeze(sizes, [1]))
        last_times = op.ReduceSum(op.cast(running, DataType.INT64), [0], keepdims=0) - 1
        starts = op.CumSum(sizes, 0, exclusive=1)
        self._running = op.reshape(running, [self.steps, size, 1])
        self._ends = with_shape(last_times * size + sequences, [size])
        # A slot is a position in the padded [steps, size] grid. For each direction, these map slots
        # to packed rows, and packed rows to slots.
        self._rows, self._slots = [], []
        for time in (times, op.Max(last_times - times, 0)):
            row = op.Where(running, op.Gather(starts, time) + sequences, 0)
            self._rows.append(op.reshape(row, [slots]))
            indices = op.Where(op.reshape(running, [slots]), op.arange(slots), 0)
            slot_of_row = spread(
                op, indices, self._rows[-1], op.value([rows], DataType.INT64), axis=0
            )
            self._slots.append(with_shape(slot_of_row, [rows]))

    def to_steps(self, x: Value, w: Value, direction: int) -> tuple[Value, Value, int]:
        op, sizes = self.op, [self.steps, self.size, self.op.size(x, 1)]
        x = keep_where(op, op.reshape(op.Gather(x, self._rows[direction]), sizes), self._running)
        if self._unbounded:
            # The recurrence continues past a sequence's end, where a ReLU's state could overflow.
            # An extra feature, hugely negative at those steps, keeps the state at 0.
            lowest = op.const(np.finfo(dtype(x).numpy()).min, dtype(x))
            x = op.Concat(x, op.Where(self._running, op.cast_like(0, x), lowest), axis=2)
            w = op.Concat(w, op.full([op.size(w, 0), 1], 1, dtype(w)), axis=1)
        return x, w, 0

    def from_steps(self, states: Value, direction: int) -> Value:
        return self._pick(states, self._slots[direction])

    def last(self, states: Value, direction: int) -> Value:
        return self.op.Unsqueeze(self._pick(states, self._ends), [0])

    def _pick(self, states: Value, slots: Value) -> Value:
        flat = self.op.reshape(states, [self.steps * self.size, self.op.size(states, 2)])
        return self.op.Gather(flat, slots)
