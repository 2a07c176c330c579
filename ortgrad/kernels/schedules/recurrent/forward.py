"""The forward pass of LSTM, GRU and RNN cells, as the stages of a recurrence."""

from __future__ import annotations

from ortgrad.graph.values import attribute
from ortgrad.kernels.codegen.elementary import sigmoid, tanh
from ortgrad.kernels.codegen.language import Int, Var
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.pointwise import FORMULAS
from ortgrad.kernels.schedules.matmul.micro_kernel import MAX_DEPTH
from ortgrad.kernels.schedules.recurrent.layer import Chunk, RecurrentLayer
from ortgrad.kernels.schedules.recurrent.time_loop import Recurrence, Site, Stage, Weights

_COMMON_INPUTS = "x", "w", "bias", "r", "h0"


class Forward(RecurrentLayer):
    """The forward kernel of a layer. `cell` combines the input's and the state's products."""

    def loops(self) -> None:
        w, stages = self.weights("w", MAX_DEPTH), self.stages()
        self.projected, self.unprojected = self.reserve(
            [w, *(stage.weights for stage in stages)],
            self.chunk_steps * self.batch * self.stride,
            self.batch * self.width if "projection" in self.tensors else 0,
        )
        for chunk in self.chunks():
            self._multiply_input(w, chunk)
            phases = chunk.first_step * len(stages), chunk.last_step * len(stages)
            Recurrence(self.k, self.kind, stages, self.batch).write(*phases)

    def _multiply_input(self, w: Weights, chunk: Chunk) -> None:
        def left(_: Int) -> tuple[Pointer, int]:
            return self.data("x") + chunk.top * w.depth, w.depth

        def epilogue(site: Site, sums: list[Var]) -> None:
            value = sums[0] + (self.data("bias") + site.column).load(site.lanes)
            (self.projected + (site.row * self.stride + site.column)).store(value, site.lanes)

        Recurrence(self.k, self.kind, [Stage(w, left, epilogue)], chunk.rows).write(0, 1)

    def stages(self) -> list[Stage]:
        def state(step: Int) -> tuple[Pointer, int]:
            return self.previous("h", step), self.length("h")

        def projected(site: Site) -> list[Pointer]:
            return self.each_gate(self.projected, site)

        def epilogue(site: Site, sums: list[Var]) -> None:
            self.cell(site, [x.load(site.lanes) for x in projected(site)], sums)

        return [Stage(self.weights("r"), state, epilogue, projected)]

    def cell(self, site: Site, projected: list[Var], sums: list[Var]) -> None:
        raise NotImplementedError

    def save_gates(self, site: Site, *gates: Var) -> None:
        if self.is_needed("gates"):
            self.store("gates", site, *gates)


class Lstm(Forward):
    name, gates = "Lstm", 4
    input_names, output_names = (*_COMMON_INPUTS, "c0", "projection"), ("h", "c", "gates")

    def stages(self) -> list[Stage]:
        if "projection" not in self.tensors:
            return super().stages()
        second = Stage(
            self.weights("projection"),
            lambda _: (self.unprojected, self.width),
            lambda site, sums: self.store("h", site, *sums),
        )
        return [*super().stages(), second]

    def cell(self, site: Site, projected: list[Var], sums: list[Var]) -> None:
        i, f, g, o = (a + b for a, b in zip(sums, projected, strict=True))
        i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
        c = f * self.load_previous("c", site) + i * g
        self.save_gates(site, i, f, g, o)
        self.store("c", site, c)
        if "projection" in self.tensors:
            self.at("c", site, self.unprojected)[0].store(o * tanh(c), site.lanes)
        else:
            self.store("h", site, o * tanh(c))


class Gru(Forward):
    name, gates = "Gru", 3
    input_names, output_names = (*_COMMON_INPUTS, "r_bias"), ("h", "gates")

    def cell(self, site: Site, projected: list[Var], sums: list[Var]) -> None:
        biases = self.load("r_bias", site)
        reset, update, linear = (a + b for a, b in zip(sums, biases, strict=True))
        reset, update = sigmoid(projected[0] + reset), sigmoid(projected[1] + update)
        new = tanh(projected[2] + reset * linear)
        self.save_gates(site, reset, update, new, linear)
        self.store("h", site, new + update * (self.load_previous("h", site) - new))


class Rnn(Forward):
    name, gates = "Rnn", 1
    input_names, output_names = _COMMON_INPUTS, ("h",)

    def cell(self, site: Site, projected: list[Var], sums: list[Var]) -> None:
        activation = FORMULAS[attribute(self.node, "activation")]
        self.store("h", site, activation(sums[0] + projected[0]))
