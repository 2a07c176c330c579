"""Convolutions, and `unfold` and `fold`, which use the same sliding windows."""

from __future__ import annotations

from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import rank
from ortgrad.graph.windows import Window, pad_or_crop, with_shape
from ortgrad.ops.indexing import index_add


def per_axis(values: list[Any], count: int) -> list[Any]:
    """One static value for each of `count` axes. A single value is repeated."""
    if not all(isinstance(value, int) for value in values):
        raise UnsupportedError("its window changes with the size of its input")
    return values * count if len(values) == 1 else values


@translation(aten.convolution.default, aten._convolution.default)
def convolution(
    op: Translator,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: bool,
) -> Value:
    count = rank(x) - 2
    if not transposed and not all(isinstance(pad, int) for pad in padding):
        ends = [0, 0, *padding * (count // len(padding))]
        x, padding = op.Pad(x, ends * 2), [0]
    stride, padding = per_axis(stride, count), per_axis(padding, count)
    settings = {"strides": stride, "dilations": per_axis(dilation, count), "group": groups}
    if not transposed:
        return op.Conv(x, weight, bias, pads=padding * 2, **settings)
    extra = per_axis(output_padding, count)
    if all(more < step for more, step in zip(extra, stride, strict=True)):
        return op.ConvTranspose(x, weight, bias, pads=padding * 2, output_padding=extra, **settings)
    # PyTorch allows output padding up to the dilation, and ONNX only up to the stride.
    y = pad_or_crop(op, op.ConvTranspose(x, weight, **settings), padding, op.result_sizes[2:])
    return y if bias is None else y + op.Unsqueeze(bias, list(range(1, count + 1)))


@decomposition(aten.conv_tbc.default)
def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    y = torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return y.permute(2, 0, 1).contiguous()


def _blocks(op: Translator, image: list[Size], *settings: list[int]) -> tuple[Value, list[Size]]:
    """The flat index of each tap in the padded image, as [*taps, *blocks], and the padded sizes."""
    kernel, dilation, padding, stride = (per_axis(values, 2) for values in settings)
    window = Window(kernel, stride, dilation, [0] * 4)
    padded = [size + 2 * pad for size, pad in zip(image, padding, strict=True)]
    rows, columns = (
        op.Transpose(window.positions(op, axis, (padded[axis] - extent) // stride[axis] + 1))
        for axis, extent in enumerate(window.covered([1, 1]))
    )
    rows, columns = op.Unsqueeze(rows, [1, 3]), op.Unsqueeze(columns, [0, 2])
    return rows * padded[1] + columns, padded


@translation(aten.im2col.default)
def unfold(op: Translator, x: Value, *settings: list[int]) -> Value:
    *planes, height, width = op.sizes(x)
    positions, padded = _blocks(op, [height, width], *settings)
    x = pad_or_crop(op, x, [-pad for pad in per_axis(settings[2], 2)], padded)
    taken = op.Gather(op.reshape(x, [*planes, padded[0] * padded[1]]), positions, axis=len(planes))
    return op.reshape(taken, op.result_sizes)


@translation(aten.col2im.default)
def fold(op: Translator, x: Value, image: list[Size], *settings: list[int]) -> Value:
    *planes, height, width = op.result_sizes
    positions, padded = _blocks(op, [height, width], *settings)
    sizes = [*planes, padded[0] * padded[1]]
    sums = with_shape(index_add(op, op.promote(x)[0], positions, sizes, len(planes)), sizes)
    sums = op.reshape(sums, planes + padded)
    return pad_or_crop(op, sums, per_axis(settings[2], 2), [height, width])
