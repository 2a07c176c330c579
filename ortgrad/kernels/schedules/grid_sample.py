"""GridSample's interpolation and its gradients.

A *tap* is one of the pixels that a sample point is interpolated from, together with its weight.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import dtype, inputs
from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    I32,
    I64,
    Int,
    Lanes,
    Var,
    ceil_div,
    larger,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import REGISTERS, Pointer
from ortgrad.kernels.fuser.element_rules import broadcasts
from ortgrad.kernels.fuser.group_members import Member, Operands, Schedule
from ortgrad.kernels.schedules.matrix_views import Block, Matrix, pack_transposed, transpose_square
from ortgrad.kernels.symbolic.expressions import Load
from ortgrad.kernels.symbolic.indexing import Index
from ortgrad.kernels.symbolic.polynomial import Size, estimate, product
from ortgrad.kernels.symbolic.sizes import Sizes

_BLOCK = 64  # The taps are computed for this many points at once.


class _Tap(NamedTuple):
    """One tap for each point in a vector."""

    pixel: Var
    inside: Var
    factors: list[list[Var]]  # For each axis, the weight, followed by its derivative if needed.

    def weight(self, slope_of: int | None) -> Var:
        parts = (pair[axis == slope_of] for axis, pair in enumerate(self.factors))
        return where(self.inside, functools.reduce(operator.mul, parts), 0)

    def join(self, other: _Tap) -> _Tap:
        factors = self.factors + other.factors
        return _Tap(self.pixel + other.pixel, self.inside & other.inside, factors)


class _Table(NamedTuple):
    """One tap for each point in a block."""

    pixels: Pointer  # A pixel outside the image is -1.
    weights: list[Pointer]  # The weight, or for SlideTaps its derivative along each axis.


class _Sampling(Schedule):
    """The base class of the three kernels. The samples have the shape [batch, channels, points]."""

    has_slopes: ClassVar[bool] = False
    first_tap: ClassVar[int] = 2  # The position of the first input that describes taps.

    @classmethod
    def _tensors(cls, node: Node) -> tuple[Value, Value]:
        """Return the images and the samples, or their gradients."""
        raise NotImplementedError

    @classmethod
    def _axes(cls, node: Node) -> list[Sequence[Value]]:
        taps, per_axis = inputs(node)[cls.first_tap :], 2 + cls.has_slopes
        return [taps[i : i + per_axis] for i in range(0, len(taps), per_axis)]

    @classmethod
    def accepts(cls, sizes: Sizes, node: Node) -> bool:
        (images, samples), axes = cls._tensors(node), cls._axes(node)
        types = {x.dtype for x in itertools.chain([images, samples], *axes)}
        batch, channels, count = sizes.shape(samples)
        fits = all(
            isinstance(width, int) and broadcasts(sizes.shape(x), [batch, count, width])
            for axis in axes
            for width in sizes.shape(axis[0])[-1:]
            for x in axis
        )
        is_float = types in ({DataType.FLOAT}, {DataType.DOUBLE})
        return is_float and fits and sizes.shape(images)[:2] == [batch, channels]

    def __init__(self, r: Operands, node: Node, outputs: Sequence[Value]) -> None:
        (images, samples), axes, self.y = self._tensors(node), self._axes(node), outputs[0]
        self.kind, self.shape = REGISTERS[dtype(samples)], r.sizes.shape(samples)
        self.image = r.sizes.shape(images)[2:]
        self.widths = [cast(int, r.sizes.shape(axis[0])[-1]) for axis in axes]
        self.taps = [
            [r.operand(x, self._taps_shape(i), [1]) for x in axis] for i, axis in enumerate(axes)
        ]
        self.operands = list(itertools.chain(*self.taps))
        if samples is not self.y:
            self.dy = r.operand(samples, self.shape, [-1])
            self.operands.append(self.dy)
        if images is not self.y:
            self.x = r.in_memory(images)
            self.operands.append(Load(self.x, Index()))

    def _taps_shape(self, axis: int) -> list[Size]:
        return [self.shape[0], self.shape[2], self.widths[axis]]

    def write(self, k: Kernel, members: Sequence[Member], needed: Any) -> None:
        self.k, self.lanes, pixels = k, k.processor.lanes(self.kind), product(self.image)
        self.batch, self.channels, self.count, self.pixels = map(k.size, (*self.shape, pixels))
        self.integer = I32 if isinstance(pixels, int) and pixels < 2**31 else I64
        self.work = self.batch * self.count * (self.channels + 2) * math.prod(self.widths)
        self.loops()

    def loops(self) -> None:
        raise NotImplementedError

    def cotangents(self, item: Int) -> Matrix:
        """Return the samples' gradient for one image, as [channels, points]."""
        matrix = Matrix(self.k, self.dy, self.shape, (1, 2))
        matrix.move({0: item})
        return matrix

    def tables(self, item: Int, start: Int, count: Int) -> list[_Table]:
        k, unmasked = self.k, Lanes(self.lanes)
        slopes = range(len(self.widths)) if self.has_slopes else [None]
        tables = [
            _Table(self.block_array(self.integer), [self.block_array(self.kind) for _ in slopes])
            for _ in range(math.prod(self.widths))
        ]
        for i, active in k.vector_loop(count, self.lanes):
            axes = [
                [self._tap(axis, tap, item, start + i, active) for tap in range(width)]
                for axis, width in enumerate(self.widths)
            ]
            for table, parts in zip(tables, itertools.product(*axes), strict=True):
                tap = functools.reduce(_Tap.join, parts)
                (table.pixels + i).store(where(tap.inside, tap.pixel, -1), unmasked)
                for weights, axis in zip(table.weights, slopes, strict=True):
                    (weights + i).store(tap.weight(axis), unmasked)
        return tables

    def block_array(self, kind: str) -> Pointer:
        return Pointer.on_stack(self.k, kind, _BLOCK)

    def _tap(self, axis: int, tap: int, item: Int, point: Int, lanes: Lanes) -> _Tap:
        k, values = self.k, []
        for x in self.taps[axis]:
            matrix = Matrix(k, x, self._taps_shape(axis), (1, 2))
            matrix.move({0: item})
            values.append(matrix.along_column(point, tap, lanes))
        position, *factors = values
        size, stride = (
            k.index(k.size(n)).to(self.integer)
            for n in (self.image[axis], product(self.image[axis + 1 :]))
        )
        # A long axis's size may round up as a float, so the integer index is compared too.
        near = (position >= 0) & (position < size.to(self.kind))
        index = where(near, position, 0).to(self.integer)
        inside: Any = lanes.within(near & (index < size)).mask
        return _Tap(index * stride, inside, [factors])

    def blocks(self) -> Iterator[tuple[Any, Any, Any]]:
        """Loop over blocks of points in parallel. Yield each one's image, first point and count."""
        blocks = ceil_div(self.count, _BLOCK)
        for unit in self.k.parallel_loop(self.batch * blocks, self.work):
            start = unit % larger(blocks, 1) * _BLOCK
            yield unit // larger(blocks, 1), start, smaller(self.count - start, _BLOCK)

    def read(self, item: Int, channel: Int, pixels: Pointer) -> Var:
        """Load a vector of pixels. On many processors, scalar loads are faster than a gather."""
        k = self.k
        plane = k.read(self.x) + (item * self.channels + channel) * self.pixels
        zero = k.array([0], self.kind)
        vector = k.constant(0, self.kind, self.lanes)
        for lane in range(self.lanes):
            pixel = pixels[lane].to(I64)
            x = Pointer(where(pixel < 0, zero, (plane + pixel).address), self.kind).load()
            vector = k.emit(vector.type, f"insertelement {vector.typed}, {x.typed}, i32 {lane}")
        return vector


