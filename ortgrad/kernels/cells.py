"""The cells of LSTM, GRU and RNN, and their gradients, as the stages of a recurrence."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any, ClassVar

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels import expressions
from ortgrad.kernels.elementary import sigmoid, tanh
from ortgrad.kernels.expressions import Load
from ortgrad.kernels.indexing import Index
from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import Int, Var, where
from ortgrad.kernels.matrices import Matrix
from ortgrad.kernels.members import Member, Operands, Schedule
from ortgrad.kernels.memory import REGISTERS, Pointer
from ortgrad.kernels.pointwise import FORMULAS
from ortgrad.kernels.polynomial import Size
from ortgrad.kernels.recurrence import Place, Recurrence, Stage, Weights
from ortgrad.kernels.sizes import Sizes

_sigmoid_grad, _tanh_grad = FORMULAS["SigmoidGrad"], FORMULAS["TanhGrad"]
# These are read once, so other nodes may be folded into them. The rest are read from memory.
_FOLDED = ("r", "projection", "dy", "d_cells")
# Each operand's and result's axes: the steps, the batch, and multiples of the cell's width. The
# hidden state's width is `p`, which a projection makes another.
_SHAPES = {
    "x": "tbg", "r": "gp", "h0": "bp", "c0": "bw", "projection": "pw", "bias": "g", "h": "tbp",
    "c": "tbw", "gates": "tb4", "dy": "tbp", "d_cells": "tbw", "dx": "tbg", "dh0": "bp",
    "dc0": "bw", "dh": "tbp", "d_product": "tbg",
}  # fmt: skip


class Cell(Schedule):
    """What the cells share. Steps count in the order in which the kernel takes them."""

    gates: ClassVar[int]
    takes: ClassVar[Sequence[str]]
    gives: ClassVar[Sequence[str]]
    is_gradient: ClassVar[bool] = False

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        shapes = {name: sizes.shape(x) for name, x in cls._named(node, node.outputs).items()}
        (rows, hidden), (steps, batch, _) = shapes["r"], shapes[cls.gives[0]]
        if not isinstance(rows, int) or not isinstance(hidden, int) or not rows * hidden:
            return False
        width = rows // cls.gates
        axes = {"t": steps, "b": batch, "g": rows, "w": width, "p": hidden, "4": 4 * width}
        fits = all(shape == [axes[a] for a in _SHAPES[name]] for name, shape in shapes.items())
        fits = fits and rows == cls.gates * width and (hidden == width or "projection" in shapes)
        real = node.outputs[0].dtype in (DataType.FLOAT, DataType.DOUBLE)
        return real and fits and len(node.inputs) <= len(cls.takes)

    @classmethod
    def _named(cls, node: Node, outputs: Sequence[Value]) -> dict[str, Value]:
        given = zip(cls.takes, inputs(node), strict=False)
        return {name: x for name, x in (*given, *zip(cls.gives, outputs, strict=False)) if x}

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.node, self.kind = node, REGISTERS[dtype(outputs[0])]
        self.tensors = self._named(node, outputs)
        self.shapes = {name: r.sizes.shape(x) for name, x in self.tensors.items()}
        self.folded, self.operands = {}, []
        for name in (name for name in self.takes if name in self.tensors):
            if name in _FOLDED:
                self.folded[name] = r.operand(self.tensors[name], self.shapes[name], [-1])
            else:
                self.tensors[name] = r.in_memory(self.tensors[name])
            self.operands.append(self.folded.get(name) or Load(self.tensors[name], Index()))
        rows, self.hidden = (int(size) for size in self.shapes["r"])
        self.width = rows // self.gates
        self.descends = bool(attribute(node, "reverse")) != self.is_gradient

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        self.k, self.needed = k, needed
        self.steps, self.batch, _ = map(k.size, self.shapes[self.gives[0]])
        stages = self.stages()
        between = self.batch * self.width if "projection" in self.tensors else 0
        lengths = [stage.weights.size for stage in stages]
        self.between, *packed = k.scratch(self.kind, 1, between, *lengths)(0)
        for stage, memory in zip(stages, packed, strict=True):
            stage.weights.memory = memory
        turns = self.steps * len(stages) + self.prepare()
        Recurrence(k, self.kind, stages, self.batch, turns).write(turned=not self.is_gradient)

    def stages(self) -> list[Stage]:
        raise NotImplementedError

    def prepare(self) -> int:
        """What comes before the steps. It returns how many more turns come after them."""
        return 0

    def weights(self, name: str) -> Weights:
        rows, columns = (int(size) for size in self.shapes[name])
        gates = self.gates if name == "r" else 1
        sizes = (1, rows, columns) if self.is_gradient else (gates, columns, rows // gates)
        matrix = Matrix(self.k, self.folded[name], self.shapes[name], (0, 1))
        return Weights(self.k, self.kind, matrix, sizes, self.shapes[self.gives[0]][1])

    def time(self, step: Int) -> Any:
        return self.steps - 1 - step if self.descends else step

    def matrix(self, name: str, step: Int = 0) -> Pointer:
        """A tensor's [batch, width] at a step."""
        x, shape = self.tensors[name], self.shapes[name]
        first = self.k.write(x) if name in self.gives else self.k.read(x)
        return first + (self.time(step) * self.batch * shape[-1] if len(shape) == 3 else 0)

    def before(self, name: str, step: Var) -> Pointer:
        """The state that the forward pass began this step with."""
        earlier = step + 1 if self.is_gradient else step - 1
        given = earlier.equals(self.steps if self.is_gradient else -1)
        first, other = self.matrix(f"{name}0"), self.matrix(name, earlier)
        return Pointer(where(given, first.address, other.address), first.element)

    def at(self, name: str, place: Place, matrix: Pointer | None = None) -> list[Pointer]:
        """The place in each gate of a tensor, or of a matrix in the same shape."""
        length = int(self.shapes[name][-1])
        row = place.row * length if len(self.shapes[name]) > 1 else 0
        first = (matrix or self.matrix(name, place.step)) + (row + place.column)
        count = length // self.width if _SHAPES[name][-1] in "g4" else 1
        return [first + gate * self.width for gate in range(count)]

    def load(self, name: str, place: Place) -> list[Var]:
        return [address.load(place.lanes) for address in self.at(name, place)]

    def load_before(self, name: str, place: Place) -> Var:
        return self.at(name, place, self.before(name, place.step))[0].load(place.lanes)

    def store(self, name: str, place: Place, *parts: Var) -> None:
        if name != "gates" or self.tensors[name] in self.needed:
            for address, x in zip(self.at(name, place), parts, strict=True):
                address.store(x, place.lanes)

    def reads(self, *names: str) -> Any:
        return lambda place: [x for name in names for x in self.at(name, place)]


