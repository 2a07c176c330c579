"""One Triton kernel being written: its tensors, its sizes and its grid."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from onnx_ir import DataType, Value

from ortgrad.graph.values import dtype
from ortgrad.kernels.codegen.kernel import ENTRY
from ortgrad.kernels.codegen.language import I32, I64, PTR, Int, Type, Var, ceil_div, where
from ortgrad.kernels.codegen.pointers import REGISTERS
from ortgrad.kernels.fuser.fusion import Fusion
from ortgrad.kernels.launch import Arguments, Terms, evaluate
from ortgrad.kernels.symbolic.polynomial import Size
from ortgrad.kernels.triton.language import ELEMENTS, TYPES, TritonModule

WARP = 32
_LARGEST_INT32 = 2**30  # Elements. It leaves room for blocks that reach past a tensor's end.


class Source(NamedTuple):
    text: str
    signature: dict[str, str]
    warps: int


class GlobalPointer:
    """Addresses in the device's memory. Where a mask is false, nothing is read or written."""

    def __init__(self, k: TritonModule, address: Var, element: DataType) -> None:
        self.k, self.address, self.element = k, address, element

    def __add__(self, offset: Int) -> GlobalPointer:
        if isinstance(offset, int) and not offset:
            return self
        address = self.k.binary("add", self.address, self.k.index(offset))
        return GlobalPointer(self.k, address, self.element)

    def load(self, mask: Var | None = None) -> Var:
        k, kind = self.k, REGISTERS[self.element]
        given = self.address.text
        if mask is not None:
            given = f"{k.broadcast(self.address, mask).text}, {mask.text}, 0"
        unpack = " != 0" if self.element == DataType.BOOL else f".to({TYPES[kind]})"
        return k.emit(Type(kind), f"tl.load({given}){unpack}")

    def store(self, value: Var, mask: Var | None = None) -> None:
        """A value for a half-precision tensor must already be rounded."""
        address = self.k.broadcast(self.address, value)
        given = address if mask is None else self.k.broadcast(address, mask)
        self.k.line(
            f"tl.store({given.text}, {value.text}, {mask.text if mask is not None else None})"
        )


class TritonKernel(TritonModule):
    """A kernel with one or more independent parts, each on a range of the grid's blocks."""

    def __init__(self, fusion: Fusion, warps: int) -> None:
        super().__init__()
        self.arguments, self.sizes, self.warps = Arguments(fusion), fusion.sizes, warps
        self.outputs = {y: i for i, y in enumerate(fusion.outputs)}
        self.counted: list[int] = []
        self.grid: list[list[tuple[Terms, int]]] = []
        members = [member for part in fusion.parts for member in part]
        tensors = [x for m in members for x in (*m.outputs, *(load.tensor for load in m.loads))]
        counts = [*map(self.sizes.count, tensors), *(member.total for member in members)]
        small = all(isinstance(count, int) and count < _LARGEST_INT32 for count in counts)
        self.counter = I32 if small else I64  # The type of positions.
        self._blocks: Any = 0
        self._alone = len(fusion.parts) == 1

    def read(self, tensor: Value) -> GlobalPointer:
        address = self.named(f"x{self.arguments.read(tensor)}", PTR)
        return GlobalPointer(self, address, dtype(tensor))

    def write(self, tensor: Value) -> GlobalPointer:
        return GlobalPointer(self, self.named(f"y{self.outputs[tensor]}", PTR), dtype(tensor))

    def count(self, tensor: Value) -> Var:
        """How many elements an input really has."""
        if (position := self.arguments.read(tensor)) not in self.counted:
            self.counted.append(position)
        return self.named(f"n{position}", I64)

    def size(self, size: Size) -> Any:
        """An int or a run-time value. It is emitted as a product, so Triton sees its divisors."""
        terms = self.arguments.terms(size)
        variables = [self.named(f"s{i}", I64) for i in range(len(self.arguments.variables))]
        return evaluate(terms, variables)

    def promote(self, *operands: Any) -> list[Var]:
        """Promote 32-bit positions when another operand is a 64-bit size."""
        wide = any(isinstance(x, Var) and x.kind == I64 for x in operands)
        return super().promote(*(x.to(I64) if wide and isinstance(x, Var) else x for x in operands))

    @contextlib.contextmanager
    def part(self, *tiling: tuple[Size, int]) -> Iterator[list[Var]]:
        """Write one part. It yields the block's first position on each axis, innermost first."""
        self.grid.append([(self.arguments.terms(length), block) for length, block in tiling])
        counts = [ceil_div(self.size(length), block) for length, block in tiling]
        program, first = self.function_of("program_id", I32, 0).to(self.counter), self._blocks
        total: Any = 1
        for count in counts:
            total = total * count
        self._blocks = first + total
        with self.when(self._alone or (program >= first) & (program < self._blocks)):
            number, starts = program - first, []
            for i, (count, (_, block)) in enumerate(zip(counts, tiling, strict=True), 1):
                starts.append((number if i == len(tiling) else number % count) * block)
                number = number if i == len(tiling) else number // count
            yield starts

    def block(self, start: Int, length: int, axis: int, rank: int) -> Var:
        """`length` positions from `start`, along one axis of a block."""
        place = ", ".join(":" if i == axis else "None" for i in range(rank))
        return self.emit(Type(I32), f"tl.arange(0, {length})[{place}]").to(self.counter) + start

    def within(self, positions: Var, length: Size, block: int) -> Var | None:
        """The mask for blocks that cover a length, if the last is not full."""
        whole = isinstance(length, int) and length % block == 0
        return None if whole else positions < self.size(length)

    def fail_if(self, condition: Var) -> None:
        """A bad index triggers a device-side assertion, as it does in eager."""
        self.line(f'tl.device_assert({(~condition).text}, "ortgrad: an index is out of range")')

    def choose(self, conditions: Sequence[Var], options: Sequence[Any]) -> Var:
        """The option after the last condition that holds, or else the first."""
        chosen = options[0]
        for condition, option in zip(conditions, options[1:], strict=True):
            chosen = where(condition, option, chosen)
        return self.index(chosen)

    def source(self) -> Source:
        """Call it after `arguments.tensors`, which may add variables."""
        arguments = self.arguments
        signature = {f"x{i}": f"*{ELEMENTS[dtype(x)]}" for x, i in arguments.inputs.items()}
        signature |= {f"y{i}": f"*{ELEMENTS[dtype(y)]}" for y, i in self.outputs.items()}
        signature |= {f"s{i}": "i64" for i in range(len(arguments.variables))}
        signature |= {f"n{i}": "i64" for i in self.counted}
        header = f"def {ENTRY}({', '.join(signature)}):"
        return Source("\n".join([header, *self.lines, ""]), signature, self.warps)
