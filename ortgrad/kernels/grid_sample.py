"""Reading an image between its pixels, as GridSample does, and the gradients of that."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from onnx_ir import DataType, Node, Value

from ortgrad.graph.values import dtype, inputs
from ortgrad.kernels.definitions import broadcasts
from ortgrad.kernels.expressions import Load
from ortgrad.kernels.indexing import Index
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import I32, I64, Int, Lanes, Var, ceil_div, least, most, where
from ortgrad.kernels.matrices import Block, Matrix, pack_turned, transposed
from ortgrad.kernels.members import Member, Operands, Schedule
from ortgrad.kernels.memory import REGISTERS, Pointer
from ortgrad.kernels.polynomial import Size, estimate, product
from ortgrad.kernels.sizes import Sizes

_BLOCK = 64  # The points whose taps are worked out at once.


class _Tap(NamedTuple):
    """One pixel for each of a vector of points."""

    pixel: Var
    inside: Var
    factors: list[list[Var]]  # For each axis, the weight and then any slope.

    def weight(self, slope_of: int | None) -> Var:
        parts = (own[axis == slope_of] for axis, own in enumerate(self.factors))
        return where(self.inside, functools.reduce(operator.mul, parts), 0)

    def join(self, other: _Tap) -> _Tap:
        factors = self.factors + other.factors
        return _Tap(self.pixel + other.pixel, self.inside & other.inside, factors)


class _Table(NamedTuple):
    """One tap of each point in a block."""

    pixels: Pointer  # -1 is outside the image.
    weights: list[Pointer]  # The weight, or else its slope along each axis.


class _Sampling(Schedule):
    """The samples are [batch, channels, points]."""

    has_slopes: ClassVar[bool] = False
    first_tap: ClassVar[int] = 2  # Its place among the inputs.

    @classmethod
    def _tensors(cls, node: Node) -> tuple[Value, Value]:
        """The images and the samples, or their gradients."""
        raise NotImplementedError

    @classmethod
    def _axes(cls, node: Node) -> list[Sequence[Value]]:
        taps, each = inputs(node)[cls.first_tap :], 2 + cls.has_slopes
        return [taps[i : i + each] for i in range(0, len(taps), each)]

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
        real = types in ({DataType.FLOAT}, {DataType.DOUBLE})
        return real and fits and sizes.shape(images)[:2] == [batch, channels]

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
        """[channels, points], for one image."""
        matrix = Matrix(self.k, self.dy, self.shape, (1, 2))
        matrix.move({0: item})
        return matrix

    def tables(self, item: Int, start: Int, count: Int) -> list[_Table]:
        k, whole = self.k, Lanes(self.lanes)
        slopes = range(len(self.widths)) if self.has_slopes else [None]
        tables = [
            _Table(self.column(self.integer), [self.column(self.kind) for _ in slopes])
            for _ in range(math.prod(self.widths))
        ]
        for i, active in k.vectors(count, self.lanes):
            axes = [
                [self._tap(axis, tap, item, start + i, active) for tap in range(width)]
                for axis, width in enumerate(self.widths)
            ]
            for table, parts in zip(tables, itertools.product(*axes), strict=True):
                tap = functools.reduce(_Tap.join, parts)
                (table.pixels + i).store(where(tap.inside, tap.pixel, -1), whole)
                for weights, axis in zip(table.weights, slopes, strict=True):
                    (weights + i).store(tap.weight(axis), whole)
        return tables

    def column(self, kind: str) -> Pointer:
        return Pointer.on_stack(self.k, kind, _BLOCK)

    def _tap(self, axis: int, tap: int, item: Int, point: Int, lanes: Lanes) -> _Tap:
        k, found = self.k, []
        for x in self.taps[axis]:
            matrix = Matrix(k, x, self._taps_shape(axis), (1, 2))
            matrix.move({0: item})
            found.append(matrix.along_column(point, tap, lanes))
        position, *factors = found
        size, stride = (
            k.index(k.size(n)).to(self.integer)
            for n in (self.image[axis], product(self.image[axis + 1 :]))
        )
        # A long axis's size may round up as a float, so the integer is compared too.
        near = (position >= 0) & (position < size.to(self.kind))
        whole = where(near, position, 0).to(self.integer)
        inside: Any = lanes.within(near & (whole < size)).mask
        return _Tap(whole * stride, inside, [factors])

    def blocks(self) -> Iterator[tuple[Any, Any, Any]]:
        """Share out the points. Each block has its image, its first point and its count."""
        blocks = ceil_div(self.count, _BLOCK)
        for unit in self.k.share(self.batch * blocks, self.work):
            start = unit % most(blocks, 1) * _BLOCK
            yield unit // most(blocks, 1), start, least(self.count - start, _BLOCK)

    def read(self, item: Int, channel: Int, pixels: Pointer) -> Var:
        """A vector of pixels. On many processors, single loads are quicker than a gather."""
        k = self.k
        plane = k.read(self.x) + (item * self.channels + channel) * self.pixels
        zero = k.array([0], self.kind)
        found = k.constant(0, self.kind, self.lanes)
        for lane in range(self.lanes):
            pixel = pixels[lane].to(I64)
            x = Pointer(where(pixel < 0, zero, (plane + pixel).address), self.kind).load()
            found = k.emit(found.type, f"insertelement {found.typed}, {x.typed}, i32 {lane}")
        return found


class ReadTaps(_Sampling):
    name, first_tap = "ReadTaps", 1

    @classmethod
    def _tensors(cls, node: Node) -> tuple[Value, Value]:
        return inputs(node)[0], node.outputs[0]

    def loops(self) -> None:
        k, whole = self.k, Lanes(self.lanes)
        for item, start, count in self.blocks():
            tables = self.tables(item, start, count)
            for channel in k.loop(self.channels):
                row = k.write(self.y) + ((item * self.channels + channel) * self.count + start)
                for i in k.loop(count, step=self.lanes):
                    terms = (
                        self.read(item, channel, pixels + i) * (weights + i).load(whole)
                        for pixels, (weights,) in tables
                    )
                    total = functools.reduce(operator.add, terms)
                    (row + i).store(total, k.first(count - i, self.lanes))


class SlideTaps(_Sampling):
    name, has_slopes = "SlideTaps", True

    @classmethod
    def _tensors(cls, node: Node) -> tuple[Value, Value]:
        return inputs(node)[1], inputs(node)[0]

    def loops(self) -> None:
        k, whole, axes = self.k, Lanes(self.lanes), len(self.widths)
        for item, start, count in self.blocks():
            tables, dy = self.tables(item, start, count), self.cotangents(item)
            sums, totals = (
                [self.column(self.kind) for _ in each] for each in (tables, self.widths)
            )
            for column, i in itertools.product(sums, range(0, _BLOCK, self.lanes)):
                (column + i).store(0, whole)
            for channel in k.loop(self.channels):
                for i in k.loop(count, step=self.lanes):
                    term = dy.along_row(channel, start + i, k.first(count - i, self.lanes))
                    for table, column in zip(tables, sums, strict=True):
                        more = self.read(item, channel, table.pixels + i) * term
                        (column + i).store((column + i).load(whole) + more, whole)
            for i in k.loop(count, step=self.lanes):
                for axis, total in enumerate(totals):
                    terms = (
                        (column + i).load(whole) * (table.weights[axis] + i).load(whole)
                        for table, column in zip(tables, sums, strict=True)
                    )
                    (total + i).store(functools.reduce(operator.add, terms), whole)
            first = k.write(self.y) + (item * self.count + start) * axes
            for i in k.loop(count):
                for place, total in enumerate(reversed(totals)):
                    first[i * axes + place] = total[i]


class SpreadTaps(_Sampling):
    """A worker adds up a few channels of one image, side by side in a vector for each pixel."""

    name = "SpreadTaps"

    @classmethod
    def _tensors(cls, node: Node) -> tuple[Value, Value]:
        return node.outputs[0], inputs(node)[0]

    def loops(self) -> None:
        k, pixels = self.k, self.pixels
        self.side = side = min(self.lanes, 1 << (max(estimate(self.shape[1]), 2) - 1).bit_length())
        groups = ceil_div(self.channels, side)
        workers = k.workers(self.batch * groups, self.work + self.batch * self.channels * pixels)
        # Taps outside the image go to pixel -1, and a last square reads past the end.
        room = (1 + pixels + side) * side
        arrays = k.scratch(self.kind, workers, room)
        for worker in k.parallel(workers):
            (memory,), (first, last) = arrays(worker), portion(self.batch * groups, worker, workers)
            for unit in k.loop(last, start=first):
                item, top = unit // most(groups, 1), unit % most(groups, 1) * side
                height, sums = least(self.channels - top, side), memory + side
                for i, active in k.vectors(room, self.lanes):
                    (memory + i).store(0, active)
                for start in k.loop(self.count, step=_BLOCK):
                    self._add(
                        sums, item, Block(top, start, height, least(self.count - start, _BLOCK))
                    )
                planes = k.write(self.y) + (item * self.channels + top) * pixels
                for i, active in k.vectors(pixels, side):
                    square = [(sums + (i + n) * side).load(Lanes(side)) for n in range(side)]
                    for n, line in enumerate(transposed(square)):
                        with k.when(n < height):
                            (planes + (n * pixels + i)).store(line, active)

    def _add(self, sums: Pointer, item: Int, block: Block) -> None:
        """`block` has some channels and some points."""
        k, side, lanes = self.k, self.side, self.lanes
        tables = self.tables(item, block.left, block.width)
        dy = block.reader(self.cotangents(item).along_row)
        turned = Pointer.on_stack(k, self.kind, _BLOCK * lanes)

        def read(point: Int, channel: Int, active: Lanes) -> Var:
            return dy(channel, point, active)

        pack_turned(k, lambda i, _: turned + i * lanes, read, block.width, block.height, lanes)
        # A tap at a time, or each point would wait for its neighbour's sums.
        for pixels, (weights,) in tables:
            for i in k.loop(block.width):
                term = (turned + i * lanes).load(Lanes(side))
                total = sums + pixels[i].to(I64) * side
                total.store(total.load(Lanes(side)) + term * weights[i], Lanes(side))