class Lstm(Cell):
    name, gates = "Lstm", 4
    takes, gives = ("x", "r", "h0", "c0", "projection"), ("h", "c", "gates")

    def stages(self) -> list[Stage]:
        state = functools.partial(self.before, "h")
        first = Stage(self.weights("r"), state, self._cell, self.reads("x"))
        if "projection" not in self.tensors:
            return [first]
        return [first, Stage(self.weights("projection"), lambda _: self.between, self._project)]

    def _cell(self, place: Place, sums: list[Var]) -> None:
        i, f, g, o = (a + b for a, b in zip(sums, self.load("x", place), strict=True))
        i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
        c = f * self.load_before("c", place) + i * g
        self.store("gates", place, i, f, g, o)
        self.store("c", place, c)
        if "projection" in self.tensors:
            self.at("c", place, self.between)[0].store(o * tanh(c), place.lanes)
        else:
            self.store("h", place, o * tanh(c))

    def _project(self, place: Place, sums: list[Var]) -> None:
        self.store("h", place, *sums)


class Gru(Cell):
    name, gates = "Gru", 3
    takes, gives = ("x", "r", "h0", "bias"), ("h", "gates")

    def stages(self) -> list[Stage]:
        state = functools.partial(self.before, "h")
        return [Stage(self.weights("r"), state, self._cell, self.reads("x"))]

    def _cell(self, place: Place, sums: list[Var]) -> None:
        x_reset, x_update, x_new = self.load("x", place)
        reset, update, linear = (a + b for a, b in zip(sums, self.load("bias", place), strict=True))
        reset, update = sigmoid(x_reset + reset), sigmoid(x_update + update)
        new = tanh(x_new + reset * linear)
        self.store("gates", place, reset, update, new, linear)
        self.store("h", place, new + update * (self.load_before("h", place) - new))


class Rnn(Cell):
    name, gates = "Rnn", 1
    takes, gives = ("x", "r", "h0"), ("h",)

    def stages(self) -> list[Stage]:
        state = functools.partial(self.before, "h")
        return [Stage(self.weights("r"), state, self._cell, self.reads("x"))]

    def _cell(self, place: Place, sums: list[Var]) -> None:
        activation = FORMULAS[attribute(self.node, "activation")]
        self.store("h", place, activation(sums[0] + self.load("x", place)[0]))