class ReadTaps(_Sampling):
    """Computes the samples."""

    name, first_tap = "ReadTaps", 1

    @classmethod
    def _tensors(cls, node: Node) -> tuple[Value, Value]:
        return inputs(node)[0], node.outputs[0]

    def loops(self) -> None:
        k, unmasked = self.k, Lanes(self.lanes)
        for item, start, count in self.blocks():
            tables = self.tables(item, start, count)
            for channel in k.loop(self.channels):
                row = k.write(self.y) + ((item * self.channels + channel) * self.count + start)
                for i in k.loop(count, step=self.lanes):
                    terms = (
                        self.read(item, channel, pixels + i) * (weights + i).load(unmasked)
                        for pixels, (weights,) in tables
                    )
                    total = functools.reduce(operator.add, terms)
                    (row + i).store(total, k.first_lanes(count - i, self.lanes))


class SlideTaps(_Sampling):
    """Computes the gradient for the grid."""

    name, has_slopes = "SlideTaps", True

    @classmethod
    def _tensors(cls, node: Node) -> tuple[Value, Value]:
        return inputs(node)[1], inputs(node)[0]

    def loops(self) -> None:
        k, unmasked, axes = self.k, Lanes(self.lanes), len(self.widths)
        for item, start, count in self.blocks():
            tables, dy = self.tables(item, start, count), self.cotangents(item)
            sums, totals = (
                [self.block_array(self.kind) for _ in each] for each in (tables, self.widths)
            )
            for array, i in itertools.product(sums, range(0, _BLOCK, self.lanes)):
                (array + i).store(0, unmasked)
            for channel in k.loop(self.channels):
                for i in k.loop(count, step=self.lanes):
                    term = dy.along_row(channel, start + i, k.first_lanes(count - i, self.lanes))
                    for table, array in zip(tables, sums, strict=True):
                        contribution = self.read(item, channel, table.pixels + i) * term
                        (array + i).store((array + i).load(unmasked) + contribution, unmasked)
            for i in k.loop(count, step=self.lanes):
                for axis, total in enumerate(totals):
                    terms = (
                        (array + i).load(unmasked) * (table.weights[axis] + i).load(unmasked)
                        for table, array in zip(tables, sums, strict=True)
                    )
                    (total + i).store(functools.reduce(operator.add, terms), unmasked)
            first = k.write(self.y) + (item * self.count + start) * axes
            for i in k.loop(count):
                for position, total in enumerate(reversed(totals)):
                    first[i * axes + position] = total[i]


