"""Emitting ONNX Runtime's NCHWc operators, and the blocked layouts that they read.

A blocked image is declared as [N, C, H, W], but stored as [N, C / block, H, W, block]. A blocked
filter is declared as [M, C, kH, kW], but stored as [M / block, C / block, kH, kW, block of C, block
of M]. A filter with less than a block of channels is stored as [M / block, C, kH, kW, block of M].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, product
from ortgrad.graph.values import dtype
from ortgrad.graph.windows import pad_or_crop, with_shape

NCHWC = "com.microsoft.nchwc"


class Blocked:
    """Emits nodes over blocked tensors. Channel counts are static, other sizes need not be."""

    def __init__(self, op: Builder, block: int) -> None:
        self.op, self.block = op, block

    def padded(self, channels: Any) -> Any:
        """The channel count, rounded up to whole blocks."""
        return (channels + self.block - 1) // self.block * self.block

    def _emit(
        self, op_type: str, inputs: Sequence[Any], sizes: list[Size], **settings: Any
    ) -> Value:
        result = self.op.node(op_type, inputs, settings, NCHWC).outputs[0]
        result.dtype = dtype(inputs[0])
        return with_shape(result, sizes)

    def pack(self, x: Value) -> Value:
        """An image in the blocked layout. Zeros fill the last block."""
        batch, channels, *image = self.op.sizes(x)
        if channels % 4 != 0:  # The kernel moves four channels at a time.
            x = pad_or_crop(self.op, x, [0, 0, 0], [self.padded(channels), *image])
        return self._emit("ReorderInput", [x], [batch, self.padded(channels), *image])

    def unpack(self, x: Value, channels: Size) -> Value:
        """A blocked image in the plain layout, with its first `channels` channels."""
        batch, _, *image = self.op.sizes(x)
        return self._emit("ReorderOutput", [x], [batch, channels, *image], channels=channels)

    def conv(
        self, x: Value, w: Value, image: Sequence[Size], bias: Value | None = None, **settings: Any
    ) -> Value:
        """A blocked result with the spatial sizes `image`.

        `x` must be blocked, unless it has less than a block of channels.
        """
        sizes = [self.op.size(x, 0), self.op.size(w, 0), *image]
        return self._emit("Conv", [x, w, bias], sizes, **settings)

    def permute(self, x: Value, view: Sequence[Size], *perm: int) -> Value:
        """Reshape `x` to `view` and transpose it."""
        moved = [axis for axis in perm if view[axis] != 1]
        result = [view[axis] for axis in perm]
        if moved == sorted(moved):
            return self.op.reshape(x, result)
        return with_shape(self.op.Transpose(self.op.reshape(x, view), perm=list(perm)), result)

    def filters(self, w: Value, *, blocked_input: bool) -> Value:
        """A Conv's weight as a blocked filter."""
        op, block = self.op, self.block
        count, depth, *kernel = op.sizes(w)
        if blocked_input:
            depth = self.padded(depth)
            w = pad_or_crop(op, w, [0, 0, 0], [depth, *kernel])
        count, taps = self.padded(count), product(kernel)
        w = self.pack(op.reshape(w, [1, op.size(w, 0), depth, taps]))
        if blocked_input:
            w = self.permute(w, [count * depth // block**2, block, taps, block], 0, 2, 1, 3)
        return op.reshape(w, [count, depth, *kernel])

    def transposed_filters(self, w: Value, group: int) -> Value:
        """The blocked filter that maps a Conv's outputs to its inputs, with the taps unflipped."""
        op, block = self.op, self.block
        count, depth, *kernel = op.sizes(w)
        w = self.pack(pad_or_crop(op, w, [0] * 4, [self.padded(count), depth, *kernel]))
        count, depth = self.padded(count) // group, self.padded(depth)
        view = [group, count // block, block, depth // block, product(kernel), block]
        return op.reshape(self.permute(w, view, 0, 3, 1, 4, 2, 5), [group * depth, count, *kernel])

    def batch_in_lanes(self, x: Value, lanes: Size) -> Value:
        """A tensor [A, N, B, C] with N stored in blocks of `lanes`: 1, or the block size."""
        op, sizes = self.op, self.op.sizes(x)
        if isinstance(lanes, int):
            return x if lanes == 1 else self.pack(x)
        view = [sizes[0] * (sizes[1] // lanes), lanes, sizes[2] * sizes[3]]
        return op.reshape(self.permute(x, view, 0, 2, 1), sizes)
