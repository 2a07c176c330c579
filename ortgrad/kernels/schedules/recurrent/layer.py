"""The base class of the recurrent layers' kernels: their tensors and their chunks of time steps.

The input's products and the weights' gradients are computed one chunk at a time, so that the gates'
operands and gradients stay in the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import Int, Var, ceil_div, larger, smaller, where
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.matmul.micro_kernel import MAX_DEPTH
from ortgrad.kernels.schedules.matrix_views import Matrix
from ortgrad.kernels.schedules.recurrent.time_loop import Site, Weights
from ortgrad.kernels.schedules.scratch import padded_stride
from ortgrad.kernels.symbolic.expressions import Expression, Load
from ortgrad.kernels.symbolic.indexing import Index
from ortgrad.kernels.symbolic.polynomial import Size
from ortgrad.kernels.symbolic.sizes import Sizes

# These inputs are read once, so their producers may be inlined. The rest come from memory.
_INLINED = ("w", "r", "projection", "dy", "d_cells")
# Each tensor's axes: `t` time, `b` batch, `f` input features, `g` all gates, `w` the cell's width,
# `4` four times that, and `p` the hidden state's width, which differs from `w` only with a
# projection.
_SHAPES = {
    "x": "tbf", "w": "gf", "bias": "g", "r": "gp", "r_bias": "g", "projection": "pw",
    "h0": "bp", "h": "tbp", "c0": "bw", "c": "tbw", "gates": "tb4", "dy": "tbp", "d_cells": "tbw",
    "d_shares": "tbg", "dw": "gf", "d_bias": "g", "dr": "gp", "d_r_bias": "g",
    "dh0": "bp", "dh": "tbp", "dc0": "bw",
}  # fmt: skip


class Chunk(NamedTuple):
    """A range of steps, which covers `rows` rows of a [time * batch] sequence from row `top`."""

    first_step: Any
    last_step: Any
    top: Any
    rows: Any


class RecurrentLayer(Schedule):
    """One direction of one recurrent layer.

    A *step* counts in the order of execution, and a *time* counts in the order of memory.
    """

    gates: ClassVar[int]
    input_names: ClassVar[Sequence[str]]
    output_names: ClassVar[Sequence[str]]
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
        is_float = node.outputs[0].dtype in (DataType.FLOAT, DataType.DOUBLE)
        return is_float and fits and len(node.inputs) <= len(cls.input_names)

    @classmethod
    def _named(cls, node: Node, outputs: Sequence[Value]) -> dict[str, Value]:
        named_inputs = zip(cls.input_names, inputs(node), strict=False)
        return {
            name: x
            for name, x in (*named_inputs, *zip(cls.output_names, outputs, strict=False))
            if x
        }

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.node, self.kind = node, REGISTERS[dtype(outputs[0])]
        self.tensors = self._named(node, outputs)
        self.shapes = {name: r.sizes.shape(x) for name, x in self.tensors.items()}
        self.inlined: dict[str, Expression] = {}
        self.operands = []
        for name in (name for name in self.input_names if name in self.tensors):
            if name in _INLINED:
                self.inlined[name] = r.operand(self.tensors[name], self.shapes[name], [-1])
            else:
                self.tensors[name] = r.in_memory(self.tensors[name])
            self.operands.append(self.inlined.get(name) or Load(self.tensors[name], Index()))
        self.width = cast(int, self.shapes["r"][0]) // self.gates
        self.reverse = bool(attribute(node, "reverse"))
        self.descends = self.reverse != self.is_gradient
        self.stride = padded_stride(self.gates * self.width, self.kind)

    def write(self, k: Kernel, members: Sequence[Member], needed: Container[Value]) -> None:
        self.k, self._needed = k, needed
        self.steps, self.batch, _ = map(k.size, self.shapes["x"])
        # With at least two steps in a chunk, no step overwrites its predecessor's gates.
        self.chunk_steps = larger(smaller(MAX_DEPTH // larger(self.batch, 1), self.steps), 2)
        self.loops()

    def loops(self) -> None:
        raise NotImplementedError

    def is_needed(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name] in self._needed

    def length(self, name: str) -> int:
        return cast(int, self.shapes[name][-1])

    def weights(self, name: str, rows: Size | None = None) -> Weights:
        """Return a weight to pack. `rows` is the left operand's height, by default the batch."""
        height, width = cast(list[int], self.shapes[name])
        gates = self.gates if name == "r" else 1
        sizes = (1, height, width) if self.is_gradient else (gates, width, height // gates)
        matrix = Matrix(self.k, self.inlined[name], self.shapes[name], (0, 1))
        return Weights(self.k, self.kind, matrix, sizes, rows or self.shapes["x"][1])

    def reserve(self, weights: Sequence[Weights], *lengths: Int) -> list[Pointer]:
        """Allocate scratch memory, pack the weights, and return further arrays of `lengths`."""
        arrays = self.k.scratch(self.kind, 1, *lengths, *(matrix.size for matrix in weights))(0)
        for matrix, memory in zip(weights, arrays[len(lengths) :], strict=True):
            matrix.pack(memory, transposed=not self.is_gradient)
        return arrays[: len(lengths)]

    def chunks(self) -> Iterator[Chunk]:
        """Loop over the chunks in the order of execution. An empty sequence has one empty chunk."""
        count = larger(ceil_div(self.steps, self.chunk_steps), 1)
        for n in self.k.loop(count):
            start = (count - 1 - n if self.descends else n) * self.chunk_steps
            stop = smaller(start + self.chunk_steps, self.steps)
            steps = (self.steps - stop, self.steps - start) if self.descends else (start, stop)
            yield Chunk(*steps, start * self.batch, (stop - start) * self.batch)

    def time(self, step: Int) -> Any:
        return self.steps - 1 - step if self.descends else step

    def in_chunk(self, memory: Pointer, step: Int, row: Int = 0) -> Pointer:
        """Return a row's address in a scratch array that holds all gates for one chunk."""
        return memory + (self.time(step) % self.chunk_steps * self.batch + row) * self.stride

    def each_gate(self, memory: Pointer, site: Site) -> list[Pointer]:
        first = self.in_chunk(memory, site.step, site.row) + site.column
        return [first + gate * self.width for gate in range(self.gates)]

    def data(self, name: str) -> Pointer:
        return (self.k.write if name in self.output_names else self.k.read)(self.tensors[name])

    def matrix(self, name: str, step: Int) -> Pointer:
        """Return the address of a tensor's [batch, width] slice at a step."""
        if len(self.shapes[name]) < 3:
            return self.data(name)
        return self.data(name) + self.time(step) * self.batch * self.length(name)

    def previous(self, name: str, step: Int) -> Pointer:
        """Return the address of the state with which the forward pass began this step."""
        earlier = self.k.index(step) + (1 if self.is_gradient else -1)
        is_initial = earlier.equals(self.steps if self.is_gradient else -1)
        first, other = self.data(f"{name}0"), self.matrix(name, earlier)
        return Pointer(where(is_initial, first.address, other.address), first.element)

    def at(self, name: str, site: Site, matrix: Pointer | None = None) -> list[Pointer]:
        """Return the site's address in each gate of a tensor, or of a matrix of the same shape."""
        length = self.length(name)
        row = site.row * length if len(self.shapes[name]) > 1 else 0
        first = (matrix or self.matrix(name, site.step)) + (row + site.column)
        count = length // self.width if _SHAPES[name][-1] in "g4" else 1
        return [first + gate * self.width for gate in range(count)]

    def load(self, name: str, site: Site) -> list[Var]:
        return [address.load(site.lanes) for address in self.at(name, site)]

    def load_previous(self, name: str, site: Site) -> Var:
        return self.at(name, site, self.previous(name, site.step))[0].load(site.lanes)

    def store(self, name: str, site: Site, *parts: Var) -> None:
        for address, x in zip(self.at(name, site), parts, strict=True):
            address.store(x, site.lanes)

    def addresses_of(self, *names: str) -> Callable[[Site], list[Pointer]]:
        return lambda site: [x for name in names for x in self.at(name, site)]