class SpreadTaps(_Sampling):
    """Computes the gradient for the images.

    A worker accumulates a few channels of one image, which share one vector for each pixel.
    """

    name = "SpreadTaps"

    @classmethod
    def _tensors(cls, node: Node) -> tuple[Value, Value]:
        return node.outputs[0], inputs(node)[0]

    def loops(self) -> None:
        k, pixels = self.k, self.pixels
        self.group_size = group_size = min(
            self.lanes, 1 << (max(estimate(self.shape[1]), 2) - 1).bit_length()
        )
        groups = ceil_div(self.channels, group_size)
        workers = k.workers(self.batch * groups, self.work + self.batch * self.channels * pixels)
        # Taps outside the image go to pixel -1, and the last transpose reads past the end.
        length = (1 + pixels + group_size) * group_size
        arrays = k.scratch(self.kind, workers, length)
        for worker in k.parallel(workers):
            (memory,), (first, last) = arrays(worker), portion(self.batch * groups, worker, workers)
            for unit in k.loop(last, start=first):
                item, top = unit // larger(groups, 1), unit % larger(groups, 1) * group_size
                height, sums = smaller(self.channels - top, group_size), memory + group_size
                for i, active in k.vector_loop(length, self.lanes):
                    (memory + i).store(0, active)
                for start in k.loop(self.count, step=_BLOCK):
                    self._add(
                        sums, item, Block(top, start, height, smaller(self.count - start, _BLOCK))
                    )
                planes = k.write(self.y) + (item * self.channels + top) * pixels
                for i, active in k.vector_loop(pixels, group_size):
                    square = [
                        (sums + (i + n) * group_size).load(Lanes(group_size))
                        for n in range(group_size)
                    ]
                    for n, line in enumerate(transpose_square(square)):
                        with k.when(n < height):
                            (planes + (n * pixels + i)).store(line, active)

    def _add(self, sums: Pointer, item: Int, block: Block) -> None:
        """Accumulate one block, whose rows are channels and whose columns are points."""
        k, group_size, lanes = self.k, self.group_size, self.lanes
        tables = self.tables(item, block.left, block.width)
        dy = block.reader(self.cotangents(item).along_row)
        dy_transposed = Pointer.on_stack(k, self.kind, _BLOCK * lanes)

        def read(point: Int, channel: Int, active: Lanes) -> Var:
            return dy(channel, point, active)

        pack_transposed(
            k, lambda i, _: dy_transposed + i * lanes, read, block.width, block.height, lanes
        )
        # Go tap by tap. Point by point, each would wait for its neighbour's stores.
        for pixels, (weights,) in tables:
            for i in k.loop(block.width):
                term = (dy_transposed + i * lanes).load(Lanes(group_size))
                total = sums + pixels[i].to(I64) * group_size
                total.store(total.load(Lanes(group_size)) + term * weights[i], Lanes(group_size))
