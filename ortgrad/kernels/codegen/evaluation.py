"""Evaluating expression trees at a vector of points, by emitting their instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from onnx_ir import Value

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import BITS, I32, I64, SCALAR, Int, Lanes, Mutable, Var
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.symbolic.expressions import (
    Apply,
    Check,
    Constant,
    Expression,
    Load,
    Position,
    RandomDraw,
)
from ortgrad.kernels.symbolic.indexing import Axis, Index, loops
from ortgrad.kernels.symbolic.polynomial import Size, divides
from ortgrad.ops.dropout import MIXING, SEED_WORDS

_MAX_SHUFFLED_STRIDE = 3  # A load with a larger stride between lanes becomes a gather.
Coordinates = dict[Axis, Int]
# Maps each value that the kernel computes itself, and so does not load, to its evaluator.
Locals = Mapping[Value, Callable[["Point"], Var]]


class Point:
    """A vector of points of a domain. The lanes start at `coordinates` and run along `along`."""

    def __init__(
        self,
        k: Kernel,
        coordinates: Coordinates,
        along: Axis | None = None,
        lanes: Lanes = SCALAR,
        local: Locals | None = None,
    ) -> None:
        self.k, self.coordinates, self.along, self.lanes = k, coordinates, along, lanes
        self._local = {} if local is None else local
        self._emitted: dict[Expression, Var] = {}

    def value(self, x: Expression) -> Var:
        """Emit an expression once, and return its value, which is a scalar if no lanes differ."""
        if x not in self._emitted:
            self._emitted[x] = self._emit(x)
        return self._emitted[x]

    def vector(self, x: Expression) -> Var:
        return self.value(x).splat(self.lanes.width)

    def offset(self, index: Index) -> Any:
        """Return the index's value in the first lane, without its picks."""
        steps = ((at, self.k.size(index.step(axis))) for axis, at in self.coordinates.items())
        moves = (at * step for at, step in steps if isinstance(step, Var) or step)
        return sum(moves, self.k.size(index.offset))

    def _emit(self, x: Expression) -> Var:
        if isinstance(x, Apply):
            return x.formula(*map(self.value, x.operands))
        if isinstance(x, Constant):
            return self.k.constant(x.number, x.kind)
        if isinstance(x, Check):
            self.k.fail_if(self.lanes.within(self.value(x.condition)).mask)  # type: ignore[arg-type]
            return self.value(x.result)
        if isinstance(x, Position):
            return self._position(x.index, I64)
        if isinstance(x, RandomDraw):
            return self._draw(x)
        if x.tensor in self._local:
            return self._local[x.tensor](self)
        return self._load(self.k.read(x.tensor), x.index, self._guard(x))

    def _guard(self, x: Load | RandomDraw) -> Var | None:
        return None if x.guard is None else self.value(x.guard)

    def _step(self, index: Index) -> Any:
        return self.k.size(index.step(self.along)) if self.along and self.lanes.width else 0

    def _position(self, index: Index, kind: str) -> Var:
        position, step = self.k.index(self.offset(index)).to(kind), self._step(index)
        if isinstance(step, Var) or step:
            position += self.k.vector(range(self.lanes.width), kind) * self.k.index(step).to(kind)
        for pick, _, multiple in index.picks:
            position += (self.value(pick) * self.k.size(multiple)).to(kind)
        return position

    def _load(self, memory: Pointer, index: Index, guard: Var | None) -> Var:
        k, lanes, step = self.k, self.lanes.within(guard), self._step(index)
        picks = [self.value(pick) * k.size(multiple) for pick, _, multiple in index.picks]
        if isinstance(step, Var) or any(pick.lanes for pick in picks):
            return (memory + self._position(index, I64).splat(lanes.width)).load(lanes)
        first = memory + sum(picks, self.offset(index))
        if step == 0:
            return first.load(Lanes(0, None if guard is None else lanes.mask.any()))  # type: ignore[union-attr]
        if step == 1:
            return first.load(lanes)
        if 1 < step <= _MAX_SHUFFLED_STRIDE and lanes.mask is None:
            # Loading the whole span and shuffling it is faster than a gather.
            span = k.first_lanes((lanes.width - 1) * step + 1, lanes.width * step)
            x = first.load(span)
            return x.shuffle(x, range(0, lanes.width * step, step))
        kind = I32 if abs(step) * lanes.width < 2**31 else I64
        return (first + k.vector([i * step for i in range(lanes.width)], kind)).load(lanes)

    def _draw(self, x: RandomDraw) -> Var:
        k, key = self.k, self.k.read(x.key)
        # A key that is longer than the seed lists every random integer after the seed.
        is_explicit = k.count(x.key) > SEED_WORDS
        result = Mutable(k.constant(0, I32, self.lanes.width))
        bits = self._position(x.index, I32)
        guard = self._guard(x)
        with k.when(~is_explicit):
            result.value = random_integer(bits, [key[i] for i in range(SEED_WORDS)], x.kind)
        with k.when(is_explicit):
            result.value = self._load(key + SEED_WORDS, x.index, guard)
        return result.value.to(x.kind)


def random_integer(counter: Var, seed: Iterable[Var], kind: str) -> Var:
    """Hash a counter as `ops.dropout.random_bits` does, to an int32 in the range of `kind`."""
    for word in seed:
        counter ^= word
        for shift, factor in MIXING:
            counter = (counter ^ counter >> shift) * factor
    return (counter >> 32 - BITS[kind]) - 2 ** (BITS[kind] - 1)


def digits(k: Kernel, number: Int, axes: list[Axis]) -> Coordinates:
    """Split a flat number into a coordinate on each of the axes, which are innermost first."""
    coordinates: Coordinates = {}
    for axis in axes[:-1]:
        coordinates[axis], number = number % k.size(axis.extent), number // k.size(axis.extent)
    return coordinates | dict.fromkeys(axes[-1:], number)


def split_coordinate(k: Kernel, axis: Axis, number: Int, cuts: Iterable[Size]) -> Coordinates:
    """Split a coordinate on an axis into one coordinate for each part between the cuts."""
    inside = [cut for cut in cuts if divides(axis.stride, cut) and divides(cut, axis.span)]
    parts = loops([axis.stride, *inside], axis.span)
    assert parts is not None
    return digits(k, number, [part for part in parts if axis.holds(part)])
