"""How a batch of sequences is laid out in steps for a recurrence. Direction 1 reads backwards."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import INT64_MAX, dtype
from ortgrad.graph.windows import shaped
from ortgrad.ops.indexing import spread
from ortgrad.ops.routing import keep_where


class Batch:
    """Sequences of one length, as [steps, size, features]."""

    def __init__(self, op: Builder, steps: Size, size: Size) -> None:
        self.op, self.steps, self.size = op, steps, size

    def to_steps(self, x: Value, w: Value, direction: int) -> tuple[Value, Value, int]:
        """The input in steps, its weights, and whether to take the last step first."""
        return x, w, direction

    def from_steps(self, states: Value, direction: int) -> Value:
        return states

    def last(self, states: Value, direction: int) -> Value:
        """Each sequence's final state, [1, size, width]."""
        start, end = (0, 1) if direction else (-1, INT64_MAX)
        final = self.op.Slice(states, [start], [end], [0])
        return shaped(final, [1, self.size, self.op.size(states, 2)])


class PackedBatch(Batch):
    """The rows of a PackedSequence. In both directions, each sequence starts at the first step."""

    def __init__(self, op: Builder, sizes: Value, size: Size, rows: Size, unbounded: bool) -> None:
        """`sizes` counts the sequences at each step, and `unbounded` says that states can grow."""
        super().__init__(op, op.size(sizes, 0), size)
        self._unbounded, places = unbounded, self.steps * size
        times, members = op.Unsqueeze(op.arange(self.steps), [1]), op.arange(size)
        running = op.Less(members, op.Unsqueeze(sizes, [1]))
        last_times = op.Sub(op.ReduceSum(op.cast(running, DataType.INT64), [0], keepdims=0), 1)
        starts = op.CumSum(sizes, 0, exclusive=1)
        self._running = op.reshape(running, [self.steps, size, 1])
        self._ends = shaped(op.Add(op.Mul(last_times, size), members), [size])
        # For each direction: the row at each place, and the place of each row.
        self._rows, self._places = [], []
        for time in (times, op.Max(op.Sub(last_times, times), 0)):
            row = op.Where(running, op.Add(op.Gather(starts, time), members), 0)
            self._rows.append(op.reshape(row, [places]))
            numbers = op.Where(op.reshape(running, [places]), op.arange(places), 0)
            found = spread(op, numbers, self._rows[-1], op.value([rows], DataType.INT64), axis=0)
            self._places.append(shaped(found, [rows]))

    def to_steps(self, x: Value, w: Value, direction: int) -> tuple[Value, Value, int]:
        op, sizes = self.op, [self.steps, self.size, self.op.size(x, 1)]
        x = keep_where(op, op.reshape(op.Gather(x, self._rows[direction]), sizes), self._running)
        if self._unbounded:
            # Past its end a sequence runs on, and could overflow. One more feature holds it at 0.
            lowest = op.const(np.finfo(dtype(x).numpy()).min, dtype(x))
            x = op.Concat(x, op.Where(self._running, op.cast_like(0, x), lowest), axis=2)
            w = op.Concat(w, op.full([op.size(w, 0), 1], 1, dtype(w)), axis=1)
        return x, w, 0

    def from_steps(self, states: Value, direction: int) -> Value:
        return self._pick(states, self._places[direction])

    def last(self, states: Value, direction: int) -> Value:
        return self.op.Unsqueeze(self._pick(states, self._ends), [0])

    def _pick(self, states: Value, places: Value) -> Value:
        flat = self.op.reshape(states, [self.steps * self.size, self.op.size(states, 2)])
        return self.op.Gather(flat, places)
