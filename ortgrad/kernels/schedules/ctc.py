"""The CTC loss and its gradient. A worker takes whole samples, with the states in the lanes.

The recursion rounds as eager's does, because the sums of logarithms have far larger errors than
their terms.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attributes, dtype, inputs
from ortgrad.kernels.codegen.elementary import exp, exp_of_negative, log, softmax_shift
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    I32,
    I64,
    Int,
    Lanes,
    Mutable,
    Var,
    larger,
    round_up,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.matrix_views import Matrix
from ortgrad.kernels.symbolic.sizes import Sizes

_STATE_WORK = 30  # The units of work per state and time step.


class Ctc(Schedule):
    name, rereads = "Ctc", (0,)

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        return dtype(node.outputs[0]) in (DataType.FLOAT, DataType.DOUBLE)

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        x, *vectors = inputs(node)
        self.outputs, self.settings = outputs, attributes(node)
        self.shapes = [r.sizes.shape(x), *([1, *r.sizes.shape(v)] for v in vectors)]
        self.operands = [
            r.operand(v, s, [-1]) for v, s in zip(inputs(node), self.shapes, strict=True)
        ]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        _Writer(self, k, needed).write()


def _log_sum_exp(*terms: Var) -> Var:
    shift = softmax_shift(functools.reduce(larger, terms))
    return log(functools.reduce(operator.add, (exp_of_negative(x - shift) for x in terms))) + shift


class _Writer:
    def __init__(self, schedule: Ctc, k: Kernel, needed: Any) -> None:
        self.k, self.kind = k, REGISTERS[dtype(schedule.outputs[0])]
        self.lanes = Lanes(k.processor.lanes(self.kind))
        self.blank, self.zero_infinity = (schedule.settings[n] for n in ("blank", "zero_infinity"))
        self.steps, self.batch, self.classes = map(k.size, schedule.shapes[0])
        self.label_count = k.size(schedule.shapes[1][1])
        self.x, self.labels, self.starts, self.durations, self.lengths = (
            Matrix(k, x, shape, (0, len(shape) - 1))
            for x, shape in zip(schedule.operands, schedule.shapes, strict=True)
        )
        self.losses, self.gradient = (k.write(y) if y in needed else None for y in schedule.outputs)

    def write(self) -> None:
        k, width = self.k, self.lanes.width
        longest = Mutable(k.index(0))
        for n in k.loop(self.batch):
            longest.value = larger(longest.value, self._span(n)[1])
        # Each row is padded on both sides with a vector of impossible states.
        self.stride = round_up(2 * longest.value + 1, width) + 2 * width
        work = self.batch * self.steps * (self.stride * _STATE_WORK + self.classes)
        workers = k.workers(self.batch, work)
        sizes = (self.steps + 1) * self.stride, 2 * self.stride, self.stride, self.stride
        scratch = k.scratch(self.kind, workers, *sizes, self.classes)
        for worker in k.parallel(workers):
            *arrays, self.row = scratch(worker)
            self.alpha, self.beta, self.posteriors, states = (array + width for array in arrays)
            self.states = states.of(I32)
            first, last = portion(self.batch, worker, workers)
            for n in k.loop(last, start=first):
                self._sample(n)

    def _span(self, n: Int) -> tuple[Var, Var]:
        """Return the start and the length of a target. The graph has already validated both."""
        start, length = (x.along_row(0, n, Lanes()) for x in (self.starts, self.lengths))
        start = smaller(larger(start, 0), self.label_count)
        return start, smaller(larger(length, 0), self.label_count - start)

    def _sample(self, n: Int) -> None:
        k, (start, length) = self.k, self._span(n)
        self.count = 2 * length + 1
        duration = smaller(larger(self.durations.along_row(0, n, Lanes()), 0), self.steps)
        self.x.move({1: n})
        for s in k.loop(self.stride - self.lanes.width, start=-2):
            self.states[s] = self.blank
        for i in k.loop(length):
            label = self.labels.along_row(0, start + i, Lanes())
            is_valid = (label >= 0) & (label < self.classes)
            k.fail_if(~is_valid)
            self.states[2 * i + 1] = where(is_valid, label, 0).to(I32)
        self._initialise(self.alpha, 0)
        for t in k.loop(duration):
            self._read_row(t)
            before = self.alpha + t * self.stride
            for _ in self._advance(before, before + self.stride, -1):
                pass
        end = self.alpha + (duration * self.stride + self.count)
        loss = -_log_sum_exp(end[-1], end[-2])
        dropped = loss.equals(math.inf) & bool(self.zero_infinity)
        if self.losses:
            self.losses[n] = where(dropped, 0, loss)
        if self.gradient:
            self._differentiate(self.gradient + n * self.classes, loss, where(dropped, 0, duration))

    def _differentiate(self, gradient: Pointer, loss: Var, duration: Var) -> None:
        k, width, step = self.k, self.lanes.width, self.batch * self.classes
        self._initialise(self.beta, self.count - 1)
        # At the last time step, if the last label is the blank, PyTorch overwrites the final
        # blank's term with that label's.
        doubled = (self.count > 1) & self.states[self.count - 2].equals(self.blank)
        for back in k.loop(duration):
            t, even = duration - 1 - back, back % 2
            self._read_row(t)
            alpha, result = self.alpha + (t + 1) * self.stride, gradient + t * step
            rows = self.beta + even * self.stride, self.beta + (1 - even) * self.stride
            for s, beta, emitted in self._advance(*rows, 1):
                both = (alpha + s).load(self.lanes) + beta
                (self.posteriors + s).store(exp_of_negative(both + loss - emitted), self.lanes)
            with k.when(doubled & k.index(back).equals(0)):
                self.posteriors[self.count - 1] = 0
            for c, active in k.vector_loop(self.classes, width):
                x = (self.row + c).load(active)
                (self.row + c).store(where(loss - x < math.inf, exp(x), math.nan), active)
            blanks = Mutable(self.posteriors[0])
            for s in k.loop(self.count, start=1, step=2):
                address = self.row + self.states[s].to(I64)
                address.store(address.load() - self.posteriors[s])
                blanks.value += self.posteriors[s + 1]
            self.row[self.blank] -= blanks.value
            for c, active in k.vector_loop(self.classes, width):
                (result + c).store((self.row + c).load(active), active)
        for t in k.loop(self.steps, start=duration):
            for c, active in k.vector_loop(self.classes, width):
                (gradient + (t * step + c)).store(0, active)

    def _read_row(self, t: Int) -> None:
        for c, active in self.k.vector_loop(self.classes, self.lanes.width):
            (self.row + c).store(self.x.along_row(t, c, active), active)

    def _initialise(self, row: Pointer, state: Int) -> None:
        """Fill the row before the first time step, in which `state` has probability 1."""
        width = self.lanes.width
        for s in self.k.loop(self.stride - width, start=-width, step=width):
            (row + s).store(-math.inf, self.lanes)
        row[state] = 0

    def _advance(
        self, before: Pointer, after: Pointer, side: int
    ) -> Iterator[tuple[Int, Var, Var]]:
        """Advance one time step, from the states on `side` (-1 or 1).

        Yield each vector's first state, its log-probabilities and its emissions.
        """
        k, lanes = self.k, self.lanes
        for s in (-lanes.width, round_up(self.count, lanes.width)):
            (after + s).store(-math.inf, lanes)
        for s in k.loop(self.count, step=lanes.width):
            label, other = ((self.states + (s + i)).load(lanes) for i in (0, 2 * side))
            emitted = (self.row + label).load(lanes)
            same, near, far = ((before + (s + i * side)).load(lanes) for i in range(3))
            total = _log_sum_exp(same, near, where(label.differs(other), far, -math.inf)) + emitted
            total = where(k.first_lanes(self.count - s, lanes.width).mask, total, -math.inf)  # type: ignore[arg-type]
            (after + s).store(total, lanes)
            yield s, total, emitted