class CellGrad(Cell):
    """A step multiplies the last one's gradient. One more product gives the first state's."""

    is_gradient = True
    # The gradient of the product, and the result that carries a cotangent from step to step.
    multiplied: ClassVar[str] = "dx"
    carried: ClassVar[str | None] = None

    def prepare(self) -> int:
        k = self.k
        if self.carried:
            for i, lanes in k.vectors(self.batch * self.width, k.processor.lanes(self.kind)):
                (self.matrix(self.carried) + i).store(0, lanes)
        return int(self.tensors["dh0"] in self.needed)

    def stages(self) -> list[Stage]:
        saved = [name for name in ("gates", "c", "h") if name in self.tensors]
        return [self.through_weights(self.cell, saved)]

    def cell(self, place: Place, dh: Var) -> None:
        raise NotImplementedError

    def through_weights(self, then: Any, saved: Sequence[str]) -> Stage:
        def finish(place: Place, sums: list[Var]) -> None:
            dh = sums[0] + self.load("dh0", place)[0] if self.carried == "dh0" else sums[0]
            with self.k.when(place.step < self.steps):
                then(place, self.plus("dy", place, dh))
            if self.tensors["dh0"] in self.needed:
                with self.k.when(place.step.equals(self.steps)):
                    self.store("dh0", place, dh)

        def later(step: Int) -> Pointer:
            return self.matrix(self.multiplied, step - 1)

        return Stage(self.weights("r"), later, finish, self.reads(*saved), starts_at_zero=True)

    def plus(self, name: str, place: Place, x: Var) -> Var:
        """Add a cotangent, if there is one."""
        if name not in self.folded:
            return x
        matrix = Matrix(self.k, self.folded[name], self.shapes[name], (1, 2))
        matrix.move({0: self.time(place.step)})
        return x + matrix.along_row(place.row, place.column, place.lanes)


class LstmGrad(CellGrad):
    name, gates, carried = "LstmGrad", 4, "dc0"
    takes = "r", "c0", "c", "gates", "dy", "d_cells", "projection"
    gives = "dx", "dh0", "dc0", "dh"

    def stages(self) -> list[Stage]:
        if "projection" not in self.tensors:
            return super().stages()
        second = Stage(
            self.weights("projection"),
            functools.partial(self.matrix, "dh"),
            lambda place, sums: self.cell(place, *sums),
            self.reads("gates", "c"),
        )
        return [self.through_weights(functools.partial(self.store, "dh"), ()), second]

    def cell(self, place: Place, dh: Var) -> None:
        (i, f, g, o), squashed = self.load("gates", place), tanh(*self.load("c", place))
        dc = self.plus("d_cells", place, *self.load("dc0", place)) + _tanh_grad(dh * o, squashed)
        di, df = _sigmoid_grad(dc * g, i), _sigmoid_grad(dc * self.load_before("c", place), f)
        self.store("dx", place, di, df, _tanh_grad(dc * i, g), _sigmoid_grad(dh * squashed, o))
        self.store("dc0", place, dc * f)


class GruGrad(CellGrad):
    name, gates, multiplied, carried = "GruGrad", 3, "d_product", "dh0"
    takes, gives = ("r", "h0", "h", "gates", "dy"), ("dx", "dh0", "d_product")

    def cell(self, place: Place, dh: Var) -> None:
        reset, update, new, linear = self.load("gates", place)
        kept = dh * update
        d_new = _tanh_grad(dh - kept, new)
        d_reset = _sigmoid_grad(d_new * linear, reset)
        d_update = _sigmoid_grad(dh * (self.load_before("h", place) - new), update)
        self.store("dx", place, d_reset, d_update, d_new)
        self.store("d_product", place, d_reset, d_update, d_new * reset)
        self.store("dh0", place, kept)


class RnnGrad(CellGrad):
    name, gates = "RnnGrad", 1
    takes, gives = ("r", "h", "dy"), ("dx", "dh0")

    def cell(self, place: Place, dh: Var) -> None:
        through = FORMULAS[attribute(self.node, "activation") + "Grad"]
        self.store("dx", place, through(dh, *self.load("h", place)))


CELLS: dict[str, type[Schedule]] = {
    "GruSteps": Gru,
    "GruStepsGrad": GruGrad,
    "LstmSteps": Lstm,
    "LstmStepsGrad": LstmGrad,
    "RnnSteps": Rnn,
    "RnnStepsGrad": RnnGrad,
}
