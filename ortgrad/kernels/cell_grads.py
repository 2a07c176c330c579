"""The gradients of LSTM, GRU and RNN. A step multiplies the gradient of the step after it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

from ortgrad.graph.values import attribute
from ortgrad.kernels.elementary import tanh
from ortgrad.kernels.language import Int, Var, where
from ortgrad.kernels.matrices import Matrix
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.outer_sums import OuterSums, Term
from ortgrad.kernels.pointwise import FORMULAS
from ortgrad.kernels.recurrence import Place, Recurrence, Stage
from ortgrad.kernels.series import Chunk, Series

_sigmoid_grad, _tanh_grad = FORMULAS["SigmoidGrad"], FORMULAS["TanhGrad"]
_TAKES, _GIVES = ("x", "r", "h0", "h"), ("d_shares", "dw", "d_bias", "dr", "dh0")


class CellGrad(Series):
    is_gradient = True
    saved: ClassVar[Sequence[str]]  # What a cell reads of the forward pass.
    carried: ClassVar[str | None] = None  # The result that takes a cotangent from step to step.
    # Whether the input's shares and the state's product have different gradients.
    two_gradients: ClassVar[bool] = False

    def loops(self) -> None:
        k, stages = self.k, self.stages()
        room = self.span * self.batch * self.stride + OuterSums.OVERRUN
        work = self.span * self.batch * (self.length("x") + self.length("h"))
        sums = OuterSums(k, self.kind, self.gates * self.width, self.stride, work)
        self.d_shares, other, sums.memory = self.reserve(
            [stage.weights for stage in stages], room, room * self.two_gradients, sums.room
        )
        self.d_product = other if self.two_gradients else self.d_shares
        if self.carried:
            for i, lanes in k.vectors(self.batch * self.width, k.processor.lanes(self.kind)):
                (self.start(self.carried) + i).store(0, lanes)
        for chunk in self.chunks():
            # One more product gives the first state's gradient.
            more = where(chunk.last_step >= self.steps, 1, 0) if self.wants("dh0") else 0
            turns = chunk.first_step * len(stages), chunk.last_step * len(stages) + more
            Recurrence(k, self.kind, stages, self.batch).write(*turns)
            sums.add(self._terms(chunk), chunk.rows, adds=chunk.first_step > 0)

    def _terms(self, chunk: Chunk) -> list[Term]:
        def x(row: Int) -> Pointer:
            return self.start("x") + (chunk.top + row) * self.length("x")

        def state(row: Int) -> Pointer:
            total, width = self.steps * self.batch, self.length("h")
            earlier = chunk.top + row + (self.batch if self.reverse else -self.batch)
            given = earlier >= total if self.reverse else earlier < 0
            first = (
                self.start("h0") + (earlier - total if self.reverse else chunk.top + row) * width
            )
            other = self.start("h") + earlier * width
            return Pointer(where(given, first.address, other.address), first.element)

        terms = {
            "dw": (self.d_shares, x, self.length("x")),
            "dr": (self.d_product, state, self.length("h")),
            "d_bias": (self.d_shares, None, 1),
            "d_r_bias": (self.d_product, None, 1),
        }
        return [Term(self.start(name), *rest) for name, rest in terms.items() if self.wants(name)]

    def stages(self) -> list[Stage]:
        return [self.through_weights(self.cell, self.saved)]

    def cell(self, place: Place, dh: Var) -> None:
        raise NotImplementedError

    def through_weights(self, then: Callable[[Place, Var], None], saved: Sequence[str]) -> Stage:
        def finish(place: Place, sums: list[Var]) -> None:
            dh = sums[0] + self.load("dh0", place)[0] if self.carried == "dh0" else sums[0]
            with self.k.when(place.step < self.steps):
                then(place, self.plus("dy", place, dh))
            if self.wants("dh0"):
                with self.k.when(place.step.equals(self.steps)):
                    self.store("dh0", place, dh)

        def later(step: Int) -> tuple[Pointer, int]:
            return self.in_chunk(self.d_product, step - 1), self.stride

        return Stage(self.weights("r"), later, finish, self.reads(*saved), starts_at_zero=True)

    def plus(self, name: str, place: Place, x: Var) -> Var:
        """Add a cotangent, if there is one."""
        if name not in self.folded:
            return x
        matrix = Matrix(self.k, self.folded[name], self.shapes[name], (1, 2))
        matrix.move({0: self.time(place.step)})
        return x + matrix.along_row(place.row, place.column, place.lanes)

    def hold(self, memory: Pointer, place: Place, *gates: Var) -> None:
        for address, x in zip(self.each_gate(memory, place), gates, strict=True):
            address.store(x, place.lanes)

    def give(self, place: Place, *d_shares: Var) -> None:
        self.hold(self.d_shares, place, *d_shares)
        if self.wants("d_shares"):
            self.store("d_shares", place, *d_shares)


class LstmGrad(CellGrad):
    name, gates, saved, carried = "LstmGrad", 4, ("gates", "c"), "dc0"
    takes = *_TAKES, "c0", "c", "gates", "dy", "d_cells", "projection"
    gives = *_GIVES, "dc0", "dh"

    def stages(self) -> list[Stage]:
        if "projection" not in self.tensors:
            return super().stages()
        second = Stage(
            self.weights("projection"),
            lambda step: (self.matrix("dh", step), self.length("dh")),
            lambda place, sums: self.cell(place, *sums),
            self.reads(*self.saved),
        )
        return [self.through_weights(functools.partial(self.store, "dh"), ()), second]

    def cell(self, place: Place, dh: Var) -> None:
        (i, f, g, o), squashed = self.load("gates", place), tanh(*self.load("c", place))
        dc = self.plus("d_cells", place, *self.load("dc0", place)) + _tanh_grad(dh * o, squashed)
        di, df = _sigmoid_grad(dc * g, i), _sigmoid_grad(dc * self.load_before("c", place), f)
        self.give(place, di, df, _tanh_grad(dc * i, g), _sigmoid_grad(dh * squashed, o))
        self.store("dc0", place, dc * f)


class GruGrad(CellGrad):
    name, gates, saved, carried, two_gradients = "GruGrad", 3, ("gates", "h"), "dh0", True
    takes, gives = (*_TAKES, "gates", "dy"), (*_GIVES, "d_r_bias")

    def cell(self, place: Place, dh: Var) -> None:
        reset, update, new, linear = self.load("gates", place)
        kept = dh * update
        d_new = _tanh_grad(dh - kept, new)
        d_reset = _sigmoid_grad(d_new * linear, reset)
        d_update = _sigmoid_grad(dh * (self.load_before("h", place) - new), update)
        self.give(place, d_reset, d_update, d_new)
        self.hold(self.d_product, place, d_reset, d_update, d_new * reset)
        self.store("dh0", place, kept)


class RnnGrad(CellGrad):
    name, gates, saved = "RnnGrad", 1, ("h",)
    takes, gives = (*_TAKES, "dy"), _GIVES

    def cell(self, place: Place, dh: Var) -> None:
        through = FORMULAS[attribute(self.node, "activation") + "Grad"]
        self.give(place, through(dh, *self.load("h", place)))
