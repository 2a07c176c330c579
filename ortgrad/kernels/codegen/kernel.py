"""The builder for one CPU kernel: its tensors, sizes, threads and scratch memory."""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnx_ir import Value

from ortgrad.graph.values import dtype
from ortgrad.kernels.codegen.language import (
    BITS,
    I32,
    I64,
    PTR,
    Int,
    Module,
    Type,
    Var,
    ceil_div,
    larger,
    round_up,
    smaller,
)
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.processor import Processor
from ortgrad.kernels.symbolic import polynomial
from ortgrad.kernels.symbolic.polynomial import Size
from ortgrad.kernels.symbolic.sizes import Sizes

DOMAIN, ENTRY = "ortgrad.kernels", "kernel"
MOST_INPUTS = 1024
# Work is counted in units of one element of a simple element-wise formula. With less work than
# this, one thread finishes before a second could start.
GRAIN = 2**14
_MIN_THREADED_WORK = 8 * GRAIN  # Waking a sleeping thread takes far longer still.
_STACK_BYTES = 2**16


class Slot(enum.IntEnum):
    """The entries of the table that `int kernel(table)` is called with. Each takes 8 bytes."""

    INPUTS = 0  # The address of an array with each input's data address.
    THREADS = 1
    OUTPUT = 2  # output(table, position, sizes, rank) allocates an output and returns its data.
    PARALLEL = 3  # parallel(table, task, count, argument) calls task(argument, i) for each i.
    SCRATCH = 4  # scratch(table, bytes) returns scratch memory. A run may call it only once.
    COUNT = 5  # count(table, position) returns how many elements an input has.
    STATUS = 6  # Becomes non-null when one of the functions above fails.
    TALLY = 7  # The address of the two counters that `Kernel.tally` adds to.
    QUEUE = 8  # On a GPU, the address of: cuLaunchKernel, the kernel's handle, and the stream.


class Outcome(enum.IntEnum):
    DONE = 0
    BAD_INDEX = 1
    BAD_SIZE = 2
    NOT_LAUNCHED = 3


