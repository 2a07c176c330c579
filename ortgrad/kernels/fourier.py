"""Fast Fourier transforms. A block of lines is transformed side by side, one in each lane.

A real transform of an even length is a complex one of half that. Lines are never packed together,
so none can pass its rounding or its NaN to another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels import expressions
from ortgrad.kernels.butterflies import Planes, Rows, Transform
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import Int, Lanes, Var, ceil_div, least, most, where
from ortgrad.kernels.matrices import Matrix, transposed
from ortgrad.kernels.members import Member, Operands, Schedule
from ortgrad.kernels.memory import REGISTERS, Pointer
from ortgrad.kernels.polynomial import divides, product
from ortgrad.kernels.sizes import Sizes

Place = Callable[[Int], Pointer]  # From a position along the axis to its row in a block.
_ALWAYS_WIDE = 2**12  # Up to this length, a block is a whole vector wide even for a single line.
_MOST_ELEMENTS = 2**20  # Of a block. A longer axis makes it narrower.


class Fourier(Schedule):
    """Fourier, RealFourier and RealFourierAdjoint."""

    name = "Fourier"

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        given = [sizes.shape(x) for x in _parts(node)]
        return dtype(node.outputs[0]) in (DataType.FLOAT, DataType.DOUBLE) and given[0] == given[-1]

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.outputs, axis = outputs, attribute(node, "axis")
        shape = r.sizes.shape(inputs(node)[0])
        inner = product(shape[axis + 1 :])
        # Vectors are read along the last axis, whether or not that is the transformed one.
        last = max(i for i, size in enumerate(shape) if size != 1 or i == axis)
        self.operands = [r.operand(x, shape, [last]) for x in _parts(node)]
        cuts = expressions.cuts(self.operands) - {1}
        whole = all(divides(inner, cut) for cut in cuts)
        runs = (
            [1, inner] if whole or last == axis else [product(shape[axis + 1 : last]), shape[last]]
        )
        self.shape = [product(shape[:axis]), shape[axis], *runs]
        self.count = r.sizes.shape(outputs[0])[axis]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        _Writer(self, k, needed).write()


def _parts(node: Node) -> list[Value]:
    return inputs(node)[: 1 if node.op_type == "RealFourier" else 2]


class _Writer:
    def __init__(self, schedule: Fourier, k: Kernel, needed: Any) -> None:
        self.k, self.kind = k, REGISTERS[dtype(schedule.outputs[0])]
        self.lanes = k.processor.lanes(self.kind)
        self.outer, self.given, self.middle, self.run = map(k.size, schedule.shape)
        self.count, self.turned = k.size(schedule.count), schedule.shape[2:] == [1, 1]
        axes = (0, 1) if self.turned else (1, 3)
        self.operands = [Matrix(k, x, schedule.shape, axes) for x in schedule.operands]
        self.results = [k.write(y) if y in needed else None for y in schedule.outputs]
        self.length = self.count if len(self.results) == 1 else self.given
        is_real = len(self.operands) != len(self.results)
        self.halved = 1 - self.length % 2 if is_real else 0  # 1 or 0.

    def write(self) -> None:
        k, lanes = self.k, self.lanes
        transform = Transform(k, self.kind, self.length >> self.halved)
        height = most(transform.room, self.length) + lanes
        lines = self.outer if self.turned else self.run
        width = lanes
        if not isinstance(height, int) or height > _ALWAYS_WIDE:
            width = most(least(least(lines, lanes), _MOST_ELEMENTS // height), 1)
        self.rows = rows = Rows(k, width, lanes)
        blocks = ceil_div(lines, width)
        units = blocks if self.turned else self.outer * self.middle * blocks
        workers = k.workers(units, units * width * self.length * 4)
        # An odd number of cache lines between the planes keeps them from evicting each other.
        self.plane, turns = (ceil_div(height * width, 16) | 1) * 16, self.length // 2 + lanes
        scratch = k.scratch(self.kind, workers, 4 * self.plane, 2 * turns, transform.table_size)
        for worker in k.parallel(workers):
            memory, roots, tables = scratch(worker)
            self.first, self.second = (
                Planes(memory + 2 * i * self.plane, self.plane) for i in range(2)
            )
            self.roots = Planes(roots, turns)
            if len(self.operands) != len(self.results):
                self.roots.fill_roots(self.length // 2 + 1, lambda j: j, self.length, lanes)
            transform.prepare(rows, tables, self.first, self.second)
            start, stop = portion(units, worker, workers)
            for unit in k.loop(stop, start=start):
                self.sheet, self.start = unit // blocks, unit % blocks * width
                self.real_lines = least(lines - self.start, width)
                self._block(transform)

    def _block(self, transform: Transform) -> None:
        first, second = self.first, self.second
        if len(self.operands) == len(self.results):
            self._load(self._places(first))
            self._store(self._places(transform(first, second)[0]))
        elif len(self.operands) == 1:
            self._load([self._samples(first)])
            for _ in self._if(1 - self.halved):
                self._clear([self._places(first)[1]], 0, self.length)
            found, free = transform(first, second)
            for _ in self._if(self.halved):
                self._untangle(found, free)
            result = free.where(self.halved > 0, found)
            self._drop_imaginary_ends(result)
            self._store(self._places(result))
        else:
            self._load(self._places(first))
            self._clear(
                self._places(first),
                self.given,
                where(self.halved > 0, self.length // 2 + 1, self.length),
            )
            self._drop_imaginary_ends(first)
            for _ in self._if(self.halved):
                self._tangle(first, second)
            halved = self.halved > 0
            given, free = second.where(halved, first), first.where(halved, second)
            self._store([self._samples(transform(given.swapped(), free.swapped())[0].swapped())])

    def _if(self, flag: Int) -> Any:
        """It runs once or not at all, and costs no code if the flag is known to be 0."""
        return self.k.loop(flag)

    def _places(self, planes: Planes) -> list[Place]:
        width = self.rows.width
        return [lambda i, part=part: part + i * width for part in (planes.real, planes.imag)]  # type: ignore[misc]

    def _samples(self, planes: Planes) -> Place:
        """Where the length is halved, the odd samples are the imaginary parts."""
        width, halved = self.rows.width, self.halved
        return lambda i: planes.real + ((i & halved) * planes.gap + (i >> halved) * width)

    def _clear(self, places: Sequence[Place], start: Int, stop: Int) -> None:
        for i in self.k.loop(stop, start=start):
            for place in places:
                place(i).store(0, self.rows.active)

    def _drop_imaginary_ends(self, planes: Planes) -> None:
        """The bins that are their own mirror images are real."""
        for i in (0, self.length // 2 * self.halved):
            self._places(planes)[1](i).store(0, self.rows.active)

    def _untangle(self, source: Planes, target: Planes) -> None:
        """The bins, from the spectrum of the even samples plus i times the odd ones."""
        half, rows = self.length // 2, self.rows
        for i in self.k.loop(self.count):
            a = rows.load(source, where(i < half, i, 0))
            b = rows.load(source, where(i > 0, half - i, 0)).conj()
            rows.store(target, i, ((a + b) - ((a - b) * self.roots[i]).turned()) * 0.5)

    def _tangle(self, source: Planes, target: Planes) -> None:
        """The transpose of `_untangle`."""
        half, rows = self.length // 2, self.rows
        for i in self.k.loop(half):
            a, b = rows.load(source, i), rows.load(source, half - i).conj()
            share = where(i > 0, self.k.constant(0.5, self.kind), self.k.constant(1, self.kind))
            rows.store(target, i, ((a + b) + ((a - b) * self.roots[i].conj()).turned()) * share)

    def _load(self, places: Sequence[Place]) -> None:
        k, lanes, active = self.k, self.lanes, self.rows.active
        for x, place in zip(self.operands, places, strict=True):
            if not self.turned:
                x.move({0: self.sheet // self.middle, 2: self.sheet % self.middle})
                real = self._real_lanes()
                for i in k.loop(self.given):
                    place(i).store(x.along_row(i, self.start, real), active)
                continue
            square = Pointer.on_stack(k, self.kind, lanes * lanes)
            for line in k.loop(lanes, start=self.real_lines):
                (square + line * lanes).store(0, Lanes(lanes))
            for i in k.loop(self.given, step=lanes):
                real = self._within(self.given, i)
                for line in k.loop(self.real_lines):
                    (square + line * lanes).store(
                        x.along_row(self.start + line, i, real), Lanes(lanes)
                    )
                found = [(square + line * lanes).load(Lanes(lanes)) for line in range(lanes)]
                for j, row in enumerate(transposed(found)):
                    place(i + j).store(row, active)

    def _store(self, places: Sequence[Place]) -> None:
        k, lanes, active = self.k, self.lanes, self.rows.active
        for y, place in zip(self.results, places, strict=True):
            if y is None:
                continue
            if not self.turned:
                inner, real = self.middle * self.run, self._real_lanes()
                outer, middle = self.sheet // self.middle, self.sheet % self.middle
                first = y + (outer * self.count * inner + middle * self.run + self.start)
                for i in k.loop(self.count):
                    (first + i * inner).store(place(i).load(active), real)
                continue
            square = Pointer.on_stack(k, self.kind, lanes * lanes)
            for i in k.loop(self.count, step=lanes):
                found: list[Var] = [place(i + j).load(active) for j in range(lanes)]
                for line, row in enumerate(transposed(found)):
                    (square + line * lanes).store(row, Lanes(lanes))
                real = self._within(self.count, i)
                for line in k.loop(self.real_lines):
                    row = (square + line * lanes).load(Lanes(lanes))
                    (y + ((self.start + line) * self.count + i)).store(row, real)

    def _real_lanes(self) -> Lanes:
        whole = isinstance(self.run, int) and self.run % self.lanes == 0
        return (
            self.rows.active
            if whole and self.rows.is_whole
            else self.k.first(self.real_lines, self.lanes)
        )

    def _within(self, length: Int, start: Int) -> Lanes:
        whole = isinstance(length, int) and length % self.lanes == 0
        return Lanes(self.lanes) if whole else self.k.first(length - start, self.lanes)
