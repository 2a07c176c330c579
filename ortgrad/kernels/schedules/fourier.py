"""Fast Fourier transforms. A block of signals is transformed at once, one in each lane.

A real transform of an even length is computed as a complex one of half that length. Two signals are
never packed into one complex signal, so rounding errors and NaNs cannot leak between them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import attribute, dtype, inputs
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import Int, Lanes, Var, ceil_div, larger, smaller, where
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.fourier_passes import Planes, Rows, Transform
from ortgrad.kernels.schedules.matrix_views import Matrix, transpose_square
from ortgrad.kernels.symbolic import expressions
from ortgrad.kernels.symbolic.polynomial import divides, product
from ortgrad.kernels.symbolic.sizes import Sizes

RowAddress = Callable[[Int], Pointer]  # Maps a position along the axis to its row in a block.
_ALWAYS_WIDE = 2**12  # Up to this length, a block is a full vector wide even for one signal.
_MAX_BLOCK_ELEMENTS = 2**20  # A longer axis makes the block narrower, to stay within this size.


class Fourier(Schedule):
    """The schedule for Fourier, RealFourier and RealFourierAdjoint."""

    name = "Fourier"

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        shapes = [sizes.shape(x) for x in _parts(node)]
        return (
            dtype(node.outputs[0]) in (DataType.FLOAT, DataType.DOUBLE) and shapes[0] == shapes[-1]
        )

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        self.outputs, axis = outputs, attribute(node, "axis")
        shape = r.sizes.shape(inputs(node)[0])
        inner = product(shape[axis + 1 :])
        # Vectors are read along the last axis, whether or not that is the transformed one.
        last = max(i for i, size in enumerate(shape) if size != 1 or i == axis)
        self.operands = [r.operand(x, shape, [last]) for x in _parts(node)]
        cuts = expressions.cuts(self.operands) - {1}
        is_uncut = all(divides(inner, cut) for cut in cuts)
        runs = (
            [1, inner]
            if is_uncut or last == axis
            else [product(shape[axis + 1 : last]), shape[last]]
        )
        self.shape = [product(shape[:axis]), shape[axis], *runs]
        self.output_length = r.sizes.shape(outputs[0])[axis]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        _Writer(self, k, needed).write()


def _parts(node: Node) -> list[Value]:
    return inputs(node)[: 1 if node.op_type == "RealFourier" else 2]


class _Writer:
    def __init__(self, schedule: Fourier, k: Kernel, needed: Any) -> None:
        self.k, self.kind = k, REGISTERS[dtype(schedule.outputs[0])]
        self.lanes = k.processor.lanes(self.kind)
        self.outer, self.input_length, self.middle, self.run = map(k.size, schedule.shape)
        self.output_length, self.is_last_axis = (
            k.size(schedule.output_length),
            schedule.shape[2:] == [1, 1],
        )
        axes = (0, 1) if self.is_last_axis else (1, 3)
        self.operands = [Matrix(k, x, schedule.shape, axes) for x in schedule.operands]
        self.results = [k.write(y) if y in needed else None for y in schedule.outputs]
        self.length = self.output_length if len(self.results) == 1 else self.input_length
        is_real = len(self.operands) != len(self.results)
        self.halved = 1 - self.length % 2 if is_real else 0  # 1 or 0.

    def write(self) -> None:
        k, lanes = self.k, self.lanes
        transform = Transform(k, self.kind, self.length >> self.halved)
        height = larger(transform.padded_length, self.length) + lanes
        signals = self.outer if self.is_last_axis else self.run
        width = lanes
        if not isinstance(height, int) or height > _ALWAYS_WIDE:
            width = larger(smaller(smaller(signals, lanes), _MAX_BLOCK_ELEMENTS // height), 1)
        self.rows = rows = Rows(k, width, lanes)
        blocks = ceil_div(signals, width)
        units = blocks if self.is_last_axis else self.outer * self.middle * blocks
        workers = k.workers(units, units * width * self.length * 4)
        # An odd number of cache lines between the planes keeps them from evicting each other.
        self.plane, root_gap = (ceil_div(height * width, 16) | 1) * 16, self.length // 2 + lanes
        scratch = k.scratch(self.kind, workers, 4 * self.plane, 2 * root_gap, transform.table_size)
        for worker in k.parallel(workers):
            memory, roots, tables = scratch(worker)
            self.first, self.second = (
                Planes(memory + 2 * i * self.plane, self.plane) for i in range(2)
            )
            self.roots = Planes(roots, root_gap)
            if len(self.operands) != len(self.results):
                self.roots.fill_roots(self.length // 2 + 1, lambda j: j, self.length, lanes)
            transform.prepare(rows, tables, self.first, self.second)
            start, stop = portion(units, worker, workers)
            for unit in k.loop(stop, start=start):
                self.slab, self.start = unit // blocks, unit % blocks * width
                self.active_signals = smaller(signals - self.start, width)
                self._block(transform)

    def _block(self, transform: Transform) -> None:
        first, second = self.first, self.second
        if len(self.operands) == len(self.results):
            self._load(self._addresses(first))
            self._store(self._addresses(transform(first, second)[0]))
        elif len(self.operands) == 1:
            self._load([self._samples(first)])
            for _ in self._if(1 - self.halved):
                self._clear([self._addresses(first)[1]], 0, self.length)
            spectrum, scratch = transform(first, second)
            for _ in self._if(self.halved):
                self._split_spectrum(spectrum, scratch)
            result = scratch.where(self.halved > 0, spectrum)
            self._drop_imaginary_ends(result)
            self._store(self._addresses(result))
        else:
            self._load(self._addresses(first))
            self._clear(
                self._addresses(first),
                self.input_length,
                where(self.halved > 0, self.length // 2 + 1, self.length),
            )
            self._drop_imaginary_ends(first)
            for _ in self._if(self.halved):
                self._merge_spectrum(first, second)
            halved = self.halved > 0
            source, scratch = second.where(halved, first), first.where(halved, second)
            self._store(
                [self._samples(transform(source.swapped(), scratch.swapped())[0].swapped())]
            )

    def _if(self, flag: Int) -> Any:
        """Run the body once if `flag` is 1. A flag that is statically 0 emits no code."""
        return self.k.loop(flag)

    def _addresses(self, planes: Planes) -> list[RowAddress]:
        width = self.rows.width
        return [lambda i, part=part: part + i * width for part in (planes.real, planes.imag)]  # type: ignore[misc]

    def _samples(self, planes: Planes) -> RowAddress:
        """Return where real samples go. With a halved length, odd ones are the imaginary parts."""
        width, halved = self.rows.width, self.halved
        return lambda i: planes.real + ((i & halved) * planes.gap + (i >> halved) * width)

    def _clear(self, addresses: Sequence[RowAddress], start: Int, stop: Int) -> None:
        for i in self.k.loop(stop, start=start):
            for address in addresses:
                address(i).store(0, self.rows.active)

    def _drop_imaginary_ends(self, planes: Planes) -> None:
        """Zero the imaginary parts of the DC and Nyquist bins, which are real."""
        for i in (0, self.length // 2 * self.halved):
            self._addresses(planes)[1](i).store(0, self.rows.active)

    def _split_spectrum(self, source: Planes, target: Planes) -> None:
        """Compute the real signal's bins from the spectrum of (even samples + i * odd samples)."""
        half, rows = self.length // 2, self.rows
        for i in self.k.loop(self.output_length):
            a = rows.load(source, where(i < half, i, 0))
            b = rows.load(source, where(i > 0, half - i, 0)).conj()
            rows.store(target, i, ((a + b) - ((a - b) * self.roots[i]).times_i()) * 0.5)

    def _merge_spectrum(self, source: Planes, target: Planes) -> None:
        """Apply the transpose of `_split_spectrum`."""
        half, rows = self.length // 2, self.rows
        for i in self.k.loop(half):
            a, b = rows.load(source, i), rows.load(source, half - i).conj()
            scale = where(i > 0, self.k.constant(0.5, self.kind), self.k.constant(1, self.kind))
            rows.store(target, i, ((a + b) + ((a - b) * self.roots[i].conj()).times_i()) * scale)

    def _load(self, addresses: Sequence[RowAddress]) -> None:
        k, lanes, active = self.k, self.lanes, self.rows.active
        for x, address in zip(self.operands, addresses, strict=True):
            if not self.is_last_axis:
                x.move({0: self.slab // self.middle, 2: self.slab % self.middle})
                valid = self._active_lanes()
                for i in k.loop(self.input_length):
                    address(i).store(x.along_row(i, self.start, valid), active)
                continue
            square = Pointer.on_stack(k, self.kind, lanes * lanes)
            for signal in k.loop(lanes, start=self.active_signals):
                (square + signal * lanes).store(0, Lanes(lanes))
            for i in k.loop(self.input_length, step=lanes):
                valid = k.lanes_from(i, self.input_length, lanes)
                for signal in k.loop(self.active_signals):
                    (square + signal * lanes).store(
                        x.along_row(self.start + signal, i, valid), Lanes(lanes)
                    )
                vectors = [(square + signal * lanes).load(Lanes(lanes)) for signal in range(lanes)]
                for j, row in enumerate(transpose_square(vectors)):
                    address(i + j).store(row, active)

    def _store(self, addresses: Sequence[RowAddress]) -> None:
        k, lanes, active = self.k, self.lanes, self.rows.active
        for y, address in zip(self.results, addresses, strict=True):
            if y is None:
                continue
            if not self.is_last_axis:
                inner, valid = self.middle * self.run, self._active_lanes()
                outer, middle = self.slab // self.middle, self.slab % self.middle
                first = y + (outer * self.output_length * inner + middle * self.run + self.start)
                for i in k.loop(self.output_length):
                    (first + i * inner).store(address(i).load(active), valid)
                continue
            square = Pointer.on_stack(k, self.kind, lanes * lanes)
            for i in k.loop(self.output_length, step=lanes):
                vectors: list[Var] = [address(i + j).load(active) for j in range(lanes)]
                for signal, row in enumerate(transpose_square(vectors)):
                    (square + signal * lanes).store(row, Lanes(lanes))
                valid = k.lanes_from(i, self.output_length, lanes)
                for signal in k.loop(self.active_signals):
                    row = (square + signal * lanes).load(Lanes(lanes))
                    (y + ((self.start + signal) * self.output_length + i)).store(row, valid)

    def _active_lanes(self) -> Lanes:
        is_full = isinstance(self.run, int) and self.run % self.lanes == 0
        return (
            self.rows.active
            if is_full and self.rows.is_full
            else self.k.first_lanes(self.active_signals, self.lanes)
        )
