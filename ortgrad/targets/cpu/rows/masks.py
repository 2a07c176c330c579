"""Masks over a tensor's elements, and how they pass through views.

A mask is a float32 value that is positive for the elements that it includes. It has length 1 on
each axis along which it does not vary. None includes every element. Any step may return a mask that
includes more elements than necessary.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import Dim, dims, rank
from ortgrad.graph.windows import with_shape
from ortgrad.ops.indexing import index_add
from ortgrad.targets.cpu.rows.axes import matching_axes


class Mask(NamedTuple):
    """`data` is reshaped only when it is read, so that views of one mask still compare equal."""

    data: Value
    shape: tuple[Dim, ...]

    @classmethod
    def of(cls, data: Value, count: int) -> Mask | None:
        """The mask `data`, broadcast to the rank `count`. None if it does not vary."""
        shape = (1,) * (count - rank(data)) + dims(data)
        return cls(data, shape) if any(dim != 1 for dim in shape) else None


class Masks:
    """Emits the nodes that combine and move masks, and reuses those that it has emitted."""

    def __init__(self, op: Builder) -> None:
        self.op = op
        self._cache: dict[Any, Value] = {}
        self._parts: dict[Value, frozenset[Value]] = {}  # The masks that each union combines.

    def read(self, mask: Mask) -> Value:
        return self.op.reshape(mask.data, self._sizes(mask.shape))

    def flags(self, mask: Mask) -> Value:
        return self.op.Greater(self.read(mask), 0)

    def where(self, flags: Value, count: int) -> Mask | None:
        return Mask.of(self.op.cast(flags, DataType.FLOAT), count)

    def union(self, a: Mask | None, b: Mask | None) -> Mask | None:
        if a is None or b is None:
            return None
        if a.shape != b.shape:
            return Mask.of(self.op.Max(self.read(a), self.read(b)), len(a.shape))
        left, right = (self._parts.get(m.data, frozenset([m.data])) for m in (a, b))
        if left <= right or right <= left:
            return b if left <= right else a
        data = self.op.Max(self.read(a), self.read(b))
        self._parts[data] = left | right
        return Mask(data, a.shape)

    def intersection(self, a: Mask | None, b: Mask | None) -> Mask | None:
        if a is None or b is None:
            return a or b
        return Mask.of(self.op.Min(self.read(a), self.read(b)), len(a.shape))

    def anywhere(self, mask: Mask | None, axes: Collection[int]) -> Mask | None:
        """The mask reduced over these axes: a position is included if any along them is."""
        varying = sorted({i % len(mask.shape) for i in axes if mask.shape[i] != 1}) if mask else []
        if mask is None or not varying:
            return mask
        key = mask, *varying
        if key not in self._cache:
            self._cache[key] = self.op.ReduceMax(self.read(mask), varying)
        return Mask.of(self._cache[key], len(mask.shape))

    def unbroadcast(self, mask: Mask | None, shape: Sequence[Dim]) -> Mask | None:
        """The mask for an operand of this shape, which was broadcast to the masked tensor."""
        extra = len(mask.shape) - len(shape) if mask else 0
        aligned = (1,) * extra + tuple(shape)
        mask = mask and self.anywhere(
            mask, [i for i, n in enumerate(aligned) if n != mask.shape[i]]
        )
        if mask is None or all(dim == 1 for dim in mask.shape[extra:]):
            return None
        return Mask(mask.data, mask.shape[extra:])

    def transposed(self, mask: Mask | None, perm: Sequence[int]) -> Mask | None:
        if mask is None:
            return None
        shape, moved = tuple(mask.shape[i] for i in perm), [i for i in perm if mask.shape[i] != 1]
        if moved == sorted(moved):
            return Mask(mask.data, shape)
        return Mask(self.op.Transpose(self.read(mask), perm=list(perm)), shape)

    def reshaped(self, mask: Mask | None, old: Sequence[Dim], new: Sequence[Dim]) -> Mask | None:
        runs = matching_axes(old, new) if mask else []
        # Reduce over the last axes, since a mask as large as its tensor is not worth making.
        for axes, _ in runs[-1:]:
            if mask and any(mask.shape[i] == 1 for i in axes):
                mask = self.anywhere(mask, axes)
        if mask is None:
            return None
        runs = [run for run in runs if any(mask.shape[i] != 1 for i in run[0])]
        before, after = (
            tuple(dim if any(i in run[side] for run in runs) else 1 for i, dim in enumerate(shape))
            for side, shape in enumerate((old, new))
        )
        return Mask(self._expanded(mask, before), after)

    def scattered(
        self, mask: Mask | None, shape: Sequence[Dim], axis: int, places: Value, length: Dim
    ) -> Mask | None:
        """The mask for a tensor of `length` along the axis, given that for a selection from it.

        The selection has the shape `shape`, and took the indices `places`.
        """
        op = self.op
        mask = mask or Mask(op.const([1.0]), (1,) * len(shape))
        before, after = (
            (*mask.shape[:axis], n, *mask.shape[axis + 1 :]) for n in (shape[axis], length)
        )
        updates = op.reshape(self._expanded(mask, before), self._sizes(before))
        return Mask(index_add(op, updates, places, self._sizes(after), axis), after)

    def _expanded(self, mask: Mask, shape: tuple[Dim, ...]) -> Value:
        if shape == mask.shape:
            return mask.data
        if (mask, shape) not in self._cache:
            sizes = self._sizes(shape)
            self._cache[mask, shape] = with_shape(self.op.Expand(self.read(mask), sizes), sizes)
        return self._cache[mask, shape]

    def _sizes(self, shape: Sequence[Dim]) -> list[Any]:
        return list(map(self.op.resolve, shape))
