"""What the kernels of recurrent layers share: their tensors, and their way through time.

They take a few steps at a time. The products with the input, and the weights' gradients, are made
for those steps alone, so the gates' operands and gradients stay in the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.expressions import Expression, Load
from ortgrad.kernels.indexing import Index
from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import BITS, Int, Var, ceil_div, least, most, where
from ortgrad.kernels.matrices import Matrix
from ortgrad.kernels.members import Member, Operands, Schedule
from ortgrad.kernels.memory import REGISTERS, Pointer
from ortgrad.kernels.polynomial import Size
from ortgrad.kernels.recurrence import Place, Weights
from ortgrad.kernels.sizes import Sizes
from ortgrad.kernels.tiles import RUN

# These are read once, so other nodes may be folded into them. The rest are read from memory.
_FOLDED = ("w", "r", "projection", "dy", "d_cells")
# Each tensor's axes: the steps, the batch, the input's features, all gates, the cell's width and
# four times that. The hidden state's width is `p`, which a projection makes another.
_SHAPES = {
    "x": "tbf", "w": "gf", "bias": "g", "r": "gp", "r_bias": "g", "projection": "pw",
    "h0": "bp", "h": "tbp", "c0": "bw", "c": "tbw", "gates": "tb4", "dy": "tbp", "d_cells": "tbw",
    "d_shares": "tbg", "dw": "gf", "d_bias": "g", "dr": "gp", "d_r_bias": "g",
    "dh0": "bp", "dh": "tbp", "dc0": "bw",
}  # fmt: skip


class Chunk(NamedTuple):
    """Some steps, which are so many rows of a series from row `top` on."""

    first_step: Any
    last_step: Any
    top: Any
    rows: Any


class Series(Schedule):
    """Steps count in the order in which the kernel takes them, and times as they lie in memory."""

    gates: ClassVar[int]
    takes: ClassVar[Sequence[str]]
    gives: ClassVar[Sequence[str]]
    is_gradient: ClassVar[bool] = False

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        shapes = {name: sizes.shape(x) for name, x in cls._named(node, node.outputs).items()}
        (rows, hidden), (steps, batch, features) = shapes["r"], shapes["x"]
        if not all(isinstance(size, int) and size for size in (rows, hidden, features)):
            return False
        width = cast(int, rows) // cls.gates
        axes = dict(
            zip("tbfgpw4", (steps, batch, features, rows, hidden, width, 4 * width), strict=True)
        )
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
        self.folded: dict[str, Expression] = {}
        self.operands = []
        for name in (name for name in self.takes if name in self.tensors):
            if name in _FOLDED:
                self.folded[name] = r.operand(self.tensors[name], self.shapes[name], [-1])
            else:
                self.tensors[name] = r.in_memory(self.tensors[name])
            self.operands.append(self.folded.get(name) or Load(self.tensors[name], Index()))
        self.width = cast(int, self.shapes["r"][0]) // self.gates
        self.reverse = bool(attribute(node, "reverse"))
        self.descends = self.reverse != self.is_gradient
        # Rows that are an odd number of lines apart do not compete for one set of the cache.
        line = 512 // BITS[self.kind]
        self.stride = (ceil_div(self.gates * self.width, line) | 1) * line

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        self.k, self._needed = k, needed
        self.steps, self.batch, _ = map(k.size, self.shapes["x"])
        # With two steps at least, none overwrites the one before it.
        self.span = most(least(RUN // most(self.batch, 1), self.steps), 2)
        self.loops()

    def loops(self) -> None:
        raise NotImplementedError

    def wants(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name] in self._needed

    def length(self, name: str) -> int:
        return cast(int, self.shapes[name][-1])

    def weights(self, name: str, rows: Size | None = None) -> Weights:
        """`rows` is how many it multiplies at once, if not the batch."""
        tall, wide = cast(list[int], self.shapes[name])
        gates = self.gates if name == "r" else 1
        sizes = (1, tall, wide) if self.is_gradient else (gates, wide, tall // gates)
        matrix = Matrix(self.k, self.folded[name], self.shapes[name], (0, 1))
        return Weights(self.k, self.kind, matrix, sizes, rows or self.shapes["x"][1])

    def reserve(self, weights: Sequence[Weights], *lengths: Int) -> list[Pointer]:
        """Pack the weights, and return more arrays of these lengths."""
        arrays = self.k.scratch(self.kind, 1, *lengths, *(each.size for each in weights))(0)
        for each, memory in zip(weights, arrays[len(lengths) :], strict=True):
            each.pack(memory, turned=not self.is_gradient)
        return arrays[: len(lengths)]

    def chunks(self) -> Iterator[Chunk]:
        """No steps are one empty chunk."""
        count = most(ceil_div(self.steps, self.span), 1)
        for n in self.k.loop(count):
            start = (count - 1 - n if self.descends else n) * self.span
            stop = least(start + self.span, self.steps)
            steps = (self.steps - stop, self.steps - start) if self.descends else (start, stop)
            yield Chunk(*steps, start * self.batch, (stop - start) * self.batch)

    def time(self, step: Int) -> Any:
        return self.steps - 1 - step if self.descends else step

    def in_chunk(self, memory: Pointer, step: Int, row: Int = 0) -> Pointer:
        """A row of an array that has all gates for one chunk."""
        return memory + (self.time(step) % self.span * self.batch + row) * self.stride

    def each_gate(self, memory: Pointer, place: Place) -> list[Pointer]:
        first = self.in_chunk(memory, place.step, place.row) + place.column
        return [first + gate * self.width for gate in range(self.gates)]

    def start(self, name: str) -> Pointer:
        return (self.k.write if name in self.gives else self.k.read)(self.tensors[name])

    def matrix(self, name: str, step: Int) -> Pointer:
        """A tensor's [batch, width] at a step."""
        if len(self.shapes[name]) < 3:
            return self.start(name)
        return self.start(name) + self.time(step) * self.batch * self.length(name)

    def before(self, name: str, step: Int) -> Pointer:
        """The state that the forward pass began this step with."""
        earlier = self.k.index(step) + (1 if self.is_gradient else -1)
        given = earlier.equals(self.steps if self.is_gradient else -1)
        first, other = self.start(f"{name}0"), self.matrix(name, earlier)
        return Pointer(where(given, first.address, other.address), first.element)

    def at(self, name: str, place: Place, matrix: Pointer | None = None) -> list[Pointer]:
        """The place in each gate of a tensor, or of a matrix in the same shape."""
        length = self.length(name)
        row = place.row * length if len(self.shapes[name]) > 1 else 0
        first = (matrix or self.matrix(name, place.step)) + (row + place.column)
        count = length // self.width if _SHAPES[name][-1] in "g4" else 1
        return [first + gate * self.width for gate in range(count)]

    def load(self, name: str, place: Place) -> list[Var]:
        return [address.load(place.lanes) for address in self.at(name, place)]

    def load_before(self, name: str, place: Place) -> Var:
        return self.at(name, place, self.before(name, place.step))[0].load(place.lanes)

    def store(self, name: str, place: Place, *parts: Var) -> None:
        for address, x in zip(self.at(name, place), parts, strict=True):
            address.store(x, place.lanes)

    def reads(self, *names: str) -> Callable[[Place], list[Pointer]]:
        return lambda place: [x for name in names for x in self.at(name, place)]
