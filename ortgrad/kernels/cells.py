"""The cells of LSTM, GRU and RNN, as the stages of a recurrence."""

from __future__ import annotations

from ortgrad.graph.values import attribute
from ortgrad.kernels.elementary import sigmoid, tanh
from ortgrad.kernels.language import Int, Var
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.pointwise import FORMULAS
from ortgrad.kernels.recurrence import Place, Recurrence, Stage, Weights
from ortgrad.kernels.series import Chunk, Series
from ortgrad.kernels.tiles import RUN

_FIRST = "x", "w", "bias", "r", "h0"


class Cell(Series):
    def loops(self) -> None:
        w, stages = self.weights("w", RUN), self.stages()
        self.shares, self.between = self.reserve(
            [w, *(stage.weights for stage in stages)],
            self.span * self.batch * self.stride,
            self.batch * self.width if "projection" in self.tensors else 0,
        )
        for chunk in self.chunks():
            self._multiply_input(w, chunk)
            turns = chunk.first_step * len(stages), chunk.last_step * len(stages)
            Recurrence(self.k, self.kind, stages, self.batch).write(*turns)

    def _multiply_input(self, w: Weights, chunk: Chunk) -> None:
        def left(_: Int) -> tuple[Pointer, int]:
            return self.start("x") + chunk.top * w.depth, w.depth

        def finish(place: Place, sums: list[Var]) -> None:
            share = sums[0] + (self.start("bias") + place.column).load(place.lanes)
            (self.shares + (place.row * self.stride + place.column)).store(share, place.lanes)

        Recurrence(self.k, self.kind, [Stage(w, left, finish)], chunk.rows).write(0, 1)

    def stages(self) -> list[Stage]:
        def state(step: Int) -> tuple[Pointer, int]:
            return self.before("h", step), self.length("h")

        def shares(place: Place) -> list[Pointer]:
            return self.each_gate(self.shares, place)

        def finish(place: Place, sums: list[Var]) -> None:
            self.cell(place, [x.load(place.lanes) for x in shares(place)], sums)

        return [Stage(self.weights("r"), state, finish, shares)]

    def cell(self, place: Place, shares: list[Var], sums: list[Var]) -> None:
        raise NotImplementedError

    def keep(self, place: Place, *gates: Var) -> None:
        if self.wants("gates"):
            self.store("gates", place, *gates)


class Lstm(Cell):
    name, gates = "Lstm", 4
    takes, gives = (*_FIRST, "c0", "projection"), ("h", "c", "gates")

    def stages(self) -> list[Stage]:
        if "projection" not in self.tensors:
            return super().stages()
        second = Stage(
            self.weights("projection"),
            lambda _: (self.between, self.width),
            lambda place, sums: self.store("h", place, *sums),
        )
        return [*super().stages(), second]

    def cell(self, place: Place, shares: list[Var], sums: list[Var]) -> None:
        i, f, g, o = (a + b for a, b in zip(sums, shares, strict=True))
        i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
        c = f * self.load_before("c", place) + i * g
        self.keep(place, i, f, g, o)
        self.store("c", place, c)
        if "projection" in self.tensors:
            self.at("c", place, self.between)[0].store(o * tanh(c), place.lanes)
        else:
            self.store("h", place, o * tanh(c))


class Gru(Cell):
    name, gates = "Gru", 3
    takes, gives = (*_FIRST, "r_bias"), ("h", "gates")

    def cell(self, place: Place, shares: list[Var], sums: list[Var]) -> None:
        biases = self.load("r_bias", place)
        reset, update, linear = (a + b for a, b in zip(sums, biases, strict=True))
        reset, update = sigmoid(shares[0] + reset), sigmoid(shares[1] + update)
        new = tanh(shares[2] + reset * linear)
        self.keep(place, reset, update, new, linear)
        self.store("h", place, new + update * (self.load_before("h", place) - new))


class Rnn(Cell):
    name, gates = "Rnn", 1
    takes, gives = _FIRST, ("h",)

    def cell(self, place: Place, shares: list[Var], sums: list[Var]) -> None:
        activation = FORMULAS[attribute(self.node, "activation")]
        self.store("h", place, activation(sums[0] + shares[0]))
