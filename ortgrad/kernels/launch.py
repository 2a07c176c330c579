"""How a GPU's kernel is launched: a description in plain data, and the host's code for it."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx_ir import Value

from ortgrad.kernels.codegen.kernel import ENTRY, Outcome, Slot
from ortgrad.kernels.codegen.language import I32, I64, PTR, Int, Module, Type, Var, ceil_div
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.fuser.fusion import Fusion
from ortgrad.kernels.symbolic import polynomial
from ortgrad.kernels.symbolic.polynomial import Size

# A polynomial in the sizes that are the node's first input, as (positions, coefficient) terms.
Terms = Sequence[tuple[Sequence[int], int]]
# Generated and stock kernels load this many bytes at once, and need addresses aligned to it.
ALIGNMENT = 16
_HIDDEN_ARGUMENTS = 2  # Triton adds pointers for scratch memory, which our kernels do not use.


class Launch(NamedTuple):
    """The kernel takes the addresses of its inputs and outputs, the variables, then the counts."""

    variables: int
    inputs: list[Terms | None]  # How many elements each must have.
    outputs: list[list[Terms]]  # Their shapes.
    counted: list[int]  # The inputs whose element counts are passed to the kernel.
    grid: list[list[tuple[Terms, int]]]  # For each part, (length, block size) by axis.
    threads: int
    shared_bytes: int
    binary: str  # In base64.

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: str) -> Launch:
        return cls(*json.loads(text))


class Arguments:
    """A kernel's tensors and variables, numbered by first use, so that equal layers share code."""

    def __init__(self, fusion: Fusion) -> None:
        self.sizes, self.outputs = fusion.sizes, fusion.outputs
        self.inputs: dict[Value, int] = {}
        self.variables: dict[int, int] = {}  # From the graph's numbers to the kernel's.

    def read(self, tensor: Value) -> int:
        return self.inputs.setdefault(tensor, len(self.inputs))

    def terms(self, size: Size) -> Terms:
        return [
            ([self.variables.setdefault(n, len(self.variables)) for n in monomial], factor)
            for monomial, factor in polynomial.terms(size)
        ]

    @property
    def holders(self) -> list[Value]:
        """The values that hold the variables."""
        return list(map(self.sizes.holder, self.variables))

    def tensors(self) -> tuple[int, list[Terms | None], list[list[Terms]]]:
        """The first fields of a `Launch`, once the kernel has been written."""
        counts = map(self.sizes.count, self.inputs)
        inputs = [None if count is None else self.terms(count) for count in counts]
        outputs = [list(map(self.terms, shape)) for shape in self.outputs.values()]
        return len(self.variables), inputs, outputs


def evaluate(terms: Terms, variables: Any) -> Any:
    """Evaluate a polynomial on ints, or on values of the kernel language."""
    return sum(
        functools.reduce(operator.mul, (variables[i] for i in monomial), factor)
        for monomial, factor in terms
    )


def host_source(launch: Launch) -> str:
    """The host function's source: it checks sizes, allocates the outputs and launches."""
    k = Module()
    with k.function(ENTRY, I32, call=PTR) as (address,):
        call = Pointer(address, PTR)

        def service(slot: Slot, result: str, *arguments: Int) -> Var:
            found = k.call(call[slot], Type(result), address, *arguments)
            with k.when(call.of(I64)[Slot.STATUS].differs(0)):
                k.finish(k.constant(Outcome.DONE, I32))
            return found

        data = Pointer(call[Slot.INPUTS], PTR)
        variables = [Pointer(data[0], I64)[i] for i in range(launch.variables)]
        counts = [service(Slot.COUNT, I64, i + 1) for i in range(len(launch.inputs))]
        for count, expected in zip(counts, launch.inputs, strict=True):
            with k.when(expected is not None and count.differs(evaluate(expected, variables))):
                k.finish(k.constant(Outcome.BAD_SIZE, I32))
        arguments = [data[i + 1] for i in range(len(launch.inputs))]
        for position, shape in enumerate(launch.outputs):
            sizes = _on_stack(k, [k.index(evaluate(size, variables)) for size in shape])
            arguments.append(service(Slot.OUTPUT, PTR, position, sizes.address, len(shape)))
        arguments += [*variables, *(counts[i] for i in launch.counted)]
        values = _on_stack(k, arguments + [k.index(0)] * _HIDDEN_ARGUMENTS)
        places = [(values + i).address for i in range(len(arguments) + _HIDDEN_ARGUMENTS)]
        blocks = k.index(sum(block_count(part, variables) for part in launch.grid))
        with k.when(blocks > 0):
            queue = Pointer(call[Slot.QUEUE], PTR)
            grid = blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
            given = queue[1], *grid, queue[2], _on_stack(k, places).address, 0
            with k.when(k.call(queue[0], Type(I32), *given).differs(0)):
                k.finish(k.constant(Outcome.NOT_LAUNCHED, I32))
        k.finish(k.constant(Outcome.DONE, I32))
    return str(k)


def block_count(part: Sequence[tuple[Terms, int]], variables: Any) -> Any:
    counts = (ceil_div(evaluate(length, variables), block) for length, block in part)
    return functools.reduce(operator.mul, counts, 1)


def _on_stack(k: Module, values: Sequence[Var]) -> Pointer:
    """An array of integers and addresses."""
    array = Pointer.on_stack(k, I64, max(len(values), 1))
    for i, x in enumerate(values):
        (array + i).of(x.kind).store(x)
    return array