class Kernel(Module):
    """A kernel being built.

    Emit its body inside `with kernel.body():`. A tensor becomes an input when it is first read.
    """

    def __init__(self, processor: Processor, sizes: Sizes, is_trusted: Callable[[Value], bool]):
        """The kernel checks at each call the size of any input that fails `is_trusted`."""
        super().__init__()
        self.processor, self.sizes, self._is_trusted = processor, sizes, is_trusted
        self.inputs: dict[Value, Pointer] = {}
        self.outputs: dict[Value, Pointer] = {}
        self.threaded = False
        self._sizes: dict[Size, Int] = {}

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        with self.function(ENTRY, I32, call=PTR) as (call,):
            self._main, self._call = self.current, Pointer(call, PTR)
            with self._at_start():
                self._outcome = Pointer.on_stack(self, I32, 1)
                self._outcome.store(Outcome.DONE)
            yield
            self.finish(self._outcome.load())

    def read(self, tensor: Value) -> Pointer:
        if tensor not in self.inputs:
            with self._at_start():
                position = len(self.inputs)
                address = Pointer(self._call[Slot.INPUTS], PTR)[position]
                self.inputs[tensor] = Pointer(address, dtype(tensor))
                expected = self.sizes.count(tensor)
                if expected is not None and not self._is_trusted(tensor):
                    count = self._service(Slot.COUNT, I64, position)
                    with self.when(count.differs(self.size(expected))):
                        self.finish(self.constant(Outcome.BAD_SIZE, I32))
        return self.inputs[tensor]

    def count(self, tensor: Value) -> Var:
        """Return an input's actual number of elements, at run time."""
        self.read(tensor)
        with self._at_start():
            return self._service(Slot.COUNT, I64, list(self.inputs).index(tensor))

    def write(self, tensor: Value, shape: Sequence[Size] | None = None) -> Pointer:
        """Allocate an output on first use, and return its data. `shape` overrides the tensor's."""
        if tensor not in self.outputs:
            shape = self.sizes.shape(tensor) if shape is None else shape
            with self._at_start():
                table = Pointer.on_stack(self, I64, max(len(shape), 1))
                for axis, size in enumerate(shape):
                    table[axis] = self.size(size)
                address = self._service(
                    Slot.OUTPUT, PTR, len(self.outputs), table.address, len(shape)
                )
                self.outputs[tensor] = Pointer(address, dtype(tensor))
        return self.outputs[tensor]

    def size(self, size: Size) -> Any:
        """Return a static size as an int, and a dynamic one as its value at run time."""
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            with self._at_start():
                parts: list[Any] = [
                    functools.reduce(operator.mul, map(self._variable, monomial), coefficient)
                    for monomial, coefficient in polynomial.terms(size)
                ]
                self._sizes[size] = sum(parts)
        return self._sizes[size]

    def _variable(self, number: int) -> Var:
        return self.read(self.sizes.holder(number))[0]

    def table(self, numbers: Sequence[int]) -> Pointer:
        """Return a pointer to a constant lookup table of int64."""
        return Pointer(self.array(numbers, I64), I64)

    def fail_if(self, condition: Var) -> None:
        """Make the run fail with a bad index if the condition holds in any lane.

        The kernel still runs to its end, so the caller must also mask the access.
        """
        with self.when(condition.any()):
            self._outcome.store(Outcome.BAD_INDEX)

    def workers(self, units: Int, work: Int, per_thread: int = 1) -> Int:
        """Return how many tasks should share `units` independent units with `work` in total."""
        self.threaded |= not isinstance(work, int) or work >= _MIN_THREADED_WORK
        if isinstance(wanted := smaller(units, work // GRAIN), int) and wanted < 2:
            return 1
        threads = self._call.of(I64)[Slot.THREADS]
        return larger(smaller(wanted, threads * per_thread), 1)

    def parallel(self, workers: Int) -> Iterator[Int]:
        """Run the body on ONNX Runtime's threads, once for each worker."""
        if isinstance(workers, int):
            yield from self.loop(workers)
            return
        name = f"task{self.name()[1:]}"
        with self.function(name, "void", table=PTR, worker=I64) as (_, worker):
            task = self.current
            yield worker
        table = self.allocate(I64, max(len(task.captured), 1))
        for position, x in enumerate(task.captured):
            slot = (Pointer(table, I64) + position).address
            self.line(f"store {x.typed}, {slot.typed}")
        self._service(Slot.PARALLEL, PTR, self.symbol(name), workers, table)

    def parallel_loop(self, units: Int, work: Int) -> Iterator[Int]:
        """Loop over independent units, on as many threads as `work` justifies."""
        workers = self.workers(units, work, per_thread=4)
        for worker in self.parallel(workers):
            start, stop = portion(units, worker, workers)
            yield from self.loop(stop, start=start)

    def scratch(self, kind: str, workers: Int, *counts: Int) -> Callable[[Int], list[Pointer]]:
        """Allocate arrays of the lengths `counts` per worker. Return a function that gets them."""
        width = BITS[kind] // 8
        lengths = [round_up(count, 64 // width) for count in counts]
        per_worker: Any = sum(lengths)
        if isinstance(total := per_worker * workers, int) and total * width <= _STACK_BYTES:
            memory = Pointer.on_stack(self, kind, max(total, 1))
        else:
            memory = Pointer(self._service(Slot.SCRATCH, PTR, total * width), kind)
        return lambda worker: [
            memory + (worker * per_worker + sum(lengths[:i])) for i in range(len(counts))
        ]

    def shared_scratch(
        self, kind: str, shared: Int, workers: Int, *counts: Int
    ) -> tuple[Pointer, Callable[[Int], list[Pointer]]]:
        """Allocate one array of the length `shared` for all workers, and arrays as in `scratch`."""
        lengths = [round_up(count, 512 // BITS[kind]) for count in counts]
        common, private = self.scratch(kind, 1, shared, sum(lengths) * workers)(0)
        starts = [sum(lengths[:i]) for i in range(len(counts))]
        return common, lambda worker: [
            private + (worker * sum(lengths) + start) for start in starts
        ]

    def tally(self, total: Int = 0, skipped: Int = 0) -> None:
        """Count for the report how many multiplications eager does, and how many are skipped."""
        for i, count in enumerate((total, skipped)):
            if isinstance(count, Var) or count:
                counter = (Pointer(self._call[Slot.TALLY], I64) + i).address
                self.emit(
                    Type(I64), f"atomicrmw add {counter.typed}, {self.index(count).typed} monotonic"
                )

    def _service(self, slot: Slot, result: str, *arguments: Int) -> Var:
        """Call one of the table's functions, and return from the kernel if it failed."""
        returned = self.call(self._call[slot], Type(result), self._call.address, *arguments)
        with self.when(self._call.of(I64)[Slot.STATUS].differs(0)):
            self.finish(self.constant(Outcome.DONE, I32))
        return returned

    @contextlib.contextmanager
    def _at_start(self) -> Iterator[None]:
        """Emit into the kernel's prologue, so that every loop and task can use the result."""
        main = self._main
        saved = self.current, main.lines
        self.current, main.lines = main, main.prologue
        yield
        self.current, main.lines = saved


def portion(units: Int, worker: Int, workers: Int) -> tuple[Any, Any]:
    """Split `units` evenly among the workers, and return the start and stop of one's share."""
    return ceil_div(units * worker, workers), ceil_div(units * (worker + 1), workers)
