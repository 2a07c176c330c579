"""Emitting expressions at one block of points."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from onnx_ir import Value

from ortgrad.kernels.codegen.evaluation import Locals, Point, random_integer
from ortgrad.kernels.codegen.language import I32, Lanes, Var, where
from ortgrad.kernels.symbolic.expressions import RandomDraw
from ortgrad.kernels.symbolic.indexing import Axis, Index, combine
from ortgrad.kernels.symbolic.polynomial import Size, product
from ortgrad.kernels.triton.kernel import TritonKernel
from ortgrad.ops.dropout import SEED_WORDS


class BlockAxis(NamedTuple):
    """One dimension of a block. It flattens some axes of the domain, innermost first."""

    axes: Sequence[Axis]
    positions: Var
    mask: Var | None = None

    def moves(self, index: Index) -> Sequence[tuple[Axis, Size]]:
        """The axes of this dimension that the index depends on, each with its stride."""
        strides = (product(axis.extent for axis in self.axes[:i]) for i in range(len(self.axes)))
        return combine(
            (Index(((Axis(stride, axis.extent), 1),)), index.step(axis))
            for stride, axis in zip(strides, self.axes, strict=True)
        ).axes


def all_of(masks: Iterable[Var | None]) -> Var | None:
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else None


class BlockPoint(Point):
    """A block of the domain. Each value has only the dimensions along which it varies."""

    k: Any

    def __init__(
        self, k: TritonKernel, sides: Sequence[BlockAxis], local: Locals | None = None
    ) -> None:
        self.sides, self.mask = sides, all_of(side.mask for side in sides)
        super().__init__(k, {}, None, Lanes(0, self.mask), local)  # type: ignore[arg-type]

    def offset(self, index: Index) -> Any:
        total, size = self.k.size(index.offset), self.k.size
        for side in self.sides:
            length = product(axis.extent for axis in side.axes)
            for axis, multiple in side.moves(index):
                digit = side.positions // size(axis.stride)
                digit = digit if axis.span == length else digit % size(axis.extent)
                total = total + digit * size(multiple)
        return total

    def store(self, tensor: Value, index: Index, value: Var) -> None:
        (self.k.write(tensor) + self.offset(index)).store(value, self.mask)

    def _load(self, memory: Any, index: Index, guard: Var | None) -> Var:
        # A guarded or data-dependent index may be out of range in the block's padding lanes.
        risky = guard is not None or index.picks
        masks = [side.mask for side in self.sides if risky or side.moves(index)]
        picks = (self.value(pick) * self.k.size(multiple) for pick, _, multiple in index.picks)
        return (memory + sum(picks, self.offset(index))).load(all_of([*masks, guard]))

    def _draw(self, x: RandomDraw) -> Var:
        key, spelt = self.k.read(x.key), self.k.count(x.key) > SEED_WORDS
        seed = [(key + i).load() for i in range(SEED_WORDS)]
        drawn = random_integer(self._position(x.index, I32), seed, x.kind)
        given = self._load(key + SEED_WORDS, x.index, all_of([spelt, self._guard(x)]))
        return where(spelt, given, drawn).to(x.kind)
