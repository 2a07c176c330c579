"""The backward pass of LSTM, GRU and RNN cells, as the stages of a recurrence.

Each step multiplies the gate gradients of the following time step by the recurrent weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

from ortgrad.graph.values import attribute
from ortgrad.kernels.codegen.elementary import tanh
from ortgrad.kernels.codegen.language import Int, Var, where
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.pointwise import FORMULAS
from ortgrad.kernels.schedules.matrix_views import Matrix
from ortgrad.kernels.schedules.recurrent.layer import Chunk, RecurrentLayer
from ortgrad.kernels.schedules.recurrent.time_loop import Recurrence, Site, Stage
from ortgrad.kernels.schedules.recurrent.weight_grads import Term, WeightGradients

_sigmoid_grad, _tanh_grad = FORMULAS["SigmoidGrad"], FORMULAS["TanhGrad"]
_COMMON_INPUTS, _COMMON_OUTPUTS = ("x", "r", "h0", "h"), ("d_shares", "dw", "d_bias", "dr", "dh0")


class Backward(RecurrentLayer):
    is_gradient = True
    saved: ClassVar[Sequence[str]]  # The tensors from the forward pass that `cell` reads.
    carried: ClassVar[str | None] = None  # The output that carries a cotangent between steps.
    # Whether the input's product and the state's product have different gradients.
    two_gradients: ClassVar[bool] = False

    def loops(self) -> None:
        k, stages = self.k, self.stages()
        length = self.chunk_steps * self.batch * self.stride + WeightGradients.OVERRUN
        work = self.chunk_steps * self.batch * (self.length("x") + self.length("h"))
        gradients = WeightGradients(k, self.kind, self.gates * self.width, self.stride, work)
        self.d_projected, other, gradients.memory = self.reserve(
            [stage.weights for stage in stages],
            length,
            length * self.two_gradients,
            gradients.scratch_size,
        )
        self.d_product = other if self.two_gradients else self.d_projected
        if self.carried:
            for i, lanes in k.vector_loop(self.batch * self.width, k.processor.lanes(self.kind)):
                (self.data(self.carried) + i).store(0, lanes)
        for chunk in self.chunks():
            # One extra product computes the gradient of the initial state.
            extra = where(chunk.last_step >= self.steps, 1, 0) if self.is_needed("dh0") else 0
            phases = chunk.first_step * len(stages), chunk.last_step * len(stages) + extra
            Recurrence(k, self.kind, stages, self.batch).write(*phases)
            gradients.add(self._terms(chunk), chunk.rows, accumulate=chunk.first_step > 0)

    def _terms(self, chunk: Chunk) -> list[Term]:
        def x(row: Int) -> Pointer:
            return self.data("x") + (chunk.top + row) * self.length("x")

        def state(row: Int) -> Pointer:
            total, width = self.steps * self.batch, self.length("h")
            earlier = chunk.top + row + (self.batch if self.reverse else -self.batch)
            is_initial = earlier >= total if self.reverse else earlier < 0
            first = self.data("h0") + (earlier - total if self.reverse else chunk.top + row) * width
            other = self.data("h") + earlier * width
            return Pointer(where(is_initial, first.address, other.address), first.element)

        terms = {
            "dw": (self.d_projected, x, self.length("x")),
            "dr": (self.d_product, state, self.length("h")),
            "d_bias": (self.d_projected, None, 1),
            "d_r_bias": (self.d_product, None, 1),
        }
        return [
            Term(self.data(name), *rest) for name, rest in terms.items() if self.is_needed(name)
        ]

    def stages(self) -> list[Stage]:
        return [self.recurrent_stage(self.cell, self.saved)]

    def cell(self, site: Site, dh: Var) -> None:
        raise NotImplementedError

    def recurrent_stage(self, then: Callable[[Site, Var], None], saved: Sequence[str]) -> Stage:
        def epilogue(site: Site, sums: list[Var]) -> None:
            dh = sums[0] + self.load("dh0", site)[0] if self.carried == "dh0" else sums[0]
            with self.k.when(site.step < self.steps):
                then(site, self.add_cotangent("dy", site, dh))
            if self.is_needed("dh0"):
                with self.k.when(site.step.equals(self.steps)):
                    self.store("dh0", site, dh)

        def later(step: Int) -> tuple[Pointer, int]:
            return self.in_chunk(self.d_product, step - 1), self.stride

        return Stage(
            self.weights("r"), later, epilogue, self.addresses_of(*saved), starts_at_zero=True
        )

    def add_cotangent(self, name: str, site: Site, x: Var) -> Var:
        """Add the named cotangent to `x`, if the node has that input."""
        if name not in self.inlined:
            return x
        matrix = Matrix(self.k, self.inlined[name], self.shapes[name], (1, 2))
        matrix.move({0: self.time(site.step)})
        return x + matrix.along_row(site.row, site.column, site.lanes)

    def store_in_chunk(self, memory: Pointer, site: Site, *gates: Var) -> None:
        for address, x in zip(self.each_gate(memory, site), gates, strict=True):
            address.store(x, site.lanes)

    def store_gradients(self, site: Site, *d_projected: Var) -> None:
        self.store_in_chunk(self.d_projected, site, *d_projected)
        if self.is_needed("d_shares"):
            self.store("d_shares", site, *d_projected)


class LstmGrad(Backward):
    name, gates, saved, carried = "LstmGrad", 4, ("gates", "c"), "dc0"
    input_names = *_COMMON_INPUTS, "c0", "c", "gates", "dy", "d_cells", "projection"
    output_names = *_COMMON_OUTPUTS, "dc0", "dh"

    def stages(self) -> list[Stage]:
        if "projection" not in self.tensors:
            return super().stages()
        second = Stage(
            self.weights("projection"),
            lambda step: (self.matrix("dh", step), self.length("dh")),
            lambda site, sums: self.cell(site, *sums),
            self.addresses_of(*self.saved),
        )
        return [self.recurrent_stage(functools.partial(self.store, "dh"), ()), second]

    def cell(self, site: Site, dh: Var) -> None:
        (i, f, g, o), tanh_c = self.load("gates", site), tanh(*self.load("c", site))
        dc = self.add_cotangent("d_cells", site, *self.load("dc0", site)) + _tanh_grad(
            dh * o, tanh_c
        )
        di, df = _sigmoid_grad(dc * g, i), _sigmoid_grad(dc * self.load_previous("c", site), f)
        self.store_gradients(site, di, df, _tanh_grad(dc * i, g), _sigmoid_grad(dh * tanh_c, o))
        self.store("dc0", site, dc * f)


class GruGrad(Backward):
    name, gates, saved, carried, two_gradients = "GruGrad", 3, ("gates", "h"), "dh0", True
    input_names, output_names = (*_COMMON_INPUTS, "gates", "dy"), (*_COMMON_OUTPUTS, "d_r_bias")

    def cell(self, site: Site, dh: Var) -> None:
        reset, update, new, linear = self.load("gates", site)
        kept = dh * update
        d_new = _tanh_grad(dh - kept, new)
        d_reset = _sigmoid_grad(d_new * linear, reset)
        d_update = _sigmoid_grad(dh * (self.load_previous("h", site) - new), update)
        self.store_gradients(site, d_reset, d_update, d_new)
        self.store_in_chunk(self.d_product, site, d_reset, d_update, d_new * reset)
        self.store("dh0", site, kept)


class RnnGrad(Backward):
    name, gates, saved = "RnnGrad", 1, ("h",)
    input_names, output_names = (*_COMMON_INPUTS, "dy"), _COMMON_OUTPUTS

    def cell(self, site: Site, dh: Var) -> None:
        activation_grad = FORMULAS[attribute(self.node, "activation") + "Grad"]
        self.store_gradients(site, activation_grad(dh, *self.load("h", site)))
